"""Recognising a film that came before, as a copy or as another upload of its subtitles."""

import hashlib
import heapq
import sqlite3
from collections import Counter

# Uploads differ in timing, credits and typos, but share most of their long sentences. A film's
# sketch is the few of those with the smallest hashes: the same ones, whatever surrounds them.
_LONG_SENTENCE = 8  # tokens
_SKETCH_SIZE = 32
_SHARED_BY_UPLOADS = 12


class Fingerprint:
    def __init__(self) -> None:
        self._whole = hashlib.blake2b(digest_size=16)
        self._long: list[bytes] = []

    def add(self, sentences: list[list[str]]) -> None:
        texts = list(map(" ".join, sentences))
        self._whole.update(("\n".join(texts) + "\n").encode())
        if self._long or len(texts) >= _SKETCH_SIZE:
            long = {
                hashlib.blake2b(f"{text}\n".encode(), digest_size=8).digest()
                for text, tokens in zip(texts, sentences, strict=True)
                if len(tokens) >= _LONG_SENTENCE
            }
            self._long = heapq.nsmallest(_SKETCH_SIZE, long.union(self._long))

    def hashes(self) -> list[bytes]:
        """That of the whole, and the sketch unless the conversation is too short to have one."""
        return [self._whole.digest(), *(self._long if len(self._long) == _SKETCH_SIZE else ())]


class SeenFilms:
    def __init__(self) -> None:
        # With no name, SQLite keeps a small cache in memory and the rest in a temporary file.
        self.database = sqlite3.connect("")
        self.database.execute("PRAGMA cache_size = -16384")  # KiB: half a million conversations
        self._cursor = self.database.execute(
            "CREATE TABLE seen (hash BLOB PRIMARY KEY, film) WITHOUT ROWID"
        )

    def add(self, hashes: list[bytes], film: int) -> int | None:
        """The earlier film of which this is a copy, or None if it is new and now known."""
        insert = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
        if len(hashes) == 1 and self._cursor.execute(insert, (hashes[0], film)).rowcount:
            return None
        query = f"SELECT hash, film FROM seen WHERE hash IN ({','.join('?' * len(hashes))})"
        owners = dict(self.database.execute(query, hashes))
        for owner, shared in Counter(owners.values()).most_common(1):
            if hashes[0] in owners or shared >= _SHARED_BY_UPLOADS:
                return owners.get(hashes[0], owner)
        self.database.executemany(insert, [(value, film) for value in hashes])
        return None

    def hand_over(self, hashes: list[bytes], film: int) -> None:
        """Makes a copy the one that counts."""
        rows = [(value, film) for value in hashes]
        self.database.executemany("INSERT OR REPLACE INTO seen VALUES (?, ?)", rows)
