"""From paragraphs and wrapped lines to sentences."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from operator import attrgetter

from vqcore.text.choices import UnclearData, switch
from vqcore.text.corpus.speakers import is_system
from vqcore.text.formats.records import Reading, Record, Records, Unit, look_ahead
from vqcore.text.tokenizer import split_tokenized

_LONGEST_WRAPPED_LINE = 200  # characters
_LONGEST_PARAGRAPH = 1 << 16  # characters held before the finished sentences are handed on
_BROKEN_WORD = re.compile(r"\w-$")
_SENTENCE_END = re.compile(r"""[.!?\u2026\u3002]["')\u201d\u2019]*\s*$""")
_INNER_SENTENCE_END = re.compile(
    r"""[^\WA-Z]{2}(?<!Mrs)[.!?]["')\u201d\u2019]*\s+["'(\u201c\u2018]*[A-Z]"""
)


def split_prose(lines: Iterable[str]) -> Iterator[str | None]:
    """The sentences, with None where a blank line was."""
    head, texts = look_ahead(" ".join(split_tokenized(line)) for line in lines)
    lengths = sorted(map(len, head))
    width = lengths[len(lengths) * 9 // 10] if lengths else 0
    paragraph = before = ""
    for line in texts:
        if not _wraps(before, line, width):
            yield from _sentences(paragraph)
            paragraph = ""
        elif len(paragraph) > _LONGEST_PARAGRAPH:
            *finished, paragraph = _sentences(paragraph)
            yield from finished
            if len(paragraph) > _LONGEST_PARAGRAPH:  # there is no full stop in it
                yield paragraph
                paragraph = ""
        paragraph += line if not paragraph or _BROKEN_WORD.search(before[-2:]) else " " + line
        before = line
        if not line:
            yield None
    yield from _sentences(paragraph)


def looks_like_prose(lines: Sequence[str], are_cells: bool) -> bool:
    """Whether many hold the end of a sentence. A cell, such as a short review, may hold one."""
    sample = lines[:: max(1, len(lines) // 2000)]
    return _share_with_ends(sample, 1 + are_cells) > 1 / 4 or _are_wrapped(sample)


def check_for_book(head: list[Record], reading: Reading) -> None:
    """Stops at a file of paragraphs or wrapped lines. A line of two sentences is only a turn."""
    lines = [record.text for record in head if record.unit is Unit.LINE and not record.speaker]
    if not lines or reading.choices.split_sentences is not None or reading.choices.separator:
        return
    going_on = sum(_goes_on(before, line) for before, line in pairwise(lines))
    if _share_with_ends(lines, 2) > 1 / 2 or (2 * going_on > len(lines) and _are_wrapped(lines)):
        raise unsplit_prose(reading.name)


def unsplit_prose(label: str) -> UnclearData:
    return UnclearData(
        f"{label} looks like paragraphs or wrapped lines: give {switch('split_sentences', True)} "
        f"to split them, or {switch('split_sentences', False)} to take each as it is"
    )


def _share_with_ends(lines: Sequence[str], least: int) -> float:
    ends = (len(_INNER_SENTENCE_END.findall(line, 0, 5000)) for line in lines)
    return sum(count >= least for count in ends) / len(lines)


def _are_wrapped(lines: Sequence[str]) -> bool:
    """Whether they are of one width, most stop within a sentence, and some hold the end of one."""
    lengths = sorted(map(len, lines))
    middle, long = (lengths[len(lines) * tenths // 10] for tenths in (5, 9))
    unfinished = sum(not _SENTENCE_END.search(line[-20:]) for line in lines)
    are_even = middle >= max(25, 0.75 * long)
    return are_even and 2 * unfinished > len(lines) and _share_with_ends(lines, 1) > 1 / 20


def _goes_on(before: str, line: str) -> bool:
    return line[0].islower() and not _SENTENCE_END.search(before[-20:])


def _wraps(before: str, line: str, width: int) -> bool:
    """Whether `line` goes on from `before`. A heading or a paragraph's end leaves room to spare."""
    if not (before and line):
        return False
    if _goes_on(before, line):
        return True
    has_room = 2 * (len(before) + len(line.partition(" ")[0])) < width
    return not has_room and max(len(before), len(line)) <= _LONGEST_WRAPPED_LINE


def _sentences(paragraph: str) -> list[str]:
    import sentencex

    return [text for sentence in sentencex.segment("en", paragraph) if (text := sentence.strip())]


def split_records(records: Records) -> Records:
    """Lines are joined where they are wrapped. Any other record is a paragraph by itself."""
    head, records = look_ahead(records)
    if head and head[0].unit is Unit.LINE:
        block = 0
        for sentence in split_prose(_with_blank_lines(records)):
            if sentence is None:
                block += 1
            else:
                yield Record(sentence, block, part=head[0].part)
        return
    for record in records:
        sentences = filter(None, split_prose(record.text.splitlines()))
        yield from [replace(record, text=sentence) for sentence in sentences] or [record]


def _with_blank_lines(records: Records) -> Iterator[str]:
    for _, block in groupby(records, attrgetter("conversation")):
        yield from (record.text for record in block if not is_system(record.speaker))
        yield ""
