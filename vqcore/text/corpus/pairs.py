"""A corpus of prompts and replies: its three parts, its vocabulary, and its pairs as ids."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vqcore.errors import UserError, option
from vqcore.text.corpus.parts import missing_parts, part_to_evaluate, shares
from vqcore.text.corpus.scan import NO_PART, TEST, TRAIN, VALID, Chunk, Scan
from vqcore.text.formats.records import PARTS
from vqcore.text.report import Report, example_places, make_report
from vqcore.text.vocabulary import EOS, UNK, Vocabulary

_MIN_FILMS = 20  # to hold out whole ones
_MIN_PAIRS = 5  # one for each part, and a gap between parts
_MAX_HELD_OUT = 40_000

_PartsOf = Callable[[Chunk], np.ndarray]  # gives the part of each pair in a chunk


class Shuffle:
    """A random order of range(size) that takes no memory: i -> (stride * i + offset) % size."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self._size, self._offset = size, int(rng.integers(size))
        self._stride = int(rng.integers(size // 8, size - size // 8))
        while math.gcd(self._stride, size) != 1:
            self._stride += 1

    def __call__(self, places: np.ndarray) -> np.ndarray:
        return (self._stride * (places.astype(np.int64) % self._size) + self._offset) % self._size


class PairCorpus:
    def __init__(self, scan: Scan, vocabulary_size: int, min_count: int, seed: int) -> None:
        self._scan, self._words, label = scan, scan.words(), scan.dataset.label
        rng = np.random.default_rng(seed)
        given = _sizes(scan, _as_given)
        self._parts_of, self._rule = _choose_split(scan, given[TRAIN], rng)
        sizes = _sizes(scan, self._parts_of)
        self._between_parts = sizes[NO_PART] - given[NO_PART]
        self.sizes = dict(zip(PARTS, sizes, strict=False))
        for name, size in self.sizes.items():
            if not size:
                raise UserError(f"the {name} part of {label} has no pair of sentences")

        self._counts, self._counts_in_all_parts = np.zeros((2, len(self._words)), np.int64)
        for chunk, fresh in self._chunks():
            in_training = _covered(chunk, self._parts_of(chunk) == TRAIN)[fresh]
            np.add.at(self._counts, chunk.ids[fresh][in_training], 1)
            np.add.at(self._counts_in_all_parts, chunk.ids[fresh], 1)
        counts = dict(zip(self._words[1:], self._counts[1:].tolist(), strict=True))
        self.vocabulary = Vocabulary.from_counts(counts, vocabulary_size, min_count)
        if len(self.vocabulary) < 3:
            raise UserError(
                f"no word comes {min_count} times in the training part of {label}: "
                f"add text or lower {option('min_count')}"
            )
        # By provisional id.
        self._final_ids = np.array([EOS, *self.vocabulary.encode(self._words[1:])[:-1]], np.int32)
        # As lines of tokens, with a tab between prompt and reply.
        self.held_out = {
            PARTS[part]: _draw_lines(scan, self._parts_of, part, sizes[part], rng)
            for part in (VALID, TEST)
        }

    @property
    def facts(self) -> dict[str, Any]:
        films, dropped = sum(self._scan.films), +self._scan.dataset.dropped
        return {"split": self._rule, "films": films, "pairs": self.sizes, **dropped}

    def report(self) -> Report:
        dataset, vocabulary = self._scan.dataset, self.vocabulary
        places = np.array(example_places(self.sizes["train"]))
        examples = [
            [vocabulary.as_seen(side) for side in line.split("\t")]
            for line in _lines_at(self._scan, self._parts_of, TRAIN, places)
        ]
        counts = self._counts_in_all_parts[1:]
        unknown = float(counts[self._final_ids[1:] == UNK].sum() / counts.sum())
        dropped = {**dataset.dropped, "between_parts": self._between_parts}
        return make_report(
            dataset.account(), self.sizes, self._rule, dropped, len(vocabulary), unknown, examples
        )

    def ids(self) -> Iterator[np.ndarray]:
        """In pieces, those of every sentence."""
        return (self._final_ids[chunk.ids[fresh]] for chunk, fresh in self._chunks())

    def training_pairs(self) -> Iterator[np.ndarray]:
        """In pieces, each pair's `start` among the ids, `prompt_length` and `reply_length`."""
        return (chunk.pairs[self._parts_of(chunk) == TRAIN] for chunk in self._scan.chunks())

    def word_counts(self) -> np.ndarray:
        """In the training part."""
        return np.bincount(self._final_ids, self._counts, len(self.vocabulary))

    def _chunks(self) -> Iterator[tuple[Chunk, slice]]:
        """With the span of each chunk's ids that the chunk before did not have."""
        end = 0
        for chunk in self._scan.chunks():
            yield chunk, slice(end - chunk.first_id, None)
            end = chunk.first_id + len(chunk.ids)


def lines_to_evaluate(scan: Scan, split: str, rng: np.random.Generator) -> list[str]:
    """The pairs of that part, or all of them if the data does not come split."""
    part = PARTS.index(part_to_evaluate(scan.given_parts, split, scan.dataset.label))
    if not (size := _sizes(scan, _as_given)[part]):
        raise UserError(f"{scan.dataset.label} has no pair of sentences to evaluate")
    return _draw_lines(scan, _as_given, part, size, rng)


def _as_given(chunk: Chunk) -> np.ndarray:
    return chunk.pairs["part"]


def _sizes(scan: Scan, parts_of: _PartsOf) -> list[int]:
    counts = (np.bincount(parts_of(chunk), minlength=NO_PART + 1) for chunk in scan.chunks())
    return sum(counts, np.zeros(NO_PART + 1, np.int64)).tolist()


def _choose_split(scan: Scan, size: int, rng: np.random.Generator) -> tuple[_PartsOf, str]:
    """Draws the parts that the data lacks from its `size` training pairs. Also gives the rule."""
    label, films = scan.dataset.label, scan.films[TRAIN]
    if not (names := missing_parts(scan.given_parts or {"train"}, label)):
        return _as_given, "as given"
    if size < _MIN_PAIRS:
        raise UserError(
            f"{label} gives {size} pair(s) of sentences, and training needs {_MIN_PAIRS}; plain "
            "text should have a sentence a line, and blank lines only between conversations"
        )
    missing = [PARTS.index(name) for name in names]
    if films < _MIN_FILMS:
        # The pair in a gap shares a sentence with the blocks on both sides.
        block = max(1, round(size / 20))
        ends = np.cumsum([size - len(missing) * (block + 1), *[1, block] * len(missing)])
        parts = np.array([TRAIN, *(each for part in missing for each in (NO_PART, part))])

        def by_position(chunk: Chunk) -> np.ndarray:
            is_training = _as_given(chunk) == TRAIN
            positions = chunk.first_training_pair + is_training.cumsum() - 1
            return np.where(
                is_training, parts[np.searchsorted(ends, positions, side="right")], _as_given(chunk)
            )

        return by_position, f"{shares(names)}, contiguous blocks"

    shuffle, held_out = Shuffle(films, rng), round(films / 20)

    def by_film(chunk: Chunk) -> np.ndarray:
        place = shuffle(chunk.pairs["film"])
        drawn = [place < (number + 1) * held_out for number in range(len(missing))]
        parts = np.select(drawn, missing[::-1], TRAIN)
        return np.where(_as_given(chunk) == TRAIN, parts, _as_given(chunk))

    return by_film, f"{shares(names)}, whole films drawn with the run's seed"


def _draw_lines(
    scan: Scan, parts_of: _PartsOf, part: int, size: int, rng: np.random.Generator
) -> list[str]:
    """The `size` pairs of a part, or a sample if they are many, in their order and as text."""
    chosen = np.sort(rng.choice(size, min(size, _MAX_HELD_OUT), replace=False))
    return _lines_at(scan, parts_of, part, chosen)


def _lines_at(scan: Scan, parts_of: _PartsOf, part: int, chosen: np.ndarray) -> list[str]:
    word, lines, passed = scan.words().__getitem__, [], 0
    for chunk in scan.chunks():
        pairs = chunk.pairs[parts_of(chunk) == part]
        low, high = np.searchsorted(chosen, [passed, passed + len(pairs)])
        for start, prompt_length, reply_length, *_ in pairs[chosen[low:high] - passed].tolist():
            ids = chunk.ids[start - chunk.first_id :][: prompt_length + reply_length].tolist()
            sides = ids[: prompt_length - 1], ids[prompt_length:-1]
            lines.append("\t".join(" ".join(map(word, side)) for side in sides))
        passed += len(pairs)
    return lines


def _covered(chunk: Chunk, chosen: np.ndarray) -> np.ndarray:
    """Which of the chunk's ids belong to a chosen pair."""
    pairs = chunk.pairs[chosen]
    starts = pairs["start"] - chunk.first_id
    ends = starts + pairs["prompt_length"] + pairs["reply_length"]
    size = len(chunk.ids) + 1
    depth = (np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size)).cumsum()
    return depth[:-1] > 0
