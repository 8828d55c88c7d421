"""The sentences of one film, from SRT, WebVTT, ASS or the XML of OPUS."""

import html
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, NoReturn
from xml.parsers import expat

import pysubs2

from vqcore.errors import UserError

_LONGEST_PAUSE_MS = 3000  # within one sentence
_NEW_SPEAKER = re.compile(r"[-\u2010-\u2015]|>>")
_CLOSERS = "\"')]\u201d\u2019\u00bb\u266a\u266b# "
_ENDS = tuple(".!?\u2026\u3002\uff01\uff1f")
_ELLIPSES = ("...", "\u2026")
_MAY_END_SENTENCE = re.compile(r"""(?<=[.!?])(?<!\.\.)["'\u201d\u2019]? (?=[^\s.!?"\u00bb])""")
_ABBREVIATION = re.compile(r"\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|vs|Lt|Sgt|Capt|Col)\.$")
_TIMING = re.compile(r"\s*\d[\d:.,]*\s*-->")
_INLINE_TIME = re.compile(r"<[\d:.]+>")
_VOICE = re.compile(r"<v[ .][^<>]*>")


class _Cue(NamedTuple):
    start: int
    end: int
    lines: list[str]


def subtitle_sentences(lines: list[str], kind: str, label: str) -> list[str]:
    """`kind` is "srt", "vtt", "ass" or "ssa". A sentence may span cues, and a cue hold several."""
    events = _parse(lines, kind, label).get_text_events()
    cues = []
    # ASS repeats a line to draw it in layers, and need not be in order.
    unique = dict.fromkeys((event.start, event.end, event.plaintext) for event in events)
    for start, end, content in sorted(unique, key=lambda cue: cue[0]):
        shown = (" ".join(html.unescape(line).split()) for line in content.split("\n"))
        if kept := list(filter(None, shown)):
            cues.append(_Cue(start, end, kept))
    turns = _turns(_without_rolling(cues) if kind == "vtt" else cues)
    return [sentence for turn in turns for sentence in _sentences(turn)]


def opus_sentences(content: bytes, label: str) -> list[str]:
    """The text of each <s>, whether it is raw or in <w> tokens."""
    sentences: list[str] = []
    pieces: list[str] = []

    def start(name: str, _: object) -> None:
        if name == "s":
            pieces.clear()

    def end(name: str) -> None:
        if name == "s":
            sentences.append(" ".join("".join(pieces).split()))
        elif name in ("w", "time"):
            pieces.append(" ")

    def refuse_entity(*_: object) -> NoReturn:
        raise ValueError("it declares entities, which are never expanded")

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.EntityDeclHandler = pieces.append, refuse_entity
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise UserError(f"{label} is not OPUS XML: {error}") from error
    return list(filter(None, sentences))


def _parse(lines: list[str], kind: str, label: str) -> pysubs2.SSAFile:
    if kind in ("srt", "vtt"):
        # pysubs2 would take a timing that it cannot read for speech.
        time = pysubs2.formats.get_format_class(kind).TIMESTAMP  # type: ignore[attr-defined]
        for number, line in enumerate(lines, 1):
            if _TIMING.match(line) and len(time.findall(line)) != 2:
                raise UserError(f"{label}, line {number}: not a cue's times as .{kind} has them")
        # It strips the next cue's number from each cue, the last one too.
        lines = [*(_only_cues(lines) if kind == "vtt" else map(str.strip, lines)), "", "0"]
    try:
        return pysubs2.SSAFile.from_string("\n".join(lines), format_=kind)
    except Exception as error:  # pysubs2 lets through whatever a bad field causes
        raise UserError(f"{label} is not a valid .{kind} file") from error


def _only_cues(lines: list[str]) -> Iterator[str]:
    """pysubs2 reads WebVTT as SRT, and would take notes, styles and cue names for speech."""
    in_cue = has_text = False
    for line in lines:
        if _TIMING.match(line):
            in_cue, has_text = True, False
            yield from ("", "0", line)  # numbered, or a cue's last line could pass for the number
        elif not line.strip():
            # Automatic captions open a cue with a line of one space.
            in_cue = in_cue and bool(line) and not has_text
        elif in_cue:
            has_text = True
            yield _VOICE.sub("- ", _INLINE_TIME.sub("", line))


def _without_rolling(cues: list[_Cue]) -> list[_Cue]:
    """Automatic captions scroll: a cue starts with the last line of the one before."""
    repeats = [False, *(cue.lines[0] == last.lines[-1] for last, cue in pairwise(cues))]
    marked = list(zip(cues, repeats, strict=False))
    if not any(repeat and len(cue.lines) > 1 for cue, repeat in marked):
        return cues
    fresh = (cue._replace(lines=cue.lines[repeat:]) for cue, repeat in marked)
    return [cue for cue in fresh if cue.lines]


def _turns(cues: list[_Cue]) -> list[str]:
    """Join lines for as long as one speaker's sentence goes on."""
    # In captions with hardly any full stops, the lack of one says nothing.
    punctuated = 5 * sum(_ends_sentence(cue.lines[-1]) for cue in cues) >= len(cues)
    turns: list[list[str]] = []
    for index, cue in enumerate(cues):
        may_join = index > 0 and punctuated and cue.start - cues[index - 1].end <= _LONGEST_PAUSE_MS
        for number, line in enumerate(cue.lines):
            if (number or may_join) and _continues(turns[-1][-1], line):
                turns[-1].append(line)
            else:
                turns.append([line])
    return [" ".join(turn) for turn in turns]


def _continues(before: str, line: str) -> bool:
    if before.endswith(_ELLIPSES) and (line.startswith(_ELLIPSES) or line[0].islower()):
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
