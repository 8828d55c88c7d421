"""Taking the speaker's name, and the time before it, out of the words."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

from vqcore.text.corpus.times import read_time
from vqcore.text.formats.records import Reading, Records, Unit, look_ahead
from vqcore.text.sources.decoding import MAX_LINE
from vqcore.text.tokenizer import split_tokenized

_ROLE = re.compile(r"(?:#+ ?)?(user|human|bot|chatbot|assistant|ai|gpt|system) ?:\s*", re.I)
_NAME = r"(#?[^\W\d][\w.'#-]{0,19}(?: [\w.'#-]{1,20}){0,2})"
# Ann:    - Ann (on TV):    **Ann:**    [Ann]:    <ann>
_LABEL = re.compile(
    rf"(?:[-\u2010-\u2015] ?|>> ?)?[*\[<]{{0,2}}{_NAME}[*\]>]{{0,2}}(?: ?\([^()]{{0,30}}\))?"
    r"(?: ?:\**(?:\s+|$|(?=[A-Z]))|\uff1a\s*|(?<=>)\s+)"
)
_DATE = (
    r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?(?:\d{1,4}[./-]\d\d?[./-]\d{1,4}\.?"
    r"|(?:\d\d? [A-Z][a-z]+|[A-Z][a-z]+ \d\d?),? \d{4})"
)
_MINUTES = r"\d\d(?:[:.]\d\d(?:[.,]\d+)?)?(?: ?[AaPp]\.? ?[Mm]\b\.?)?(?:Z|[+-]\d\d:?\d\d)?"
_STAMP = (
    rf"[\[(]?(?P<time>{_DATE}(?:(?:,? (?:at )?|T)\d\d?[:.]{_MINUTES}|(?=\]| - ))"
    rf"|\d\d?:{_MINUTES}(?:, {_DATE})?)[\])]?"
)
# 3/4/24, 9:00 - Ann: Ready?    [09:00] <ann> Ready?    Ann (9:00): Ready?    Ann Lee 9:00: Ready?
_STAMPED = (
    re.compile(
        rf"\u200e?{_STAMP}(?: [-\u2013|])?:?(?:\s+|$)"
        r"(?:(?P<speaker><[^<>\s]+>|[^:.!?]{1,40}:|[^:]{1,25}:)(?:\s+|$))?"
    ),
    re.compile(rf"(?P<speaker>[^:\[(]{{1,40}}) (?=[\[(]){_STAMP}:?(?:\s+|$)"),
    re.compile(rf"(?P<speaker>[A-Z]\w*(?: [A-Z\d]\w*){{0,2}})(?: [-\u2014])? {_STAMP}(?::\s+|:?$)"),
)
_ATTACHMENT = re.compile(r"\u200e?<(?:Media omitted|attached: [^<>]*)>|\u200e\w+ omitted")
_NOT_SPEAKERS = ("system", "developer", "tool", "function", "function_call", "observation")


def without_labels(records: Records, reading: Reading) -> Records:
    """Drops "User:", "Anna:" and "9:00 Anna:", where a file's records begin so as a rule."""
    head, records = look_ahead(records)
    texts = [visible for record in head if (visible := _visible(record.text))]
    for pattern in _STAMPED:
        stamps = list(filter(None, map(pattern.match, texts)))
        # The further lines of a message have no stamp.
        needed = 1 / 3 if 2 * sum(bool(s["speaker"]) for s in stamps) > len(stamps) else 4 / 5
        if stamps and len(stamps) >= needed * len(texts):
            reading.format += ", without the times and speakers"
            return _from_log(records, pattern, stamps)
    roles = [found[1].lower() for text in texts if (found := _ROLE.match(text))]
    names = [found[1] for text in texts if (found := _LABEL.match(text))]
    if len(set(roles)) > 1 and 3 * len(roles) > len(texts) and len(roles) >= len(names) / 2:
        patterns = [_ROLE]
    elif 5 * len(names) >= 4 * len(texts) and 1 < len(set(names)) <= len(names) / 2:
        patterns = [_ROLE, _LABEL]
    else:
        return records
    reading.format += ", without the speakers' labels"
    return _from_script(records, patterns)


def cue_labels(lines: Iterable[str]) -> Callable[[str], re.Match | None]:
    """Finds a label in a line of these captions, which name a speaker only where it changes."""
    found = list(map(_LABEL.match, lines))
    names = Counter(label[1] for label in found if label and not label[1].islower())
    are_common = 5 * names.total() >= len(found)

    def find(line: str) -> re.Match | None:
        if not (label := _LABEL.match(line)):
            return None
        opens_sentence = label[1].istitle() and not line[label.end() :][:1].islower()
        signs = are_common + opens_sentence + (names[label[1]] > 1)
        return label if label[1].isupper() or signs > 1 else None

    return find


def is_system(speaker: str) -> bool:
    return speaker.lower().rstrip(".:") in _NOT_SPEAKERS


def _from_script(records: Records, patterns: list[re.Pattern]) -> Records:
    for record in records:
        text = _visible(record.text)
        if label := next(filter(None, (pattern.match(text) for pattern in patterns)), None):
            record.text, record.speaker = text[label.end() :], record.speaker or label[1]
        # A name alone on its line has its words on the next.
        if record.text or record.unit is not Unit.LINE:
            yield record


def _from_log(records: Records, pattern: re.Pattern, first: list[re.Match]) -> Records:
    has_speakers = 2 * sum(bool(stamp["speaker"]) for stamp in first) > len(first)
    is_newest_first = _go_back([stamp["time"] for stamp in first])
    message, block = None, None
    for record in records:
        text = _visible(record.text)
        stamp = pattern.match(text)
        if message and not stamp and record.unit is Unit.LINE and len(message.text) < MAX_LINE:
            message.text = f"{message.text} {text}".strip()
            block = record.conversation  # a blank line within a message ends no conversation
            continue
        yield from [message] if message else ()
        goes_on = record.conversation == block
        block = record.conversation
        record.conversation = message.conversation if message and goes_on else block
        message = record
        if stamp:
            # Among lines with a speaker, one without is the program's own notice.
            speaker = (stamp["speaker"] or "system") if has_speakers else record.speaker
            text = text[
                stamp.end() if has_speakers or not stamp["speaker"] else stamp.start("speaker") :
            ]
            message = replace(record, text=_ATTACHMENT.sub("", text), speaker=speaker)
            if is_newest_first:
                message.time = stamp["time"]
    yield from [message] if message else ()


def _go_back(stamps: list[str]) -> bool:
    """Whether they fall, and do not rise, however their dates are meant."""
    readings = [t for t in zip(*map(read_time, stamps), strict=True) if None not in t]
    steps = [[b - a for a, b in pairwise(times)] for times in readings]
    return any(s and min(s) < 0 >= max(s) for s in steps) and not any(
        s and min(s) >= 0 for s in steps
    )


def _visible(text: str) -> str:
    """Without the colour codes that a chat's log may have around a label."""
    return "\t".join(" ".join(split_tokenized(piece)) for piece in text.split("\t"))
