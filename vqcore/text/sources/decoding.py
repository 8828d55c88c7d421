"""From bytes to text, and from text to lines."""

import codecs
import io
from collections.abc import Iterable, Iterator

import webencodings

from vqcore.errors import UserError, option

MAX_LINE = 1 << 20  # characters in a line or a record


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError):
        raise UserError(f"{option('encoding', encoding)} is not a known text encoding") from None


def decode(chunks: Iterable[bytes], label: str, encoding: str) -> Iterator[str]:
    """In pieces. A byte-order mark counts before `encoding`."""
    codec = codecs.lookup(encoding)
    try:
        if codec.name.startswith("utf-32"):  # the web has none, and its mark starts like UTF-16's
            pieces = codecs.iterdecode(chunks, encoding)
        else:
            fallback = webencodings.Encoding(codec.name, codec)
            pieces, _ = webencodings.iter_decode(chunks, fallback, errors="strict")
        for piece in pieces:
            if "\0" in piece:
                raise UnicodeError
            yield piece
    except UnicodeError:
        raise UserError(
            f"{label} is not {encoding} text: it is a binary file, or it needs "
            f"{option('encoding')} (such as cp1252), which then holds for all the files"
        ) from None


def split_lines(pieces: Iterable[str], label: str, limit: int | None = MAX_LINE) -> Iterator[str]:
    """Blank ones too. Unlike str.splitlines, it breaks only where an editor does."""
    unfinished: list[str] = []
    number, newlines = 1, io.IncrementalNewlineDecoder(None, translate=True)
    for piece in pieces:
        # Files that were joined end to end have a byte-order mark each.
        text = newlines.decode(piece).replace("\n\ufeff", "\n")
        first, *others = text.split("\n")
        unfinished.append(first)
        if limit and sum(map(len, unfinished)) >= limit:
            raise UserError(f"{label}, line {number}: over the limit of {limit:,} characters")
        if others:
            yield "".join(unfinished).lstrip("\ufeff")
            number += len(others)
            unfinished = [others.pop()]
            yield from others
    if (last := "".join(unfinished).lstrip("\ufeff")) or newlines.decode("", final=True):
        yield last


def decode_lines(data: bytes, label: str, encoding: str = "utf-8") -> list[str]:
    check_encoding(encoding)
    return list(split_lines(decode([data], label, encoding), label, None))
