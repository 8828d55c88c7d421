"""The file formats. Each only turns a file into records, which `corpus` cleans up and pairs.

To add one, write its reader in this folder and give it a row in FORMATS.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from vqcore.errors import UserError, option
from vqcore.text.formats import delimited, json_records, lines, opus, parquet, subtitles
from vqcore.text.formats.records import Reading, Records, look_ahead, part_called
from vqcore.text.sources.files import Source


class Format(NamedTuple):
    name: str
    read: Callable[[Source, Reading], Records]
    is_table: bool = False
    is_film: bool = False
    # Whether these first lines are in this format, for a file whose name says only "text".
    recognises: Callable[[list[str], Reading], bool] | None = None


def _film(name: str, kind: str, recognises: Callable | None = None) -> Format:
    return Format(name, partial(subtitles.read, kind), is_film=True, recognises=recognises)


TEXT = Format("text", lines.read)
FORMATS = {  # by ending
    "txt": TEXT,
    "vtt": _film("WebVTT", "vtt", subtitles.is_vtt),
    "srt": _film("SRT", "srt", subtitles.is_srt),
    "ass": _film("ASS", "ass", subtitles.is_ass),
    "ssa": _film("SSA", "ssa"),
    "xml": Format("OPUS XML", opus.read, is_film=True, recognises=opus.is_xml),
    "jsonl": Format("JSON lines", json_records.read_lines, True, recognises=json_records.is_lines),
    "ndjson": Format("JSON lines", json_records.read_lines, True),
    "json": Format("JSON", json_records.read, True, recognises=json_records.is_json),
    "tsv": Format("TSV", delimited.read, True, recognises=delimited.is_tsv),
    "csv": Format("CSV", delimited.read, True, recognises=delimited.is_csv),
    "parquet": Format("Parquet", parquet.read, True),
}

_TEXT_ENDINGS = ("", "text", "tok", "tokens")


def format_by_name(source: Source) -> Format | None:
    """A file with an unknown ending is text if it is given by itself."""
    ending = source.plain_name.suffix[1:]
    is_text = source.member is None or ending in _TEXT_ENDINGS or part_called(ending)
    return FORMATS.get(ending, TEXT if is_text else None)


def read_records(source: Source, reading: Reading) -> Records:
    """Raises UserError if the file is broken."""
    found = format_by_name(source) or TEXT
    if chosen := reading.choices.format:
        found = FORMATS[chosen] if found is TEXT or source.member is None else found
    elif found is TEXT:
        head, _ = look_ahead(lines.lines_of(source, reading))
        fitting = (f for f in FORMATS.values() if f.recognises and f.recognises(head, reading))
        found = next(fitting, TEXT)
    reading.format = found.name
    return found.read(source, reading)


def check_format(name: str | None) -> None:
    if name is not None and name not in FORMATS:
        raise UserError(f"{option('format')} must be one of {', '.join(FORMATS)}; got {name!r}")
