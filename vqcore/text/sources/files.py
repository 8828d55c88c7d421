"""One file, on disk or in an archive, compressed or not."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any

from vqcore.errors import UserError, is_out_of_room, naming_file
from vqcore.text.sources.decoding import decode_lines

MAX_TEXT_BYTES = 1 << 30
MAX_PARSED_WHOLE = 32 << 20  # a film, whose subtitles are under 2 MiB, or a JSON object

_CHUNK_BYTES = 1 << 14  # far below the limit of a line
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
# zipfile raises RuntimeError for a password or an unknown compression method, and
# UnicodeDecodeError for a damaged name.
_UNPACKING_ERRORS = (
    EOFError,
    OSError,
    RuntimeError,
    UnicodeDecodeError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True, eq=False)
class Source:
    label: str  # what a message calls it
    member: PurePosixPath | None  # its path in the folder or archive; None if given by itself
    open: Callable[[], Any]
    in_archive: bool = False
    is_unpacked: bool = False  # `open` gives the content, whatever the name says

    @classmethod
    def at(cls, path: Path) -> "Source":
        return cls(str(path), None, partial(path.open, "rb"))

    @property
    def is_packed(self) -> bool:
        return self.in_archive or PurePosixPath(self.label).suffix.lower() in _DECOMPRESSORS

    @cached_property
    def plain_name(self) -> PurePosixPath:
        """The lower-case path without its compression suffix."""
        name = PurePosixPath(str(self.member or self.label).lower())
        return name.with_suffix("") if name.suffix in _DECOMPRESSORS else name

    @contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        decompress = _DECOMPRESSORS.get(PurePosixPath(self.label).suffix.lower())
        with unpacking(self.label), self.open() as stream:
            yield decompress(stream) if decompress and not self.is_unpacked else stream

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """What is packed is copied to a temporary file, in which seeking is cheap."""
        with self.unpacked() as stream:
            if not self.is_packed:
                yield stream
                return
            with scratch_file() as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield copy

    def chunks(self) -> Iterator[bytes]:
        with self.unpacked() as stream:
            yield from iter(partial(stream.read, _CHUNK_BYTES), b"")

    def read(self, limit: int = MAX_TEXT_BYTES) -> bytes:
        with self.unpacked() as stream:
            return read_limited(stream, self.label, limit)


def read_file_lines(path: Path, encoding: str) -> list[str]:
    return decode_lines(Source.at(path).read(), str(path), encoding)


def read_limited(stream: IO[bytes], label: str, limit: int = MAX_TEXT_BYTES) -> bytes:
    content = bytearray()
    while chunk := stream.read(1 << 20):
        content += chunk
        if len(content) > limit:
            raise UserError(f"{label} takes the text past the limit of {limit >> 20} MiB")
    return bytes(content)


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    with naming_file(f"a temporary file in {gettempdir()}"), TemporaryFile() as file:
        yield file


@contextmanager
def unpacking(label: str) -> Iterator[None]:
    try:
        yield
    except _UNPACKING_ERRORS as error:
        if is_out_of_room(error):  # for a copy, so the input is not at fault
            raise
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"cannot read {label}: {reason}") from error
