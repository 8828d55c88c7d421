"""The one way in: the files of a path, a list or a built-in corpus, each as clean records."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

from vqcore.errors import UserError, option
from vqcore.text.choices import Choices, UnclearData
from vqcore.text.corpus.captions import join_cues
from vqcore.text.corpus.selection import Selection, select
from vqcore.text.corpus.speakers import without_labels
from vqcore.text.corpus.turns import split_turns
from vqcore.text.formats import check_format, parallel_files, read_records
from vqcore.text.formats.opus import film_of
from vqcore.text.formats.records import Reading, Record, Records, Unit, look_ahead
from vqcore.text.formats.tables import Table
from vqcore.text.report import Report, some_of
from vqcore.text.sources import builtin
from vqcore.text.sources.folders import Folders, PastLimit
from vqcore.text.sources.lists import Data, as_items, is_path, label_of

log = logging.getLogger(__name__)


class _Copy(UserError):
    """A file has turned out to say what an earlier one said."""


@dataclass(frozen=True)
class File:
    reading: Reading
    read: Callable[[Reading], Records]
    part: str = "all"  # one of PARTS if its name says so
    film: str | None = None  # shared by the uploads of one film, where the path shows it
    name: PurePosixPath = field(default_factory=PurePosixPath)  # within the folder or archive

    def records(self) -> Records:
        """With cues joined, speakers apart from their words, and each in one of PARTS."""
        head, records = look_ahead(self.read(self.reading))
        if head and head[0].unit is Unit.CUE:
            records = join_cues(records)
        elif separator := self.reading.choices.separator:
            records = split_turns(records, separator)
        if not (self.reading.choices.format == "txt" and self.reading.format == "text"):
            records = without_labels(records, self.reading)
        for record in records:
            # A file that is held out stays so, whatever its rows say.
            record.part = self.part if self.part in ("valid", "test") else record.part or "train"
            yield record


@dataclass
class Dataset:
    label: str
    choices: Choices
    files: list[File]
    content: Callable[[], Iterable[bytes]]
    skipped: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    _read: list[File] = field(default_factory=list)

    @cached_property
    def sha256(self) -> str:
        """Identifies the data without parsing it, so that resuming is quick."""
        given = self.choices.given
        digest = hashlib.sha256(json.dumps(given).encode() if given else b"")
        for piece in self.content():
            digest.update(piece)
        return digest.hexdigest()

    def read(
        self, files: Iterable[File], take: Callable[[File, Records], None], deduplicate: bool
    ) -> None:
        """`take` keeps all of a file or, if it raises, none of it."""
        films, texts = set(), set[int]()
        may_repeat = deduplicate and len(self.files) > 1
        for file in files:
            if file.film in films:
                self.dropped["repeated_films"] += 1
                continue
            try:
                take(file, _unless_copy(file.records(), texts) if may_repeat else file.records())
            except _Copy:
                self.dropped["repeated_films"] += 1
            except UserError as error:
                self.skip(file.reading.name, error)
            else:
                self._read.append(file)
                self.dropped.update(file.reading.dropped)
                films |= {file.film} if file.film and deduplicate else set()
        if not self._read:
            raise UserError(f"no file of {self.label} can be read")
        if self.choices.columns and not any(file.reading.columns for file in self._read):
            flag = option(next(iter(self.choices.columns)))
            raise UserError(f"{flag} is for tables, and {self.label} has none")

    def narrow_to(self, part: str) -> None:
        """Spares reading the other parts, if some files are named for this one."""
        self.files = [file for file in self.files if file.part == part] or self.files

    def skip(self, name: str, error: UserError) -> None:
        if isinstance(error, UnclearData) or name == self.label:
            raise error
        if not self.choices.skip_unreadable:
            raise UserError(f"{error}; {option('skip_unreadable')} goes on without it") from error
        log.warning("skipped: %s", error)
        self.dropped["broken_files"] += 1
        self.skipped.append(name)

    def account(self) -> Report:
        files = [
            {
                "name": f.reading.name,
                "part": f.part,
                "format": f.reading.format,
                "columns": f.reading.columns,
            }
            for f in self._read
        ]
        return {"files": files, "skipped": self.skipped}


@contextmanager
def open_dataset(data: Data, choices: Choices, for_pairs: bool) -> Iterator[Dataset]:
    """Its files can be read while the context is open."""
    check_format(choices.format)
    label = label_of(data)
    reading = Reading(label, choices, for_pairs)
    if not is_path(data):
        yield _listed(as_items(data), reading)
    elif data == ("demo" if for_pairs else "ptb"):
        choices.refuse(f"is for your own data, not for {option('data', label)}")
        yield _built_in(reading)
    else:
        with closing(Folders(choices.max_unpacked_mib << 20)) as folders:
            try:
                chosen = select(Path(label), folders, choices, for_pairs)
            except PastLimit:
                raise UserError(
                    f"{label} unpacks past the limit of {choices.max_unpacked_mib} MiB: raise "
                    f"{option('max_unpacked_mib')} if you trust it"
                ) from None
            yield _of_files(chosen, str(Path(label)), choices, for_pairs)


def _unless_copy(records: Records, seen: set[int]) -> Records:
    """The held-out parts that are drawn from a corpus would otherwise be in its copy."""
    digest = 0
    for record in records:
        digest = hash((digest, record.text, record.part))
        yield record
    if digest and digest in seen:
        raise _Copy
    seen.add(digest)


def _of_files(chosen: Selection, label: str, choices: Choices, for_pairs: bool) -> Dataset:
    def content() -> Iterator[bytes]:
        yield choices.encoding.encode()
        for source in *chosen.parts, *chosen.targets.values():
            yield ascii(str(source.member)).encode()
            with suppress(UserError):  # a broken file is reported when it is parsed
                yield from source.chunks()

    files = []
    for source, part in chosen.parts.items():
        target = chosen.targets.get(source)
        read = (
            partial(parallel_files.read, source, target)
            if target
            else partial(read_records, source)
        )
        reading = Reading(source.label, choices, for_pairs)
        files.append(File(reading, read, part, film_of(source), source.plain_name))
    dataset = Dataset(label, choices, files, content, chosen.skipped)
    if chosen.skipped:
        log.warning("skipped %d other file(s): %s", len(chosen.skipped), some_of(chosen.skipped))
    for name, error in chosen.broken_archives.items():
        dataset.skip(name, error)
    return dataset


def _listed(items: list, reading: Reading) -> Dataset:
    def content() -> Iterator[bytes]:
        return (json.dumps(item, default=str, skipkeys=True).encode() for item in items)

    reading.format = "Python"
    file = File(reading, lambda _: Table(reading).from_items(enumerate(items), "item"))
    return Dataset(reading.name, reading.choices, [file], content)


def _built_in(reading: Reading) -> Dataset:
    if reading.for_pairs:
        talks = builtin.chatterbot_conversations()
        records = [Record(turn, number) for number, turns in enumerate(talks) for turn in turns]
        content = json.dumps([turn for turns in talks for turn in (*turns, None)]).encode()
    else:
        parts = builtin.penn_treebank().items()
        records, content = [Record(line, part=part) for part, lines in parts for line in lines], b""
    return Dataset(
        reading.name, reading.choices, [File(reading, lambda _: iter(records))], lambda: [content]
    )
