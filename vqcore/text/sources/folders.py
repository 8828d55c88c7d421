"""The files in a folder or an archive."""

import io
import re
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from vqcore.errors import UserError
from vqcore.text.sources.files import Source, unpacking

ARCHIVE_ENDING = re.compile(r"\.(?:zip|tgz|tar(?:\.gz|\.xz|\.bz2)?)$", re.IGNORECASE)


class PastLimit(Exception):
    """The data unpacks to more than it may."""


class Folders:
    """Lists files, and keeps one archive open at a time, since a folder may hold thousands."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: dict[Path, Any] = {}

    def files_at(self, path: Path) -> list[Source]:
        """Without hidden ones. They can be read until `close`."""
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if path.is_dir():
            files = [file for file in sorted(path.rglob("*")) if file.is_file()]
            openers = {f.relative_to(path).as_posix(): partial(f.open, "rb") for f in files}
            return _members(path, openers, in_archive=False)
        if ARCHIVE_ENDING.search(path.name):
            with unpacking(str(path)):
                entries = self._entries(self._archive(path))
            members = {name: partial(self._member, path, entry) for name, entry in entries.items()}
            return _members(path, members, in_archive=True)
        if path.is_file():
            return [Source.at(path)]
        content = Source.at(path).read()  # a pipe, which can be read only once
        return [Source(str(path), None, partial(io.BytesIO, content), is_unpacked=True)]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _archive(self, path: Path) -> Any:
        if path not in self._open:
            self.close()
            opener: Any = zipfile.ZipFile if path.suffix.lower() == ".zip" else tarfile.open
            self._open[path] = opener(path)
        return self._open[path]

    def _entries(self, archive: Any) -> dict[str, Any]:
        if isinstance(archive, zipfile.ZipFile):
            return {name: name for name in sorted(archive.namelist()) if not name.endswith("/")}
        entries = {}
        # In stored order, since a compressed tar is unpacked afresh at every step backwards.
        for info in archive:
            if info.offset_data + info.size > self._limit:
                raise PastLimit
            if info.isfile():
                entries[info.name] = info
        return entries

    def _member(self, path: Path, entry: Any) -> IO[bytes]:
        archive = self._archive(path)
        return archive.open(entry) if isinstance(entry, str) else archive.extractfile(entry)


def _members(
    root: Path, openers: Mapping[str, Callable[[], Any]], in_archive: bool
) -> list[Source]:
    sources = []
    for name, opener in openers.items():
        member = PurePosixPath(name)
        if not any(part.startswith(".") or part == "__MACOSX" for part in member.parts):
            sources.append(Source(f"{root}/{member}", member, opener, in_archive))
    return sources
