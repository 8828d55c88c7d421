"""The one pass over the text, which leaves every pair in temporary files as provisional ids."""

import logging
import os
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import IO, NamedTuple

import numpy as np

from vqcore.dialogue.duplicates import Fingerprint, SeenFilms
from vqcore.dialogue.pairs import ID, PAIR
from vqcore.dialogue.settings import Settings
from vqcore.errors import UserError
from vqcore.progress import Progress
from vqcore.text.conversations import Dataset, DialogueFile
from vqcore.text.files import scratch_file
from vqcore.text.report import Notes, log_notes, some_of
from vqcore.text.utterances import split_utterance
from vqcore.text.vocabulary import EOS

log = logging.getLogger(__name__)

_RECORD = np.dtype([*PAIR.descr, ("film", "<i8")])
_pack_record = struct.Struct("<qiiq").pack
_CHUNK_PAIRS = 1 << 14
_SENTENCES_BETWEEN_REPORTS = 1 << 19


class Chunk(NamedTuple):
    first_pair: int
    first_id: int
    pairs: np.ndarray  # of PAIR, with the number of each pair's film
    ids: np.ndarray  # from the first prompt to the last reply


class Scan:
    """A film is any conversation: a subtitle file, a block of lines, one pair of a table."""

    def __init__(self, ids: IO[bytes], pairs: IO[bytes], seen: SeenFilms, settings: Settings):
        self._ids, self._pairs, self._seen, self._settings = ids, pairs, seen, settings
        self._word_ids: dict[str, int] = defaultdict(count(EOS + 1).__next__)
        self.films = 0
        self.part_ends: dict[str, int] = {}  # in pairs
        self.part_films: dict[str, int] = {}  # likewise, in films
        self.dropped = Counter(broken_files=0, repeated_films=0, too_long=0)
        self.files: list[Notes] = []  # those that were read
        self.skipped: list[str] = []

    @property
    def size(self) -> int:
        return self._pairs.seek(0, os.SEEK_END) // _RECORD.itemsize

    def words(self) -> list[str]:
        """By provisional id. The first stands for <eos>."""
        return ["", *self._word_ids]

    def read(self, dataset: Dataset, progress: Progress) -> None:
        for broken in dataset.broken_zips:
            self._skip(broken)
        self.skipped += dataset.skipped_files
        known_films = set()
        # Held-out films first, so that one which is in two parts leaves the training part.
        files = sorted(dataset.files, key=lambda file: (file.part == "train", file.part))
        unbroken = Counter(file.part for file in files)
        for file in progress.track("reading", files):
            if file.film in known_films:
                self.dropped["repeated_films"] += 1
            else:
                try:
                    self._read_file(file, progress)
                except UserError as error:
                    unbroken[file.part] -= 1
                    if not unbroken[file.part]:
                        raise
                    self._skip(error)
                    self.skipped.append(file.label)
                else:
                    self.files.append(file.notes)
                    if file.film and self._settings.deduplicate:
                        known_films.add(file.film)
            self.part_ends[file.part], self.part_films[file.part] = self.size, self.films

    def chunks(self) -> Iterator[Chunk]:
        """Read in pieces, since the pages of a memory map would count as memory in use."""
        self._pairs.seek(first_pair := 0)
        while content := self._pairs.read(_CHUNK_PAIRS * _RECORD.itemsize):
            pairs = np.frombuffer(content, _RECORD)
            first_id, (start, prompt_length, reply_length, _) = pairs["start"][0], pairs[-1]
            self._ids.seek(first_id * ID.itemsize)
            ids = self._ids.read((start + prompt_length + reply_length - first_id) * ID.itemsize)
            yield Chunk(first_pair, int(first_id), pairs, np.frombuffer(ids, ID))
            first_pair += len(pairs)

    def _skip(self, error: UserError) -> None:
        log.warning("skipped: %s", error)
        self.dropped["broken_files"] += 1

    def _read_file(self, file: DialogueFile, progress: Progress) -> None:
        """All of it or, if it turns out to be broken, nothing."""
        before = self._ids.tell(), self._pairs.tell(), self.films, self.dropped.copy()
        try:
            with self._seen.database:  # a transaction
                film: _Film | None = None
                number = 0
                for number, sentence in enumerate(file.sentences(), 1):
                    if sentence is None:
                        self._end(film)
                        film = None
                    else:
                        film = film or _Film(self._ids.tell(), self._pairs.tell())
                        self._add(film, split_utterance(sentence))
                    if number % _SENTENCES_BETWEEN_REPORTS == 0:
                        progress.say(f"reading: {self.size:,} pairs so far")
                self._end(film)
                if not number:
                    raise UserError(f"{file.label} holds no dialogue")
        except UserError:
            self._cut(*before[:2])
            self.films, self.dropped = before[2:]
            raise

    def _add(self, film: "_Film", tokens: list[str]) -> None:
        if not tokens:  # a sound: its neighbours do answer each other
            self.dropped["no_words"] += 1
            return
        film.fingerprint.add(tokens)
        if len(tokens) > self._settings.max_length:
            self.dropped["too_long"] += 1
            self._drop_prompt(film)
            return
        ids = struct.pack(f"<{len(tokens) + 1}i", *map(self._word_ids.__getitem__, tokens), EOS)
        if film.prompt:
            if not film.prompt_is_written:
                self._ids.write(film.prompt)
            start = (self._ids.tell() - len(film.prompt)) // ID.itemsize
            lengths = len(film.prompt) // ID.itemsize, len(tokens) + 1
            self._pairs.write(_pack_record(start, *lengths, self.films))
            self._ids.write(ids)
            film.pairs += 1
        film.prompt, film.prompt_is_written = ids, bool(film.prompt)

    def _drop_prompt(self, film: "_Film") -> None:
        if film.prompt and not film.prompt_is_written:
            self.dropped["unpaired"] += 1
        film.prompt = b""

    def _end(self, film: "_Film | None") -> None:
        if film is None:
            return
        self._drop_prompt(film)
        if not film.pairs:
            return
        # One exchange that comes twice is just a common one.
        if film.pairs == 1 or not self._settings.deduplicate or self._seen.add(film.fingerprint):
            self.films += 1
        else:
            self.dropped["repeated_films"] += 1
            self._cut(*film.offsets)

    def _cut(self, ids_offset: int, pairs_offset: int) -> None:
        for file, offset in (self._ids, ids_offset), (self._pairs, pairs_offset):
            file.truncate(file.seek(offset))


class _Film:
    def __init__(self, ids_offset: int, pairs_offset: int) -> None:
        self.offsets = ids_offset, pairs_offset
        self.fingerprint = Fingerprint()
        self.pairs = 0
        self.prompt = b""  # the last sentence's ids
        self.prompt_is_written = False  # as the reply of the pair before


@contextmanager
def scan_dataset(dataset: Dataset, settings: Settings, progress: Progress) -> Iterator[Scan]:
    seen = SeenFilms()
    with scratch_file() as ids, scratch_file() as pairs, closing(seen.database):
        scan = Scan(ids, pairs, seen, settings)
        scan.read(dataset, progress)
        for number, what in (
            (dataset.skipped, f"file(s) of other kinds: {some_of(dataset.skipped_files)}"),
            (scan.dropped["broken_files"], "broken file(s)"),
            (scan.dropped["repeated_films"], "film(s) or conversation(s) that came before"),
            (scan.dropped["too_long"], f"sentence(s) of over {settings.max_length} tokens"),
        ):
            if number:
                log.warning("left out %d %s", number, what)
        scan.dropped.update(log_notes(scan.files))
        yield scan
