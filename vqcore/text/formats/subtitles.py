"""SRT, WebVTT and ASS: a record for each voice of each cue."""

import html
import re
from collections.abc import Iterator

import pysubs2

from vqcore.errors import UserError
from vqcore.text.formats.records import Reading, Record, Records, Unit
from vqcore.text.sources.decoding import decode_lines
from vqcore.text.sources.files import MAX_PARSED_WHOLE, Source

_TIMING = re.compile(r"\s*\d[\d:.,]*\s*-->")
_INLINE_TIME = re.compile(r"<[\d:.]+>")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?(?:\s+([^<>]*))?>")
_VOICE_MARK = "\x01"  # around a voice's name, since pysubs2 drops every tag


def read(kind: str, source: Source, reading: Reading) -> Records:
    lines = decode_lines(source.read(MAX_PARSED_WHOLE), source.label, reading.choices.encoding)
    events = _parse(lines, kind, source.label).get_text_events()
    if not events and any(map(str.strip, lines)) and not is_vtt(lines, reading):
        raise UserError(f"{source.label} holds no cues")
    for event in events:
        pieces = [event.name, *html.unescape(event.plaintext).split(_VOICE_MARK)]
        for speaker, text in zip(pieces[::2], pieces[1::2], strict=False):
            if text.strip():
                yield Record(text, 0, Unit.CUE, speaker.strip(), time=event.start, end=event.end)


def is_vtt(head: list[str], _: Reading) -> bool:
    return bool(head) and head[0].startswith("WEBVTT")


def is_srt(head: list[str], _: Reading) -> bool:
    return any(_TIMING.match(line) and line.count(":") >= 4 for line in head[:5])


def is_ass(head: list[str], _: Reading) -> bool:
    return bool(head) and head[0].strip() == "[Script Info]"


def _parse(lines: list[str], kind: str, label: str) -> pysubs2.SSAFile:
    if kind in ("srt", "vtt"):
        # pysubs2 would take a timing that it cannot read for speech.
        time = pysubs2.formats.get_format_class(kind).TIMESTAMP  # type: ignore[attr-defined]
        for number, line in enumerate(lines, 1):
            if _TIMING.match(line) and len(time.findall(line)) != 2:
                raise UserError(f"{label}, line {number}: not a cue's times as .{kind} has them")
        # It strips the next cue's number from each cue, the last one too.
        lines = [*(_only_cues(lines) if kind == "vtt" else map(str.strip, lines)), "", "0"]
    text = _VOICE.sub(rf"{_VOICE_MARK}\1{_VOICE_MARK}", _INLINE_TIME.sub("", "\n".join(lines)))
    try:
        return pysubs2.SSAFile.from_string(text, format_=kind)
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
            yield line
