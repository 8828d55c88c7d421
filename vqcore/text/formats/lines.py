"""Plain text: a record a line, and a blank line between conversations or paragraphs."""

from collections.abc import Iterable, Iterator

from vqcore.text.formats.records import Reading, Record, Records, Unit
from vqcore.text.sources.files import Source


def read(source: Source, reading: Reading) -> Records:
    return from_lines(lines_of(source, reading))


def lines_of(source: Source, reading: Reading) -> Iterator[str]:
    """Sentences are held in memory anyway, so a line of their prose may be of any length."""
    return reading.lines(source) if reading.for_pairs else reading.lines(source, limit=None)


def from_lines(lines: Iterable[str]) -> Records:
    block, unit = 0, Unit.LINE
    for line in lines:
        if text := line.strip():
            yield Record(text, block, unit)
        else:
            block += 1
