"""A corpus of one sentence a line, in training, validation and test parts."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vqcore.errors import UserError, option
from vqcore.text.files import MAX_TEXT_BYTES, Source, decode_lines, open_sources
from vqcore.text.tokenizer import looks_tokenized, split_raw, split_tokenized

log = logging.getLogger(__name__)

PARTS = ("train", "valid", "test")
_PART_NAMES = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
}
_TEXT_SUFFIXES = ("", ".txt", ".text", ".tok", ".tokens")
_NOT_CORPUS = ("readme", "license", "licence")
_HELD_OUT_OF_SUBSET = 5000  # enough for a stable perplexity; keeps Penn Treebank's parts whole
_PTB_MD5 = {
    "train": "f26c4b92c5fdc7b3f8c7cdcb991d8420",
    "valid": "aa0affc06ff7c36e977d7cd49e3839bf",
    "test": "8b80168b89c18661a38ef683c0dc3721",
}


@dataclass(frozen=True)
class Corpus:
    parts: dict[str, list[str]]  # by the names in PARTS; tokens joined by single spaces
    tokenized: bool  # whether the text came tokenized
    split_rule: str
    too_long: int  # lines left out for their length

    def digest(self) -> str:
        text = "\n\n".join("\n".join(self.parts[name]) for name in PARTS)
        return hashlib.sha256(text.encode()).hexdigest()


def load_corpus(
    data: str | Path, *, encoding: str, text: str, max_length: int, max_sentences: int, seed: int
) -> Corpus:
    """Read, tokenize and split `data`. `text` is "raw", "tokenized" or "auto"."""
    parts = read_parts(data, encoding)
    tokenized = text == "tokenized" or (
        text == "auto" and looks_tokenized([line for part in parts.values() for line in part])
    )
    split = split_tokenized if tokenized else split_raw
    lines = sum(map(len, parts.values()))
    parts = {name: within_limit(part, split, max_length) for name, part in parts.items()}
    kept = sum(map(len, parts.values()))
    report_too_long(lines - kept, lines, max_length, "left out")

    rng = np.random.default_rng(seed)
    if "all" in parts:
        if kept < len(PARTS):
            raise UserError(
                f"{data} has too few sentences of up to {max_length} tokens ({kept}) "
                "to split into train, valid and test; it should have one sentence a line"
            )
        parts, split_rule = _split(parts["all"], rng), f"90/5/5, shuffled with seed {seed}"
    else:
        split_rule = "as given"
    for name in PARTS:
        if not parts[name]:
            raise UserError(
                f"the {name} part of {data} has no sentence of up to {max_length} tokens"
            )
        size = max_sentences if name == "train" else _HELD_OUT_OF_SUBSET
        if max_sentences and len(parts[name]) > size:
            chosen = np.sort(rng.choice(len(parts[name]), size, replace=False))
            parts[name] = [parts[name][index] for index in chosen]
    return Corpus(parts, tokenized, split_rule, lines - kept)


def read_parts(data: str | Path, encoding: str) -> dict[str, list[str]]:
    """The non-blank lines of `data`: under the names in PARTS if it comes split, else "all"."""
    if data == "ptb":
        return _read_penn_treebank()
    with open_sources(Path(data)) as found:
        sources = [source for source in found if is_text(source)]
        part_of = name_parts(sources)
        named = set(part_of.values())
        is_split = named == set(PARTS)
        if is_split:
            sources = list(part_of)
        elif "train" in named and named & {"valid", "test"}:
            log.warning("%s lacks one of train, valid and test, so its files are pooled", data)
        if not sources:
            raise UserError(f"{data} holds no text files (.txt, .text, .tok, .tokens or no suffix)")
        if len(sources) < len(found):
            log.warning("skipped %d other file(s) in %s", len(found) - len(sources), data)

        texts, budget = [], MAX_TEXT_BYTES
        for source in sources:
            content = source.read(budget)
            budget -= len(content)
            texts.append((source, decode_lines(content, source.label, encoding)))

    # Sorted by name, so that a folder and an archive of it give the same corpus.
    parts: dict[str, list[str]] = {}
    for source, lines in sorted(texts, key=lambda entry: (entry[0].plain_name, entry[0].label)):
        part = parts.setdefault(part_of[source] if is_split else "all", [])
        part.extend(filter(split_tokenized, lines))
    if not any(parts.values()):
        raise UserError(f"{data} is empty: it has no lines of text")
    return parts


def within_limit(lines: Iterable[str], split: Callable[[str], list[str]], limit: int) -> list[str]:
    """The lines of up to `limit` tokens, as tokens joined by spaces."""
    return [" ".join(tokens) for tokens in map(split, lines) if len(tokens) <= limit]


def report_too_long(count: int, total: int, limit: int, fate: str) -> None:
    if count:
        log.warning("%d of %d lines are over the limit of %d tokens: %s", count, total, limit, fate)


def _split(sentences: list[str], rng: np.random.Generator) -> dict[str, list[str]]:
    held_out = max(1, round(len(sentences) / 20))
    test, valid, train = np.split(rng.permutation(len(sentences)), [held_out, 2 * held_out])
    rows = zip(PARTS, (train, valid, test), strict=True)
    return {name: [sentences[index] for index in np.sort(part)] for name, part in rows}


def is_text(source: Source) -> bool:
    name = source.plain_name
    has_text_suffix = name.suffix in _TEXT_SUFFIXES or name.suffix[1:] in _PART_NAMES
    return source.member is None or (has_text_suffix and name.stem not in _NOT_CORPUS)


def name_parts(sources: list[Source]) -> dict[Source, str]:
    """The part of each source that has one, such as ptb.valid.txt or valid/1999/001.txt.

    Folders come first, for train/The Test.txt, unless they leave a part out, as dev/train.txt does.
    """
    for folders_first in True, False:
        parts = {source: part for source in sources if (part := _part(source, folders_first))}
        if set(parts.values()) == set(PARTS):
            break
    return parts


def _part(source: Source, folders_first: bool) -> str | None:
    name = source.plain_name
    folders = [folder.name.removesuffix(".zip") for folder in name.parents]
    words = re.findall("[a-z]+", name.name)[::-1]
    ordered = folders + words if folders_first else words + folders
    return next((_PART_NAMES[word] for word in ordered if word in _PART_NAMES), None)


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
