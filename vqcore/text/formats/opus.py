"""The XML of OPUS, raw or in tokens: a record for each <s>."""

import re
from typing import NoReturn
from xml.parsers import expat

from vqcore.errors import UserError
from vqcore.text.formats.records import Reading, Record, Records, Unit
from vqcore.text.sources.files import MAX_PARSED_WHOLE, Source

_UPLOAD = re.compile(r"(.*/\d{4}/\d+)/\d+\.xml(?:\.gz)?")  # YEAR/FILM/UPLOAD.xml


def read(source: Source, reading: Reading) -> Records:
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
    content = source.read(MAX_PARSED_WHOLE)  # XML names its own encoding
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise UserError(f"{source.label} is not OPUS XML: {error}") from error
    if not sentences:
        raise UserError(f"{source.label} is not OPUS XML: it has no <s> element")
    return (Record(text, 0, Unit.SUBTITLE) for text in sentences if text)


def is_xml(head: list[str], _: Reading) -> bool:
    return bool(head) and head[0].startswith("<?xml ")


def film_of(source: Source) -> str | None:
    """What the uploads of one film share, where the path shows it."""
    upload = _UPLOAD.fullmatch(source.label.lower())
    return upload[1] if upload else None
