"""From paragraphs and wrapped lines to sentences."""

import re
from collections.abc import Iterable, Iterator, Sequence

from vqcore.text.files import look_ahead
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


def looks_like_prose(lines: Sequence[str]) -> bool:
    """Whether many lines hold the end of a sentence, or some do and most stop within one."""
    sample = lines[:: max(1, len(lines) // 2000)]
    joined = sum(bool(_INNER_SENTENCE_END.search(line)) for line in sample)
    unfinished = sum(not _SENTENCE_END.search(line[-20:]) for line in sample)
    return 4 * joined > len(sample) or (20 * joined > len(sample) and 2 * unfinished > len(sample))


def _wraps(before: str, line: str, width: int) -> bool:
    """Whether `line` goes on from `before`. A heading or a paragraph's end leaves room to spare."""
    if not (before and line):
        return False
    if line[0].islower() and not _SENTENCE_END.search(before[-20:]):
        return True
    has_room = 2 * (len(before) + len(line.partition(" ")[0])) < width
    return not has_room and max(len(before), len(line)) <= _LONGEST_WRAPPED_LINE


def _sentences(paragraph: str) -> list[str]:
    import sentencex

    return [text for sentence in sentencex.segment("en", paragraph) if (text := sentence.strip())]
