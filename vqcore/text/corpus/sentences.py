"""A corpus of sentences: its three parts and its vocabulary."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from vqcore.errors import UserError, option
from vqcore.text.choices import Choices
from vqcore.text.corpus.dataset import Dataset, File, open_dataset
from vqcore.text.corpus.parts import missing_parts, shares
from vqcore.text.corpus.prose import check_for_book, looks_like_prose, split_records, unsplit_prose
from vqcore.text.corpus.speakers import is_system
from vqcore.text.formats.records import PARTS, Records, Unit, look_ahead
from vqcore.text.report import Report, example_places, log_dropped, make_report
from vqcore.text.sources.lists import Data
from vqcore.text.tokenizer import looks_tokenized, split_raw, split_tokenized
from vqcore.text.utterances import without_markup
from vqcore.text.vocabulary import UNK, Vocabulary

_HELD_OUT_OF_SUBSET = 5000  # enough for a stable perplexity; keeps Penn Treebank's parts whole


@dataclass(frozen=True)
class Corpus:
    parts: dict[str, list[str]]  # by the names in PARTS; tokens joined by single spaces
    tokenized: bool  # whether the text came tokenized
    split_rule: str
    dropped: Counter[str]  # by reason
    account: Report

    def digest(self) -> str:
        text = "\n\n".join("\n".join(self.parts[name]) for name in PARTS)
        return hashlib.sha256(text.encode()).hexdigest()

    def report(self, vocabulary: Vocabulary) -> Report:
        tokens = unknown = 0
        for sentence in chain.from_iterable(self.parts.values()):
            ids = vocabulary.encode(sentence.split())
            tokens, unknown = tokens + len(ids) - 1, unknown + ids.count(UNK)
        training = self.parts["train"]
        examples = [vocabulary.as_seen(training[place]) for place in example_places(len(training))]
        sizes = {name: len(part) for name, part in self.parts.items()}
        return make_report(
            self.account,
            sizes,
            self.split_rule,
            self.dropped,
            len(vocabulary),
            unknown / tokens,
            examples,
        )


def load_corpus(
    data: Data, choices: Choices, *, text: str, max_length: int, max_sentences: int, seed: int
) -> Corpus:
    """Read, tokenize and split `data`. `text` is "raw", "tokenized" or "auto"."""
    parts, dataset = read_sentences(data, choices)
    label, dropped = dataset.label, dataset.dropped
    tokenized = text == "tokenized" or (
        text == "auto" and looks_tokenized([line for part in parts.values() for line in part])
    )
    split = split_tokenized if tokenized else split_raw
    parts = {name: within_limit(part, split, max_length, dropped) for name, part in parts.items()}
    log_dropped(dropped)

    rng = np.random.default_rng(seed)
    split_rule = "as given"
    if missing := missing_parts(parts, label):
        if len(parts["train"]) <= len(missing):
            raise UserError(
                f"{label} has too few sentences of up to {max_length} tokens "
                f"({len(parts['train'])}) to split into train, valid and test; it should have one "
                f"sentence a line, or be prose with {option('split_sentences')}"
            )
        parts |= _split(parts["train"], missing[::-1], rng)
        split_rule = f"{shares(missing)}, shuffled with seed {seed}"
    for name in PARTS:
        if not parts[name]:
            raise UserError(
                f"the {name} part of {label} has no sentence of up to {max_length} tokens"
            )
        size = max_sentences if name == "train" else _HELD_OUT_OF_SUBSET
        if max_sentences and len(parts[name]) > size:
            dropped["not_in_subset"] += len(parts[name]) - size
            chosen = np.sort(rng.choice(len(parts[name]), size, replace=False))
            parts[name] = [parts[name][index] for index in chosen]
    parts = {name: parts[name] for name in PARTS}
    return Corpus(parts, tokenized, split_rule, dropped, dataset.account())


def read_sentences(data: Data, choices: Choices) -> tuple[dict[str, list[str]], Dataset]:
    """As they are written, by those of PARTS that the data has. Unsplit data is all "train"."""
    found: list[tuple[File, dict[str, list[str]]]] = []
    with open_dataset(data, choices, for_pairs=False) as dataset:
        dataset.read(
            dataset.files,
            lambda file, records: found.append((file, _sentences(file, records))),
            True,
        )
    parts: dict[str, list[str]] = defaultdict(list)
    # Sorted by name, so that a folder and an archive of it give the same corpus.
    for _, sentences in sorted(found, key=lambda each: (each[0].name, each[0].reading.name)):
        for part, lines in sentences.items():
            parts[part] += lines
    if not any(parts.values()):
        raise UserError(f"{dataset.label} is empty: it has no lines of text")
    are_cells = all(file.reading.format != "text" for file, _ in found)
    if choices.split_sentences is None and looks_like_prose(
        max(parts.values(), key=len), are_cells
    ):
        raise unsplit_prose(dataset.label)
    return dict(parts), dataset


def within_limit(
    lines: list[str], split: Callable[[str], list[str]], limit: int, dropped: Counter[str]
) -> list[str]:
    """The lines of up to `limit` tokens, as tokens joined by spaces."""
    kept = [" ".join(tokens) for tokens in map(split, lines) if len(tokens) <= limit]
    dropped["too_long"] += len(lines) - len(kept)
    return kept


def _sentences(file: File, records: Records) -> dict[str, list[str]]:
    parts: dict = defaultdict(list, {} if file.part == "all" else {file.part: []})
    (head, records), dropped = look_ahead(records), file.reading.dropped
    check_for_book(head, file.reading)  # among other files, its lines may be too few to notice
    for record in split_records(records) if file.reading.choices.split_sentences else records:
        is_subtitle = record.unit is Unit.SUBTITLE
        text = without_markup(record.text) if is_subtitle else record.text
        if record.speaker and is_system(record.speaker):
            dropped["system_messages"] += 1
        elif text[:1].isalnum() or split_tokenized(text):
            parts[record.part].append(text)
        else:
            dropped["no_words" if is_subtitle else "empty"] += 1
    return parts


def _split(
    sentences: list[str], held_out: list[str], rng: np.random.Generator
) -> dict[str, list[str]]:
    """A twentieth for each part that is `held_out`, and the rest for training."""
    size = max(1, round(len(sentences) / 20))
    drawn = np.split(rng.permutation(len(sentences)), size * np.arange(1, len(held_out) + 1))
    rows = zip((*held_out, "train"), drawn, strict=True)
    return {name: [sentences[index] for index in np.sort(part)] for name, part in rows}
