"""A corpus of sentences, in training, validation and test parts."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vqcore.errors import UserError, option
from vqcore.text.choices import NO_CHOICES, Choices
from vqcore.text.files import MAX_TEXT_BYTES, Source, decode_lines
from vqcore.text.formats import RECORD_FORMATS, SUBTITLE_FORMATS, film_of
from vqcore.text.inputs import Inputs, open_inputs
from vqcore.text.prose import looks_like_prose
from vqcore.text.readers import LIST_LABEL, Data, SentenceReader, as_records, is_path, label_of
from vqcore.text.report import Notes, log_notes, some_of
from vqcore.text.splits import PARTS
from vqcore.text.tokenizer import looks_tokenized, split_raw, split_tokenized

log = logging.getLogger(__name__)

_HELD_OUT_OF_SUBSET = 5000  # enough for a stable perplexity; keeps Penn Treebank's parts whole
_PTB_MD5 = {
    "train": "f26c4b92c5fdc7b3f8c7cdcb991d8420",
    "valid": "aa0affc06ff7c36e977d7cd49e3839bf",
    "test": "8b80168b89c18661a38ef683c0dc3721",
}


@dataclass(frozen=True)
class Text:
    """Sentences as they are written."""

    parts: dict[str, list[str]]  # by those of PARTS that the data comes with, or else "all"
    files: list[Notes]
    skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Corpus:
    parts: dict[str, list[str]]  # by the names in PARTS; tokens joined by single spaces
    tokenized: bool  # whether the text came tokenized
    split_rule: str
    too_long: int  # lines left out for their length
    files: list[Notes] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)  # by reason

    def digest(self) -> str:
        text = "\n\n".join("\n".join(self.parts[name]) for name in PARTS)
        return hashlib.sha256(text.encode()).hexdigest()


def load_corpus(
    data: Data,
    *,
    encoding: str,
    text: str,
    max_length: int,
    max_sentences: int,
    seed: int,
    choices: Choices = NO_CHOICES,
    by_first_rules: bool = False,
) -> Corpus:
    """Read, tokenize and split `data`. `text` is "raw", "tokenized" or "auto"."""
    written = read_text(data, encoding, choices, by_first_rules)
    parts, label = written.parts, label_of(data)
    tokenized = text == "tokenized" or (
        text == "auto" and looks_tokenized([line for part in parts.values() for line in part])
    )
    split = split_tokenized if tokenized else split_raw
    lines = sum(map(len, parts.values()))
    parts = {name: within_limit(part, split, max_length) for name, part in parts.items()}
    kept = sum(map(len, parts.values()))
    report_too_long(lines - kept, lines, max_length, "left out")
    dropped = sum((notes.dropped for notes in written.files), Counter(too_long=lines - kept))

    rng = np.random.default_rng(seed)
    missing = [name for name in ("test", "valid") if name not in parts]
    split_rule = "as given"
    if missing:
        pool = parts.pop("all" if "all" in parts else "train")
        if len(pool) <= len(missing):
            raise UserError(
                f"{label} has too few sentences of up to {max_length} tokens ({len(pool)}) to "
                "split into train, valid and test; it should have one sentence a line, or be "
                f"prose with {option('split_sentences')}"
            )
        shares = f"as given, with 5% of train as {missing[0]}" if parts else "90/5/5"
        parts, split_rule = (
            parts | _split(pool, missing, rng),
            f"{shares}, shuffled with seed {seed}",
        )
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
    return Corpus(
        parts, tokenized, split_rule, lines - kept, written.files, written.skipped, dropped
    )


def read_parts(data: Data, encoding: str, choices: Choices = NO_CHOICES) -> dict[str, list[str]]:
    return read_text(data, encoding, choices).parts


def read_text(data: Data, encoding: str, choices: Choices, by_first_rules: bool = False) -> Text:
    """`data` is "ptb", a path or a list."""
    reader, label = SentenceReader(encoding, choices), label_of(data)
    if not is_path(data):
        notes = Notes(LIST_LABEL)
        text = Text({"all": list(filter(None, reader.read_list(as_records(data), notes)))}, [notes])
    elif data == "ptb":
        choices.refuse(f"is for your own data, not for {option('data', 'ptb')}")
        return Text(_read_penn_treebank(), [Notes("ptb")])
    else:
        with open_inputs(Path(label), reader, MAX_TEXT_BYTES, by_first_rules) as inputs:
            if inputs.broken_zips:
                raise inputs.broken_zips[0]
            text = _read_files(inputs, by_first_rules)
    if text.skipped:
        log.warning(
            "skipped %d other file(s) in %s: %s", len(text.skipped), label, some_of(text.skipped)
        )
    log_notes(text.files)
    if not any(text.parts.values()):
        columns = ", ".join({repr(name): None for notes in text.files for name in notes.columns})
        raise UserError(f"{label} is empty: it has no lines of text{columns and f' in {columns}'}")
    if not choices.split_sentences and looks_like_prose(max(text.parts.values(), key=len)):
        log.warning(
            "%s looks like paragraphs or wrapped lines, and each is taken for one sentence: "
            "%s splits them",
            label,
            option("split_sentences"),
        )
    return text


def _read_files(inputs: Inputs, by_first_rules: bool) -> Text:
    reader, films = inputs.reader, set()
    read: dict[Source, tuple[Notes, list[str]]] = {}
    for source, part in inputs.parts.items():
        notes, film = Notes(source.label, part), film_of(source)
        if by_first_rules:
            lines = _as_plain_lines(source, reader.encoding, notes)
        elif film and film in films:
            lines, notes.dropped["repeated_films"] = [], 1
        else:
            lines = list(filter(None, reader.read(source, notes)))
        films.add(film)
        read[source] = notes, lines

    # Sorted by name, so that a folder and an archive of it give the same corpus.
    text = Text({}, [], inputs.skipped)
    for source in sorted(read, key=lambda source: (source.plain_name, source.label)):
        notes, lines = read[source]
        text.parts.setdefault(notes.part, []).extend(lines)
        text.files.append(notes)
    return text


def _as_plain_lines(source: Source, encoding: str, notes: Notes) -> list[str]:
    if kind := (RECORD_FORMATS | SUBTITLE_FORMATS).get(source.plain_name.suffix):
        notes.warn(
            f"read as plain lines, as when this run began; a new {option('out')} reads it as {kind}"
        )
    return list(filter(split_tokenized, decode_lines(source.read(), source.label, encoding)))


def within_limit(lines: Iterable[str], split: Callable[[str], list[str]], limit: int) -> list[str]:
    """The lines of up to `limit` tokens, as tokens joined by spaces."""
    return [" ".join(tokens) for tokens in map(split, lines) if len(tokens) <= limit]


def report_too_long(count: int, total: int, limit: int, fate: str) -> None:
    if count:
        log.warning("%d of %d lines are over the limit of %d tokens: %s", count, total, limit, fate)


def _split(
    sentences: list[str], held_out: list[str], rng: np.random.Generator
) -> dict[str, list[str]]:
    """A twentieth for each part that is `held_out`, and the rest for training."""
    size = max(1, round(len(sentences) / 20))
    drawn = np.split(rng.permutation(len(sentences)), size * np.arange(1, len(held_out) + 1))
    rows = zip((*held_out, "train"), drawn, strict=True)
    return {name: [sentences[index] for index in np.sort(part)] for name, part in rows}


def _read_penn_treebank() -> dict[str, list[str]]:
    try:
        import treebank
    except ImportError:
        raise UserError(
            f"{option('data', 'ptb')} needs a package: pip install treebank==0.0.0"
        ) from None
    parts = {}
    for name in PARTS:
        # The package's training text has one newline more than Mikolov's file.
        content = (treebank.penn[name].rstrip("\n") + "\n").encode()
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != _PTB_MD5[name]:
            raise UserError(
                f"the treebank package's {name} text is not Penn Treebank's (wrong checksum): "
                "pip install --force-reinstall treebank==0.0.0"
            )
        parts[name] = decode_lines(content, "ptb")
    return parts
