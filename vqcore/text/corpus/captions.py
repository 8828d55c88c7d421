"""From the cues of a film to its sentences. One may span cues, and a cue may hold several."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from vqcore.text.corpus.speakers import cue_labels
from vqcore.text.formats.records import Record, Records, Unit
from vqcore.text.tokenizer import split_tokenized

_LONGEST_PAUSE_MS = 3000  # within one sentence
_NEW_SPEAKER = re.compile(r"[-\u2010-\u2015]|>>")
_CLOSERS = "\"')]\u201d\u2019\u00bb\u266a\u266b# "
_ENDS = tuple(".!?\u2026\u3002\uff01\uff1f")
_ELLIPSES = ("...", "\u2026")
_MAY_END_SENTENCE = re.compile(r"""(?<=[.!?])(?<!\.\.)["'\u201d\u2019]? (?=[^\s.!?"\u00bb])""")
_ABBREVIATION = re.compile(r"\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|vs|Lt|Sgt|Capt|Col)\.$")
_MOST_LINES_SHOWN = 8


class _Line(NamedTuple):
    speaker: str
    text: str


class _Cue(NamedTuple):
    start: int
    end: int
    lines: list[_Line]


def join_cues(records: Records) -> Records:
    # A line may be repeated to draw it in layers, and cues need not be in order.
    unique = dict.fromkeys((r.time, r.end, r.speaker, r.text) for r in records)
    cues: list[_Cue] = []
    for start, end, speaker, text in sorted(unique, key=lambda cue: cue[0]):
        shown = (" ".join(split_tokenized(line)) for line in text.split("\n"))
        lines = [_Line(speaker, line) for line in shown if line]
        if cues and cues[-1][:2] == (start, end) and speaker:  # a further voice
            cues[-1].lines.extend(lines)
        elif lines:
            cues.append(_Cue(start, end, lines))
    for turn in _turns(_without_scrolling(cues)):
        yield from (Record(text, 0, Unit.SUBTITLE) for text in _sentences(turn))


def _without_scrolling(cues: list[_Cue]) -> list[_Cue]:
    """Live captions scroll or grow: a cue starts with the last lines of the one before."""
    overlaps = [_overlap(before, cue) for before, cue in pairwise(cues)]
    scrolls = sum(
        size > 0 and (len(cue.lines) > 1 or before.lines != cue.lines)
        for size, (before, cue) in zip(overlaps, pairwise(cues), strict=True)
    )
    if not scrolls or 4 * scrolls < len(overlaps):  # in a film, a line is now and then said twice
        return cues
    fresh = zip(cues, [0, *overlaps], strict=True)
    return [cue._replace(lines=new) for cue, size in fresh if (new := [*_after(size, cue.lines)])]


def _overlap(before: _Cue, cue: _Cue) -> int:
    """In characters, with a space after each line."""
    new = "".join(f"{line.text} " for line in cue.lines)
    old = [f"{line.text} " for line in before.lines[-_MOST_LINES_SHOWN:]]
    tails = ("".join(old[first:]) for first in range(len(old)))
    return next((len(tail) for tail in tails if new.startswith(tail)), 0)


def _after(size: int, lines: list[_Line]) -> Iterator[_Line]:
    for speaker, text in lines:
        if size < len(text):
            yield _Line(speaker, text[max(size, 0) :])
        size -= len(text) + 1


def _turns(cues: list[_Cue]) -> Iterator[str]:
    """Joins lines for as long as one speaker's sentence goes on."""
    label_in = cue_labels(line.text for cue in cues for line in cue.lines)
    # In captions with hardly any full stops, the lack of one says nothing.
    punctuated = 5 * sum(_ends_sentence(cue.lines[-1].text) for cue in cues) >= len(cues)
    speaker, turn = "", list[str]()
    for index, cue in enumerate(cues):
        may_join = index > 0 and punctuated and cue.start - cues[index - 1].end <= _LONGEST_PAUSE_MS
        for number, (name, text) in enumerate(cue.lines):
            if label := label_in(text):
                name, text = label[1], text[label.end() :]
            is_same_speaker = name in ("", speaker)
            if turn and not (
                is_same_speaker and (number or may_join) and _continues(turn[-1], text)
            ):
                yield " ".join(turn)
                turn = []
            speaker = name or speaker
            turn += [text] if text else []
    if turn:
        yield " ".join(turn)


def _continues(before: str, line: str) -> bool:
    if before.endswith(_ELLIPSES) and (line.startswith(_ELLIPSES) or line[:1].islower()):
        return True
    return not _NEW_SPEAKER.match(line) and not _ends_sentence(before)


def _ends_sentence(text: str) -> bool:
    is_sound_or_song = text.endswith(("]", ")", "\u266a", "\u266b"))
    stops = text.rstrip(_CLOSERS).endswith(_ENDS) and not _ABBREVIATION.search(text[-8:])
    return stops or is_sound_or_song


def _sentences(turn: str) -> Iterator[str]:
    start = 0
    for gap in _MAY_END_SENTENCE.finditer(turn):
        before = turn[max(0, gap.start() - 8) : gap.start()]
        if not turn[gap.end()].islower() and not _ABBREVIATION.search(before):
            yield turn[start : gap.end() - 1]
            start = gap.end()
    yield turn[start:]
