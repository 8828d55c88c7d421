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
        self.whole = hashlib.blake2b(digest_size=16)
        self._hashes: set[bytes] = set()

    def add(self, tokens: list[str]) -> None:
        text = " ".join(tokens).encode(errors="replace") + b"\n"
        self.whole.update(text)
        if len(tokens) >= _LONG_SENTENCE:
            self._hashes.add(hashlib.blake2b(text, digest_size=8).digest())
            if len(self._hashes) > 64 * _SKETCH_SIZE:
                self._hashes = set(self.sketch())

    def sketch(self) -> list[bytes]:
        """Empty for a conversation too short to have one."""
        enough = len(self._hashes) >= _SKETCH_SIZE
        return heapq.nsmallest(_SKETCH_SIZE, self._hashes) if enough else []


class SeenFilms:
    def __init__(self) -> None:
        # With no name, SQLite keeps a small cache in memory and the rest in a temporary file.
        self.database = sqlite3.connect("")
        self.database.execute("CREATE TABLE seen (hash BLOB PRIMARY KEY, film BLOB) WITHOUT ROWID")

    def add(self, fingerprint: Fingerprint) -> bool:
        """Whether the film is new."""
        film = fingerprint.whole.digest()
        hashes = [film, *fingerprint.sketch()]
        query = f"SELECT film FROM seen WHERE hash IN ({','.join('?' * len(hashes))})"
        shared = Counter(owner for (owner,) in self.database.execute(query, hashes))
        if film in shared or max(shared.values(), default=0) >= _SHARED_BY_UPLOADS:
            return False
        rows = [(value, film) for value in hashes]
        self.database.executemany("INSERT OR IGNORE INTO seen VALUES (?, ?)", rows)
        return True
