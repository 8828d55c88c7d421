"""Lines of text out of a file, a folder or an archive."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any, TypeVar

from vqcore.errors import UserError, is_out_of_room, naming_file, option

Item = TypeVar("Item")

MAX_TEXT_BYTES = 1 << 30
MAX_LINE = 1 << 20  # characters in a line or a record
MAX_PARSED_WHOLE = 32 << 20  # a film, whose subtitles are under 2 MiB, or a JSON object

_LOOK_AHEAD = 100
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
_TAR_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")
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


@dataclass(frozen=True)
class Source:
    """One file, on disk or inside an archive."""

    label: str  # what a message calls it
    member: PurePosixPath | None  # its path in the folder or archive; None if given by itself
    open: Callable[[], Any]
    in_archive: bool = False
    is_unpacked: bool = False  # `open` gives the content, whatever the name says

    @property
    def is_packed(self) -> bool:
        return self.in_archive or PurePosixPath(self.label).suffix.lower() in _DECOMPRESSORS

    @property
    def plain_name(self) -> PurePosixPath:
        """The lower-case path without its compression suffix."""
        name = PurePosixPath(str(self.member or self.label).lower())
        return name.with_suffix("") if name.suffix in _DECOMPRESSORS else name

    @contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        decompress = _DECOMPRESSORS.get(PurePosixPath(self.label).suffix.lower())
        with _unpacking(self.label), self.open() as stream:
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

    @contextmanager
    def text(self, encoding: str) -> Iterator[IO[str]]:
        with self.unpacked() as stream:
            try:
                yield io.TextIOWrapper(stream, encoding)
            except UnicodeError:
                raise not_text(self.label, encoding) from None

    def lines(self, encoding: str) -> Iterator[tuple[int, str]]:
        """One at a time, each with its number."""
        with self.text(encoding) as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), 1):
                if "\0" in line:
                    raise not_text(self.label, encoding)
                if len(line) == MAX_LINE:
                    raise UserError(
                        f"{self.label}, line {number}: over the limit of {MAX_LINE:,} characters"
                    )
                yield number, line.lstrip("\ufeff").rstrip("\n")

    def read(self, limit: int = MAX_TEXT_BYTES) -> bytes:
        with self.unpacked() as stream:
            return read_limited(stream, self.label, limit)


class ZipReader:
    """Keeps one zip open at a time, since a folder may hold thousands."""

    def __init__(self) -> None:
        self._open: dict[Path, zipfile.ZipFile] = {}

    def members(self, path: Path) -> list[Source]:
        with _unpacking(str(path)):
            names = sorted(name for name in self._zip(path).namelist() if not name.endswith("/"))
        return _members(path, {name: partial(self._open_member, path, name) for name in names})

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _open_member(self, path: Path, name: str) -> IO[bytes]:
        return self._zip(path).open(name)

    def _zip(self, path: Path) -> zipfile.ZipFile:
        if path not in self._open:
            self.close()
            self._open[path] = zipfile.ZipFile(path)
        return self._open[path]


@contextmanager
def open_sources(path: Path, tar_limit: int | None = None) -> Iterator[list[Source]]:
    """The files at `path`, without hidden ones. They can be read while the context is open."""
    name = path.name.lower()
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.is_dir():
        files = [file for file in sorted(path.rglob("*")) if file.is_file()]
        openers = {file.relative_to(path).as_posix(): partial(file.open, "rb") for file in files}
        yield _members(path, openers, in_archive=False)
    elif name.endswith(".zip"):
        with closing(ZipReader()) as zips:
            yield zips.members(path)
    elif name.endswith(_TAR_ENDINGS):
        with _unpacking(str(path)):
            tarred = tarfile.open(path)  # noqa: SIM115
        with tarred:
            yield _members(path, _tar_openers(tarred, path, tar_limit or MAX_TEXT_BYTES))
    elif path.is_file():
        yield [single_source(path)]
    else:  # a pipe, which can be read only once
        content = single_source(path).read()
        yield [Source(str(path), None, partial(io.BytesIO, content), is_unpacked=True)]


def single_source(path: Path) -> Source:
    return Source(str(path), None, partial(path.open, "rb"))


def look_ahead(items: Iterable[Item]) -> tuple[list[Item], Iterator[Item]]:
    """The first few, by which to judge a file, and then all of them."""
    rest = iter(items)
    head = list(islice(rest, _LOOK_AHEAD))
    return head, chain(head, rest)


def read_file_lines(path: Path, encoding: str) -> list[str]:
    """Every line of one file, which may be compressed."""
    return decode_lines(single_source(path).read(), str(path), encoding)


def read_limited(stream: IO[bytes], label: str, limit: int = MAX_TEXT_BYTES) -> bytes:
    chunks, size = [], 0
    while chunk := stream.read(1 << 20):
        size += len(chunk)
        if size > limit:
            raise _too_large(label)
        chunks.append(chunk)
    return b"".join(chunks)


def decode_lines(data: bytes, label: str, encoding: str = "utf-8") -> list[str]:
    """Every line of `data`, blank ones too."""
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"{option('encoding', encoding)} is not a known text encoding") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        raise not_text(label, encoding)
    # str.splitlines would also break at form feeds and U+2028, which no editor counts as lines.
    lines = re.split(r"\r\n|\r|\n", text)
    return lines if lines[-1] else lines[:-1]


def not_text(label: str, encoding: str) -> UserError:
    return UserError(
        f"{label} is not {encoding} text: it is a binary file, or it needs {option('encoding')} "
        "(such as cp1252 or utf-16)"
    )


def _members(
    root: Path, openers: Mapping[str, Callable[[], Any]], in_archive: bool = True
) -> list[Source]:
    sources = []
    for name, opener in openers.items():
        member = PurePosixPath(name)
        if not any(part.startswith(".") or part == "__MACOSX" for part in member.parts):
            sources.append(Source(f"{root}/{member}", member, opener, in_archive))
    return sources


def _tar_openers(archive: tarfile.TarFile, path: Path, limit: int) -> dict[str, Callable[[], Any]]:
    """In stored order, since a compressed tar is unpacked afresh at every step backwards."""
    openers: dict[str, Callable[[], Any]] = {}
    with _unpacking(str(path)):
        for info in archive:
            if info.offset_data + info.size > limit:
                raise _too_large(str(path), limit)
            if info.isfile():
                openers[info.name] = partial(archive.extractfile, info)
    return openers


def _too_large(label: str, limit: int = MAX_TEXT_BYTES) -> UserError:
    return UserError(f"{label} takes the text past the limit of {limit >> 20} MiB")


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    with naming_file(f"a temporary file in {gettempdir()}"), TemporaryFile() as file:
        yield file


@contextmanager
def _unpacking(label: str) -> Iterator[None]:
    try:
        yield
    except _UNPACKING_ERRORS as error:
        if is_out_of_room(error):  # for a copy, so the input is not at fault
            raise
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"cannot read {label}: {reason}") from error
