"""Prompts in one file and their replies in another, line for line."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from vqcore.errors import UserError
from vqcore.text.choices import UnclearData
from vqcore.text.files import Source, single_source
from vqcore.text.formats import RECORD_FORMATS, SUBTITLE_FORMATS, is_text
from vqcore.text.report import Notes

_SOURCE_WORDS = ("source", "sources", "src", "prompts", "questions")
_TARGET_WORDS = ("target", "targets", "tgt", "trg", "replies", "responses", "answers")
_SIDE = re.compile(f"(?<![a-z])(?:{'|'.join(_SOURCE_WORDS + _TARGET_WORDS)})(?![a-z])")


def find_targets(sources: list[Source]) -> dict[Source, Source]:
    """The file of replies for each file of prompts: the one with its name but for that word."""
    sides: dict[tuple[str, bool], Source] = {}
    for source in sources:
        if found := _side(source):
            sides[found] = source
    targets = {
        source: sides[pattern, False]
        for (pattern, is_source), source in sides.items()
        if is_source and (pattern, False) in sides
    }
    # Alone, "Source Code.txt" is a film. Beside files in pairs, it has lost its other half.
    for (pattern, is_source), source in sides.items():
        if targets and (pattern, not is_source) not in sides:
            other = "replies" if is_source else "prompts"
            raise UnclearData(f"{source.label} has no file of {other} beside it, as the others do")
    return targets


def with_other_half(source: Source) -> list[Source]:
    """A file that is given by itself, and the one beside it that completes it, if there is one."""
    if not (side := _side(source)):
        return [source]
    beside = (single_source(file) for file in sorted(Path(source.label).parent.iterdir()))
    return [source, *(other for other in beside if _side(other) == (side[0], not side[1]))][:2]


def read_pairs(source: Source, target: Source, encoding: str, notes: Notes) -> Iterator[str | None]:
    notes.format = f"line for line with {Path(target.label).name}"
    # Two members of a compressed tar cannot be read by turns without unpacking it at every turn.
    with target.seekable() as copy:
        replies = replace(target, open=lambda: copy, is_unpacked=True).lines(encoding)
        for sides in zip_longest(source.lines(encoding), replies):
            texts = [side[1].strip() if side else "" for side in sides]
            if all(texts):
                yield from (*texts, None)
            elif any(texts) and None in sides:
                longer, shorter = (source, target) if sides[0] else (target, source)
                raise UserError(
                    f"{longer.label}, line {(sides[0] or sides[1])[0]}: {shorter.label} has "
                    "already ended, and the two must have the same number of lines"
                )
            else:
                notes.dropped["empty"] += any(texts)


def _side(source: Source) -> tuple[str, bool] | None:
    """The name with a gap for the side, and whether the side is that of the prompts."""
    name = source.plain_name
    is_lines = name.suffix not in (*RECORD_FORMATS, *SUBTITLE_FORMATS) and is_text(source)
    text = str(name) if source.member else name.name
    found = list(_SIDE.finditer(text))
    if not found or not (is_lines or _SIDE.fullmatch(name.suffix[1:])):
        return None
    return f"{text[: found[-1].start()]}*{text[found[-1].end() :]}", found[-1][0] in _SOURCE_WORDS
