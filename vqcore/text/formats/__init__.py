"""What kind of file a name stands for, and the parser for each kind."""

import re
from collections.abc import Iterator
from typing import Any

from vqcore.errors import UserError
from vqcore.text.files import MAX_PARSED_WHOLE, Source, decode_lines
from vqcore.text.json_records import read_json, read_json_lines
from vqcore.text.parquet import read_parquet
from vqcore.text.splits import PART_NAMES
from vqcore.text.subtitles import opus_sentences, subtitle_sentences

TEXT_SUFFIXES = ("", ".txt", ".text", ".tok", ".tokens")
RECORD_FORMATS = {
    ".csv": "CSV",
    ".tsv": "TSV",
    ".json": "JSON",
    ".jsonl": "JSON lines",
    ".ndjson": "JSON lines",
    ".parquet": "Parquet",
}
SUBTITLE_FORMATS = {
    ".xml": "OPUS XML",
    ".srt": "SRT",
    ".vtt": "WebVTT",
    ".ass": "ASS",
    ".ssa": "SSA",
}

_NOT_CORPUS = ("readme", "license", "licence")
_HUB_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_OPUS_MEMBER = re.compile(r"(.*/\d{4}/\d+)/\d+\.xml(?:\.gz)?")  # YEAR/FILM/UPLOAD.xml


def is_text(source: Source) -> bool:
    """Whether it can be read as lines. A file that is given by itself always can."""
    name = source.plain_name
    has_text_suffix = name.suffix in TEXT_SUFFIXES or name.suffix[1:] in PART_NAMES
    return source.member is None or (has_text_suffix and name.stem not in _NOT_CORPUS)


def is_readable(source: Source) -> bool:
    name = source.plain_name
    has_parser = name.suffix in RECORD_FORMATS or name.suffix in SUBTITLE_FORMATS
    return is_text(source) or (has_parser and name.name not in _HUB_METADATA)


def film_of(source: Source) -> str | None:
    """What the uploads of one film share, where the path shows it."""
    upload = _OPUS_MEMBER.fullmatch(source.label.lower())
    return upload[1] if upload else None


def read_records(source: Source, encoding: str) -> Iterator[tuple[str, Any]]:
    """Of JSON, JSON lines or Parquet, each with its place in the file."""
    suffix = source.plain_name.suffix
    if RECORD_FORMATS[suffix] == "JSON lines":
        return ((f"line {number}", record) for number, record in read_json_lines(source, encoding))
    records = read_json(source, encoding) if suffix == ".json" else read_parquet(source)
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def read_film(source: Source, encoding: str) -> list[str]:
    with source.unpacked() as stream:
        content = stream.read(MAX_PARSED_WHOLE + 1)
    if len(content) > MAX_PARSED_WHOLE:
        raise UserError(
            f"{source.label} is over the limit of {MAX_PARSED_WHOLE >> 20} MiB for one film"
        )
    if (suffix := source.plain_name.suffix) == ".xml":
        return opus_sentences(content, source.label)  # XML names its own encoding
    return subtitle_sentences(
        decode_lines(content, source.label, encoding), suffix[1:], source.label
    )
