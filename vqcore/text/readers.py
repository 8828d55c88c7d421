"""From one file of any format, or from a Python list, to sentences or to turns."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vqcore.errors import UserError, option
from vqcore.text import first_rules
from vqcore.text.choices import Choices, UnclearData
from vqcore.text.files import Source, decode_lines, look_ahead
from vqcore.text.formats import RECORD_FORMATS, SUBTITLE_FORMATS, read_film, read_records
from vqcore.text.messages import as_list, message_texts
from vqcore.text.parallel_files import read_pairs
from vqcore.text.prose import split_prose
from vqcore.text.report import Notes
from vqcore.text.tables import Row, Table, cell_text
from vqcore.text.tokenizer import split_tokenized
from vqcore.text.turns import turns_of_lines, turns_of_rows, without_labels
from vqcore.text.utterances import without_markup

# A path, the name of a built-in corpus, or the records themselves.
Data = str | os.PathLike | Iterable[Any]
# Sentences in order, with None between conversations.
Sentences = Iterator[str | None]

LIST_LABEL = "the list"

_JSON_OBJECT = re.compile(r'\s*\{\s*".*\}\s*,?\s*')


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def label_of(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else LIST_LABEL


def as_records(data: Any) -> list[Any]:
    """Strings, pairs or dicts out of a list, an array, a data frame or the like."""
    if hasattr(data, "columns") and hasattr(data, "to_dict"):  # it would iterate over its header
        data = data.to_dict("records")
    if not isinstance(data, Iterable) or isinstance(data, bytes | Mapping | Set):
        raise TypeError(f"data must be a path, or a list of strings or of pairs, got {type(data)}")
    records = [_without_arrays(record) for record in data]
    for number, record in enumerate(records):
        is_missing = record is None or (isinstance(record, float) and not cell_text(record))
        if not (is_missing or isinstance(record, str | list | tuple | Mapping)):
            raise TypeError(f"data[{number}] must be a string, a pair or a dict, got {record!r}")
    return records


def _without_arrays(record: Any) -> Any:
    if isinstance(record, Mapping):
        return {name: _without_arrays(cell) for name, cell in record.items()}
    return record.tolist() if hasattr(record, "tolist") else record


@dataclass(frozen=True)
class Reader(ABC):
    encoding: str
    choices: Choices
    targets: dict[Source, Source] = field(default_factory=dict)  # of files in parallel

    for_pairs: ClassVar[bool]

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except (LookupError, UnicodeError):
            message = f"{option('encoding', self.encoding)} is not a known text encoding"
            raise UserError(message) from None

    def read(self, source: Source, notes: Notes) -> Sentences:
        """Fills in `notes` as it goes. Raises UserError if the file is broken."""
        suffix = source.plain_name.suffix
        notes.format = RECORD_FORMATS.get(suffix) or SUBTITLE_FORMATS.get(suffix, "text")
        if source in self.targets:
            pairs = read_pairs(source, self.targets[source], self.encoding, notes)
            yield from without_labels(pairs, notes, of_names=False)
        elif suffix in SUBTITLE_FORMATS:
            yield from self._from_film(read_film(source, self.encoding), notes)
        elif suffix not in RECORD_FORMATS or (suffix == ".tsv" and self.choices.separator == "\t"):
            head, lines = look_ahead(self._lines(source))
            if 2 * sum(bool(_JSON_OBJECT.fullmatch(line)) for line in head) > len(head):
                notes.warn("read as plain lines; if it is JSON lines, name it .jsonl")
            yield from self._from_lines(lines, notes)
        elif suffix in (".csv", ".tsv"):
            yield from self._from_rows(
                self._table(notes).from_lines(source.lines(self.encoding)), notes
            )
        else:
            yield from self._from_records(read_records(source, self.encoding), notes)

    def read_list(self, records: list[Any], notes: Notes) -> Sentences:
        notes.format = "Python"
        return self._from_records(((f"item {n}", item) for n, item in enumerate(records)), notes)

    def read_by_first_rules(self, source: Source) -> bool:
        return first_rules.reads(source, self.for_pairs) and source not in self.targets

    def _table(self, notes: Notes) -> Table:
        return Table(notes, self.choices, self.for_pairs)

    def _from_records(self, records: Iterator[tuple[str, Any]], notes: Notes) -> Sentences:
        head, records = look_ahead(records)
        are_strings = not any(isinstance(record, list | tuple | Mapping) for _, record in head)
        if are_strings and not self.choices.columns:
            notes.columns_are_guessed = True
            yield from self._from_strings((_string(*item, notes) for item in records), notes)
        else:
            yield from self._from_rows(self._table(notes).from_records(records), notes)

    @abstractmethod
    def _lines(self, source: Source) -> Iterable[str]: ...

    @abstractmethod
    def _from_film(self, sentences: list[str], notes: Notes) -> Sentences: ...

    @abstractmethod
    def _from_lines(self, lines: Iterator[str], notes: Notes) -> Sentences: ...

    @abstractmethod
    def _from_strings(self, strings: Iterator[str], notes: Notes) -> Sentences: ...

    @abstractmethod
    def _from_rows(self, rows: Iterator[Row], notes: Notes) -> Sentences: ...


def _string(place: str, record: Any, notes: Notes) -> str:
    if isinstance(record, list | tuple | Mapping):
        raise UserError(f"{notes.name}, {place}: expected a string, like those before it")
    return cell_text(record)


class SentenceReader(Reader):
    for_pairs = False

    def _lines(self, source: Source) -> Iterable[str]:
        """Whole, since a line of prose may be of any length."""
        return decode_lines(source.read(), source.label, self.encoding)

    def _from_film(self, sentences: list[str], notes: Notes) -> Sentences:
        spoken = list(filter(split_tokenized, map(without_markup, sentences)))
        notes.dropped["no_words"] += len(sentences) - len(spoken)
        return iter(spoken)

    def _from_lines(self, lines: Iterator[str], notes: Notes) -> Sentences:
        head, lines = look_ahead(filter(split_tokenized, lines) if not self._splits else lines)
        if 2 * sum("\t" in line.strip() for line in head) > len(head):
            notes.warn("read as plain lines; if its tabs part columns, name it .tsv")
        return split_prose(lines) if self._splits else lines

    def _from_strings(self, strings: Iterator[str], notes: Notes) -> Sentences:
        for text in strings:
            if not split_tokenized(text):
                notes.dropped["empty"] += 1
            else:
                yield from split_prose(text.splitlines()) if self._splits else [text]

    def _from_rows(self, rows: Iterator[Row], notes: Notes) -> Sentences:
        for _, layout, cells in rows:
            cell = cells.get(layout.text or "")
            texts = message_texts(listed, notes) if (listed := as_list(cell)) else [cell_text(cell)]
            yield from self._from_strings(iter(texts), notes)

    @property
    def _splits(self) -> bool:
        return self.choices.split_sentences


class DialogueReader(Reader):
    for_pairs = True

    def _lines(self, source: Source) -> Iterable[str]:
        return (line for _, line in source.lines(self.encoding))

    def _from_film(self, sentences: list[str], notes: Notes) -> Sentences:
        return iter(sentences)

    def _from_lines(self, lines: Iterator[str], notes: Notes) -> Sentences:
        return turns_of_lines(lines, self.choices, notes)

    def _from_strings(self, strings: Iterator[str], notes: Notes) -> Sentences:
        return turns_of_lines(strings, self.choices, notes)

    def _from_rows(self, rows: Iterator[Row], notes: Notes) -> Sentences:
        if self.choices.split_sentences:
            raise UnclearData(
                f"{option('split_sentences')} is for plain text, and {notes.name} is a table"
            )
        return turns_of_rows(rows, self.choices, notes)
