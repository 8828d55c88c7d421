"""What every format yields, and what it is given to read."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, islice
from typing import Any, TypeVar

from vqcore.text.choices import Choices
from vqcore.text.sources.decoding import MAX_LINE, decode, split_lines
from vqcore.text.sources.files import Source

Item = TypeVar("Item")

PARTS = ("train", "valid", "test")
ROOT = ""  # the parent of a message that answers nothing

_LOOK_AHEAD = 100
_PART_WORD = re.compile(
    "(?:(?P<train>train(?:ing)?)|(?P<valid>val|valid|validation|dev|devel|eval|evaluation)"
    "|(?P<test>test(?:ing)?|tst|h[eo]ld[ _-]?out))(?:[ _-]?(?:set|data))?"
)
_WORD = re.compile("h[eo]ld[ _-]out|[a-z]+")
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")


class Unit(Enum):
    """How a record's text stands to a sentence or a turn."""

    MESSAGE = auto()  # whole, as its writer gave it: a cell, or an item of a list
    LINE = auto()  # of running text, so it may be wrapped
    CUE = auto()  # the lines that are on a screen from `time` to `end`
    SUBTITLE = auto()  # one sentence of a film, with its markup


@dataclass(slots=True)
class Record:
    text: str
    # A number where its records stand together, or a name where the file may scatter them.
    conversation: int | str = 0
    unit: Unit = Unit.MESSAGE
    speaker: str = ""
    part: str | None = None  # one of PARTS, where the record itself says so
    time: Any = None  # as it is written, or a cue's start in milliseconds
    end: int = 0
    turn: float | None = None  # its number in the conversation
    id: str | None = None
    parent: str | None = None  # the id of what it answers, or ROOT; None for the one before it


Records = Iterator[Record]


@dataclass
class Reading:
    """One file as it is read: how to read it, and what has been found out about it."""

    name: str
    choices: Choices
    for_pairs: bool  # which decides the columns that are wanted
    format: str = "text"
    columns: list[str] = field(default_factory=list)
    has_usual_columns: bool = False
    dropped: Counter[str] = field(default_factory=Counter)  # by the reasons of report.py

    def text(self, source: Source) -> Iterator[str]:
        return decode(source.chunks(), source.label, self.choices.encoding)

    def lines(self, source: Source, limit: int | None = MAX_LINE) -> Iterator[str]:
        return split_lines(self.text(source), source.label, limit)


def look_ahead(items: Iterable[Item]) -> tuple[list[Item], Iterator[Item]]:
    """The first few, by which to judge a file, and then all of them."""
    rest = iter(items)
    head = list(islice(rest, _LOOK_AHEAD))
    return head, chain(head, rest)


def part_called(word: str) -> str | None:
    """Which of PARTS a lower-case word such as "dev" stands for."""
    found = _PART_WORD.fullmatch(word)
    return found.lastgroup if found else None


def part_in(name: str) -> str | None:
    """The last that a name such as "wiki.test.tokens" mentions."""
    return next(filter(None, map(part_called, words_in(name)[::-1])), None)


def words_in(name: str) -> list[str]:
    return _WORD.findall(_CAMEL_HUMP.sub(" ", name).lower())
