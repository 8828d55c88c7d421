"""The one pass over the text, which leaves every pair in temporary files as provisional ids."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import count, groupby
from operator import attrgetter
from typing import IO, NamedTuple

import numpy as np

from vqcore.errors import UserError
from vqcore.progress import Progress
from vqcore.text.corpus.dataset import Dataset, File
from vqcore.text.corpus.duplicates import Fingerprint, SeenFilms
from vqcore.text.corpus.turns import turns_of
from vqcore.text.formats.records import PARTS, ROOT, Record, Records
from vqcore.text.report import log_dropped
from vqcore.text.sources.files import scratch_file
from vqcore.text.utterances import split_utterance
from vqcore.text.vocabulary import EOS

TRAIN, VALID, TEST, NO_PART = range(4)  # the first three in the order of PARTS

# A reply's ids follow its prompt's. Lengths count <eos>. Each part numbers its own films.
_PAIR = np.dtype(
    [(name, "i8") for name in ("start", "prompt_length", "reply_length", "film", "part")]
)
_FIELDS = len(_PAIR.names or ())
_CHUNK_PAIRS = 1 << 14
_HELD_SENTENCES = 256  # before they go to the fingerprint and the files
_PAIRS_BETWEEN_REPORTS = 1 << 19


class Chunk(NamedTuple):
    first_training_pair: int  # how many came before
    first_id: int
    pairs: np.ndarray  # of _PAIR
    ids: np.ndarray  # from the first prompt to the last reply


class _Spool:
    """Integers in a file, of which the last can be taken back. The newest are in `tail`."""

    def __init__(self, file: IO[bytes], code: str) -> None:
        self._file, self.tail, self.written = file, array(code), 0

    def __len__(self) -> int:
        return self.written + len(self.tail)

    def flush(self) -> None:
        self._file.seek(self.written * self.tail.itemsize)
        self._file.write(self.tail)
        self.written += len(self.tail)
        del self.tail[:]

    def cut(self, size: int) -> None:
        self.written = min(self.written, size)
        del self.tail[size - self.written :]

    def read(self, start: int, stop: int) -> bytes:
        self._file.seek(start * self.tail.itemsize)
        return self._file.read((min(stop, self.written) - start) * self.tail.itemsize)


class Scan:
    """A film is any conversation: a subtitle file, a block of lines, one pair of a table."""

    def __init__(
        self,
        dataset: Dataset,
        ids: IO[bytes],
        pairs: IO[bytes],
        seen: SeenFilms | None,
        max_length: int,
        progress: Progress,
    ) -> None:
        self.dataset, self._seen = dataset, seen
        self._max_length, self._progress = max_length, progress
        self._ids, self._pairs = _Spool(ids, "i"), _Spool(pairs, "q")
        self._word_ids: dict[str, int] = defaultdict(count(EOS + 1).__next__)
        self.films = [0] * len(PARTS)
        self.given_parts = {file.part for file in dataset.files} - {"all"}
        self._leaked: list[int] = []  # films for training that came again in a held-out part
        self._next_report = _PAIRS_BETWEEN_REPORTS

    @property
    def size(self) -> int:
        return len(self._pairs) // _FIELDS

    def words(self) -> list[str]:
        """By provisional id. The first stands for <eos>."""
        return ["", *self._word_ids]

    def chunks(self) -> Iterator[Chunk]:
        """Read in pieces, since the pages of a memory map would count as memory in use."""
        self._flush()
        training, leaked = 0, np.array(self._leaked, np.int64)
        for first in range(0, self.size, _CHUNK_PAIRS):
            content = self._pairs.read(first * _FIELDS, (first + _CHUNK_PAIRS) * _FIELDS)
            pairs = np.frombuffer(content, _PAIR).copy()
            pairs["part"][(pairs["part"] == TRAIN) & np.isin(pairs["film"], leaked)] = NO_PART
            first_id, end = int(pairs["start"][0]), sum(pairs[-1].tolist()[:3])
            yield Chunk(
                training, first_id, pairs, np.frombuffer(self._ids.read(first_id, end), "i")
            )
            training += int((pairs["part"] == TRAIN).sum())

    def take(self, file: File, records: Records) -> None:
        """All of it or, if it turns out to be broken, nothing."""
        sizes, films, leaked = (len(self._ids), len(self._pairs)), [*self.films], len(self._leaked)
        turns, parts = turns_of(records, file.reading), set()
        try:
            with self._seen.database if self._seen else nullcontext():  # a transaction
                for (_, part), film in groupby(turns, attrgetter("conversation", "part")):
                    parts.add(part)
                    self._take_film(film, PARTS.index(part), file.reading.dropped)
        except UserError:
            self._cut(*sizes)
            self.films, self._leaked = films, self._leaked[:leaked]
            raise
        self.given_parts |= parts

    def _take_film(self, turns: Iterable[Record], part: int, dropped: Counter[str]) -> None:
        ids, pairs, id_of = self._ids, self._pairs, self._word_ids.__getitem__
        film, size = self.films[part], 0
        sentences: list[list[str]] = []
        fingerprint = Fingerprint()
        start = end = paired_end = len(
            ids
        )  # the ends of all the ids, and of those that are in a pair
        prompt_length = 0
        longest, add_ids, add_pair = self._max_length + 1, ids.tail.fromlist, pairs.tail.fromlist
        for turn in turns:
            tokens = split_utterance(turn.text)
            length = len(tokens) + 1
            is_too_long = length > longest
            if is_too_long or turn.parent == ROOT:
                dropped["unpaired"] += end > paired_end
                ids.cut(end := paired_end)
                prompt_length = 0
            if not tokens:  # a sound: its neighbours do answer each other
                dropped["no_words"] += 1
                continue
            if len(sentences) == _HELD_SENTENCES:
                fingerprint.add(sentences)
                sentences = []
                self._flush()
            sentences.append(tokens)
            if is_too_long:
                dropped["too_long"] += 1
                continue
            add_ids([*map(id_of, tokens), EOS])
            if prompt_length:
                add_pair([end - prompt_length, prompt_length, length, film, part])
                paired_end, size = end + length, size + 1
            end, prompt_length = end + length, length
        if end > paired_end:
            dropped["unpaired"] += 1
            ids.cut(paired_end)

        if size > 1 and self._seen:  # one exchange that comes twice is just a common one
            fingerprint.add(sentences)
            if not self._is_kept(self._seen, fingerprint.hashes(), film, part, dropped):
                self._cut(start, len(pairs) - size * _FIELDS)
                return
        self.films[part] += size > 0
        if len(pairs.tail) > _HELD_SENTENCES * _FIELDS:
            self._flush()

    def _is_kept(
        self, seen: SeenFilms, hashes: list[bytes], film: int, part: int, dropped: Counter[str]
    ) -> bool:
        """Of two copies the first stays, unless only the second is held out."""
        key = film * len(PARTS) + part
        if (earlier := seen.add(hashes, key)) is None:
            return True
        dropped["repeated_films"] += 1
        earlier_film, earlier_part = divmod(earlier, len(PARTS))
        if part == TRAIN or earlier_part != TRAIN:
            return False
        self._leaked.append(earlier_film)
        seen.hand_over(hashes, key)
        return True

    def _cut(self, ids: int, pairs: int) -> None:
        self._ids.cut(ids)
        self._pairs.cut(pairs)

    def _flush(self) -> None:
        self._ids.flush()
        self._pairs.flush()
        if self.size >= self._next_report:
            self._progress.say(f"reading: {self.size:,} pairs so far")
            self._next_report = self.size + _PAIRS_BETWEEN_REPORTS


@contextmanager
def scan_dataset(
    dataset: Dataset, max_length: int, deduplicate: bool, progress: Progress
) -> Iterator[Scan]:
    seen = SeenFilms()
    with scratch_file() as ids, scratch_file() as pairs, closing(seen.database):
        scan = Scan(dataset, ids, pairs, seen if deduplicate else None, max_length, progress)
        files = sorted(dataset.files, key=lambda file: (file.part == "train", file.part))
        dataset.read(progress.track("reading", files), scan.take, deduplicate)
        log_dropped(dataset.dropped)
        yield scan
