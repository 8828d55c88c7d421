"""Prompts in one file and their replies in another, line for line."""

import re
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from vqcore.errors import UserError
from vqcore.text.choices import UnclearData
from vqcore.text.formats import TEXT, format_by_name
from vqcore.text.formats.records import Reading, Record, Records
from vqcore.text.sources.files import Source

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
    beside = (Source.at(file) for file in sorted(Path(source.label).parent.iterdir()))
    return [source, *(other for other in beside if _side(other) == (side[0], not side[1]))][:2]


def read(source: Source, target: Source, reading: Reading) -> Records:
    reading.format = f"line for line with {Path(target.label).name}"
    # Two members of a compressed tar cannot be read by turns without unpacking it at every turn.
    with target.seekable() as copy:
        replies = reading.lines(replace(target, open=lambda: copy, is_unpacked=True))
        for number, sides in enumerate(zip_longest(reading.lines(source), replies), 1):
            texts = [(side or "").strip() for side in sides]
            if all(texts):
                yield from (Record(text, number) for text in texts)
            elif any(texts) and None in sides:
                longer, shorter = (source, target) if texts[0] else (target, source)
                raise UserError(
                    f"{longer.label}, line {number}: {shorter.label} has already ended, and the "
                    "two must have the same number of lines"
                )
            elif any(texts):
                yield Record("", number)


def _side(source: Source) -> tuple[str, bool] | None:
    """The name with a gap for the side, and whether the side is that of the prompts."""
    name = source.plain_name
    is_lines = format_by_name(source) is TEXT
    text = str(name) if source.member else name.name
    found = list(_SIDE.finditer(text))
    if not found or not (is_lines or _SIDE.fullmatch(name.suffix[1:])):
        return None
    return f"{text[: found[-1].start()]}*{text[found[-1].end() :]}", found[-1][0] in _SOURCE_WORDS
