"""From a scan to the three parts, a vocabulary and the training pairs as memory-mapped ids."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vqcore.dialogue.pairs import ID, PAIR, Pairs, Shuffle
from vqcore.dialogue.scan import Chunk, Scan, scan_dataset
from vqcore.dialogue.settings import Settings
from vqcore.errors import UserError, option
from vqcore.progress import Progress
from vqcore.text.conversations import Dataset
from vqcore.text.report import Report, example_places, make_report
from vqcore.text.splits import PARTS
from vqcore.text.vocabulary import EOS, UNK, Vocabulary
from vqcore.training.folder import RunFolder
from vqcore.training.runs import VOCABULARY_FILE

log = logging.getLogger(__name__)

HELD_OUT_FILES = {"valid": "valid.tsv", "test": "test.tsv"}
# In the run folder until training ends.
TRAINING_FILES = _IDS, _COUNTS, _PAIRS = "ids.bin", "counts.bin", "pairs.bin"

_MIN_FILMS = 20  # to hold out whole ones
_MIN_PAIRS = 5  # one for each part, and a gap between parts
_MAX_HELD_OUT = 40_000
_TRAIN, _VALID, _TEST, _GAP = range(4)  # the first three in the order of PARTS

_PartsOf = Callable[[Chunk], np.ndarray]  # gives the part of each pair in a chunk


class Corpus:
    def __init__(self, scan: Scan, settings: Settings, label: str) -> None:
        self._scan, self._words = scan, scan.words()
        rng = np.random.default_rng(settings.seed)
        self._parts_of, rule = _choose_split(scan, rng, label)

        sizes = np.zeros(_GAP + 1, np.int64)
        self._counts = np.zeros(len(self._words), np.int64)
        self._counts_in_all_parts = np.zeros_like(self._counts)
        for chunk, fresh in self._chunks():
            parts = self._parts_of(chunk)
            sizes += np.bincount(parts, minlength=len(sizes))
            in_training = _covered(chunk, parts == _TRAIN)[fresh]
            np.add.at(self._counts, chunk.ids[fresh][in_training], 1)
            np.add.at(self._counts_in_all_parts, chunk.ids[fresh], 1)
        self.sizes = dict(zip(PARTS, sizes.tolist(), strict=False))
        for name, size in self.sizes.items():
            if not size:
                raise UserError(f"the {name} part of {label} has no pair of sentences")

        counts = dict(zip(self._words[1:], self._counts[1:].tolist(), strict=True))
        self.vocabulary = Vocabulary.from_counts(
            counts, settings.vocabulary_size, settings.min_count
        )
        if len(self.vocabulary) < 3:
            raise UserError(
                f"no word comes {settings.min_count} times in the training part of {label}: "
                f"add text or lower {option('min_count')}"
            )
        self.text_files = {VOCABULARY_FILE: self.vocabulary.words}
        for name, file in HELD_OUT_FILES.items():
            part = PARTS.index(name)
            self.text_files[file] = _draw_lines(scan, self._parts_of, part, self.sizes[name], rng)
        self.facts: dict[str, Any] = {
            "split": rule,
            "films": scan.films,
            "pairs": self.sizes,
            **scan.dropped,
        }

    def report(self) -> Report:
        scan, vocabulary = self._scan, self.vocabulary
        places = np.array(example_places(self.sizes["train"]))
        examples = [
            [
                " ".join(vocabulary.decode(vocabulary.encode(side.split())))
                for side in line.split("\t")
            ]
            for line in _lines_at(scan, self._parts_of, _TRAIN, places)
        ]
        counts = self._counts_in_all_parts[1:]
        unknown = counts[self._final_ids()[1:] == UNK].sum() / counts.sum()
        dropped = {**scan.dropped, "between_parts": scan.size - sum(self.sizes.values())}
        return make_report(
            scan.files,
            scan.skipped,
            self.sizes,
            self.facts["split"],
            dropped,
            len(vocabulary),
            float(unknown),
            examples,
        )

    def store(self, folder: RunFolder) -> None:
        for name, lines in self.text_files.items():
            folder.write_lines(name, lines)
        final_ids = self._final_ids()
        with folder.writing(_IDS) as file:
            for chunk, fresh in self._chunks():
                file.write(final_ids[chunk.ids[fresh]].tobytes())
        counts = np.bincount(final_ids, self._counts, len(self.vocabulary))
        folder.write(_COUNTS, counts.astype("<i8").tobytes())
        with folder.writing(_PAIRS) as file:
            for chunk in self._scan.chunks():
                training = chunk.pairs[self._parts_of(chunk) == _TRAIN]
                file.write(training[list(PAIR.names or ())].astype(PAIR).tobytes())

    def _final_ids(self) -> np.ndarray:
        """By provisional id."""
        return np.array([EOS, *self.vocabulary.encode(self._words[1:])[:-1]], ID)

    def _chunks(self) -> Iterator[tuple[Chunk, slice]]:
        """With the span of each chunk's ids that the chunk before did not have."""
        end = 0
        for chunk in self._scan.chunks():
            yield chunk, slice(end - chunk.first_id, None)
            end = chunk.first_id + len(chunk.ids)


def is_stored(folder: RunFolder) -> bool:
    return all((folder.path / name).exists() for name in TRAINING_FILES)


def open_training_pairs(folder: RunFolder, size: int, words: int) -> tuple[Pairs, np.ndarray]:
    """The pairs, and how often each word comes in them."""
    advice = "delete it to have the text read again"
    with folder.reading(_PAIRS, advice) as path:
        index = np.memmap(path, PAIR, "r", shape=size)
    with folder.reading(_IDS, advice) as path:
        ids = np.memmap(path, ID, "r", shape=int(sum(index[-1].tolist())))
    with folder.reading(_COUNTS, advice) as path:
        counts = np.fromfile(path, "<i8").reshape(words)
    return Pairs(np.asarray(ids), np.asarray(index)), counts


def encode_pairs(lines: list[str], vocabulary: Vocabulary) -> Pairs:
    """From lines of tokens with a tab between prompt and reply."""
    sides = (line.split("\t") for line in lines)
    return Pairs.from_lists(
        (vocabulary.encode(prompt.split()), vocabulary.encode(reply.split()))
        for prompt, reply in sides
    )


def read_held_out(
    dataset: Dataset, settings: Settings, rng: np.random.Generator, progress: Progress
) -> list[str]:
    """The whole dataset as one held-out part."""
    with scan_dataset(dataset, settings, progress) as scan:
        return _draw_lines(scan, _by_position([scan.size], [_TEST]), _TEST, scan.size, rng)


def _draw_lines(
    scan: Scan, parts_of: _PartsOf, part: int, size: int, rng: np.random.Generator
) -> list[str]:
    """The `size` pairs of a part, or a sample if they are many, in their order and as text."""
    chosen = np.sort(rng.choice(size, min(size, _MAX_HELD_OUT), replace=False))
    return _lines_at(scan, parts_of, part, chosen)


def _lines_at(scan: Scan, parts_of: _PartsOf, part: int, chosen: np.ndarray) -> list[str]:
    words, lines, passed = scan.words(), [], 0
    for chunk in scan.chunks():
        pairs = chunk.pairs[parts_of(chunk) == part]
        low, high = np.searchsorted(chosen, [passed, passed + len(pairs)])
        for start, prompt_length, reply_length, _ in pairs[chosen[low:high] - passed].tolist():
            ids = chunk.ids[start - chunk.first_id :][: prompt_length + reply_length].tolist()
            sides = ids[: prompt_length - 1], ids[prompt_length:-1]
            lines.append("\t".join(" ".join(words[i] for i in side) for side in sides))
        passed += len(pairs)
    return lines


def _choose_split(scan: Scan, rng: np.random.Generator, label: str) -> tuple[_PartsOf, str]:
    """With the rule in words."""
    ends = list(scan.part_ends.values())
    parts = [_TRAIN if name == "all" else PARTS.index(name) for name in scan.part_ends]
    given = _by_position(ends, parts)
    # The parts that the data lacks are drawn from the training pairs, which were read last.
    missing = [part for part in (_VALID, _TEST) if part not in parts]
    if not missing:
        return given, "as given"
    shares = "90/5/5" if len(missing) == 2 else f"as given, with 5% of train as {PARTS[missing[0]]}"
    first_pair, first_film = [0, *ends][-2], [0, *scan.part_films.values()][-2]
    size, films = scan.size - first_pair, scan.films - first_film
    if size < _MIN_PAIRS:
        raise UserError(
            f"{label} gives {size} pair(s) of sentences, and training needs {_MIN_PAIRS}; plain "
            "text should have a sentence a line, and blank lines only between conversations"
        )
    if films < _MIN_FILMS:
        log.warning(
            "%s has %d film(s) or conversation(s), too few to hold out whole ones: "
            "splitting it into contiguous blocks",
            label,
            films,
        )
        # The pair in a gap shares a sentence with the blocks on both sides.
        held_out = max(1, round(size / 20))
        blocks = [scan.size - len(missing) * (held_out + 1), *[1, held_out] * len(missing)]
        parts += [each for part in missing for each in (_GAP, part)]
        return _by_position(
            ends[:-1] + np.cumsum(blocks).tolist(), parts
        ), f"{shares}, contiguous blocks"

    shuffle, held_out = Shuffle(films, rng), round(films / 20)

    def by_film(chunk: Chunk) -> np.ndarray:
        place = shuffle(chunk.pairs["film"] - first_film)
        drawn = [place < (number + 1) * held_out for number in range(len(missing))]
        is_given = chunk.pairs["film"] < first_film
        return np.where(is_given, given(chunk), np.select(drawn, missing[::-1], _TRAIN))

    return by_film, f"{shares}, whole films drawn with the run's seed"


def _by_position(ends: list[int], parts: list[int]) -> _PartsOf:
    def parts_of(chunk: Chunk) -> np.ndarray:
        positions = chunk.first_pair + np.arange(len(chunk.pairs))
        return np.array(parts)[np.searchsorted(ends, positions, side="right")]

    return parts_of


def _covered(chunk: Chunk, chosen: np.ndarray) -> np.ndarray:
    """Which of the chunk's ids belong to a chosen pair."""
    pairs = chunk.pairs[chosen]
    starts = pairs["start"] - chunk.first_id
    ends = starts + pairs["prompt_length"] + pairs["reply_length"]
    size = len(chunk.ids) + 1
    return (np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size)).cumsum()[
        :-1
    ] > 0
