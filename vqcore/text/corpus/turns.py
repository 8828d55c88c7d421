"""From records to turns, each of which answers the one before it or says that it does not."""

import re
from dataclasses import replace

from vqcore.errors import option
from vqcore.text.choices import UnclearData
from vqcore.text.corpus.prose import check_for_book, split_records
from vqcore.text.corpus.speakers import is_system
from vqcore.text.corpus.threads import in_order
from vqcore.text.formats.records import ROOT, Reading, Records, Unit, look_ahead

_TURN_MARK = re.compile(
    r"__eo[ut]__|\[(?:sep|eos|eo[ut])\]|<\|?(?:/s|sep|eos|eo[ut]|endoftext)\|?>|\|\|\||\t", re.I
)


def turns_of(records: Records, reading: Reading) -> Records:
    """A conversation's turns stand together. One that answers no turn has the parent ROOT."""
    head, records = look_ahead(records)
    choices, unit = reading.choices, head[0].unit if head else Unit.LINE
    texts = [record.text for record in head if record.text]
    if choices.split_sentences and unit is Unit.MESSAGE:
        raise UnclearData(
            f"{option('split_sentences')} is for plain text, and {reading.name} is a table"
        )
    if choices.split_sentences and unit is Unit.LINE:
        records = split_records(records)
    elif not choices.separator:
        _check_for_marks(texts, reading.name)
        check_for_book(head, reading)

    after_gap = False
    for record in in_order(records, reading):
        if record.speaker and is_system(record.speaker):
            reading.dropped["system_messages"] += 1
            after_gap = record.parent == ROOT  # else what is said around it belongs together
        elif not record.text:
            reading.dropped["empty"] += 1
            after_gap = True
        else:
            if after_gap:
                record.parent, after_gap = ROOT, False
            yield record


def split_turns(records: Records, separator: str) -> Records:
    """For a conversation a line or a cell. What one speaker says is one turn."""
    for number, record in enumerate(records):
        if record.speaker or (record.unit is Unit.LINE and separator == "\n"):
            yield record
            continue
        conversation = number if record.unit is Unit.LINE else record.conversation
        turns = [turn for piece in record.text.split(separator) if (turn := piece.strip())]
        yield from (replace(record, text=turn, conversation=conversation) for turn in turns or [""])


def _check_for_marks(texts: list[str], name: str) -> None:
    marks = list(filter(None, map(_inner_mark, texts)))
    if 2 * len(marks) > len(texts):
        mark, line_break = marks[0].replace("\t", "tab"), option("turn_separator", r"\n")
        raise UnclearData(
            f"{name} seems to have a conversation a line: give "
            f"{option('turn_separator', mark)}, or {line_break} if each line is one turn"
        )


def _inner_mark(line: str) -> str | None:
    """A mark with words on both sides."""
    for found in _TURN_MARK.finditer(line, 0, 5000):
        sides = line[: found.start()], _TURN_MARK.sub("", line[found.end() : 5000])
        if all(any(map(str.isalpha, side)) for side in sides):
            return found[0]
    return None
