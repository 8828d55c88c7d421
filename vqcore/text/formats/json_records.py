"""JSON and JSON lines, an item at a time."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from vqcore.errors import UserError, option
from vqcore.text.formats.columns import count_known
from vqcore.text.formats.records import Reading, Records, part_called
from vqcore.text.formats.tables import Table
from vqcore.text.sources.decoding import MAX_LINE
from vqcore.text.sources.files import MAX_PARSED_WHOLE, Source

_PIECE = 1 << 14  # characters, about, in a piece of a file's text
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_WHOLE_ITEM = re.compile(r"""\s*(?:\{\s*["'].*\}|\[\s*[{"].*\])\s*""")
_OPENING = re.compile(r"""\s*(?:(?:\[\s*)*\{\s*"[^"]*"\s*:|(?:\[\s*)+"(?:[^"\\]|\\.)*"\s*,)""")
_DECODER = json.JSONDecoder()


def read_lines(source: Source, reading: Reading) -> Records:
    def items() -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(reading.lines(source), 1):
            if line.strip():
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError):
                    raise UserError(
                        f"{source.label}, line {number}: expected a whole JSON value on each line, "
                        f'such as {{"text": "..."}}; a file that is one value needs '
                        f"{option('format', 'json')}, and plain lines {option('format', 'txt')}"
                    ) from None

    return Table(reading).from_items(items(), "line")


def read(source: Source, reading: Reading) -> Records:
    """The items of a list, the table within an object, or objects one after the other."""

    def items() -> Iterator[Any]:
        values = _Values(reading.text(source), source.label)
        if values.take("["):
            yield from values.list_items()
            if values.peek():
                raise values.error(f"more follows the list; give {option('format', 'jsonl')}")
        elif values.peek():
            first = values.next(MAX_PARSED_WHOLE)
            yield from [first] if values.peek() else _table_within(first, reading)
            while values.peek():
                yield values.next(MAX_LINE)

    return Table(reading).from_items(enumerate(items(), 1), "record")


def is_lines(head: list[str], _: Reading) -> bool:
    filled = [line for line in head if line.strip()]
    whole = sum(bool(_WHOLE_ITEM.fullmatch(line)) for line in filled)
    return 2 * whole > len(filled) > 1 and filled[0].strip() != "["


def is_json(head: list[str], _: Reading) -> bool:
    return bool(_OPENING.match("".join(line[:1000] for line in head)))


class _Values:
    """Hands `json` one value at a time, since a list of records may not fit in memory."""

    def __init__(self, pieces: Iterator[str], label: str) -> None:
        self._pieces, self._label = pieces, label
        self._buffer, self._place, self._first_line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._place)):
            self._place = len(self._buffer)
            if not self._read_more():
                return ""
        self._place = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._place += is_next
        return is_next

    def list_items(self) -> Iterator[Any]:
        while not self.take("]"):
            yield self.next(MAX_LINE)
            if not self.take(",") and self.peek() != "]":
                raise self.error("not valid JSON (expected a comma or the end of the list)")

    def next(self, limit: int) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._place)
            except json.JSONDecodeError as error:
                may_be_cut = "Unterminated" in error.msg or len(self._buffer) - error.pos < 16
                if may_be_cut and len(self._buffer) - self._place > limit:
                    raise self._too_large(limit) from None
                offset = error.pos - self._place
                if not (may_be_cut and self._read_more()):
                    self._place += offset
                    raise self.error(f"not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError):
                raise self.error("not valid JSON (too deep, or too long a number)") from None
            else:
                if end - self._place > limit:
                    raise self._too_large(limit)
                self._place = end
                return value

    def error(self, reason: str) -> UserError:
        line = self._first_line + self._buffer.count("\n", 0, self._place)
        return UserError(f"{self._label}, line {line}: {reason}")

    def _too_large(self, limit: int) -> UserError:
        return self.error(
            f"a record is over the limit of {limit:,} characters; "
            "a large file should be a JSON list, or JSON lines"
        )

    def _read_more(self) -> bool:
        self._first_line += self._buffer.count("\n", 0, self._place)
        rest = self._buffer[self._place :]
        # As much again, or a large value would be parsed once for every piece of it.
        more = "".join(islice(self._pieces, 1 + len(rest) // _PIECE))
        self._buffer, self._place = rest + more, 0
        return bool(more)


def _table_within(whole: Any, reading: Reading) -> list[Any]:
    """The items of {"data": [...]} or of a layout that pandas writes; else `whole` is one."""
    if not isinstance(whole, dict) or not whole:
        return [whole]
    values = list(whole.values())
    lists = {name: value for name, value in whole.items() if isinstance(value, list)}
    parts = [name for name in whole if part_called(name.lower())]
    if parts and all(isinstance(whole[name], list | dict) for name in parts):
        tables = {name: _table_within({"data": whole[name]}, reading) for name in parts}
        return [_in_part(item, name, reading) for name in parts for item in tables[name]]
    if whole.keys() == {"data"} and not lists:
        return _table_within(whole["data"], reading)
    if "data" in lists and "schema" in whole:
        return lists["data"]
    if "data" in lists and "columns" in lists and all(type(row) is list for row in lists["data"]):
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"]]
    if "data" in lists and whole.keys() <= {"name", "index", "data"}:  # a series
        return lists["data"]
    if all(isinstance(value, dict) for value in values):
        # By column or by row: the columns have the known names, or else they are fewer.
        outer, inner = (
            (count_known(keys, reading.choices), -len(keys)) for keys in (whole, values[0])
        )
        return _transposed(whole) if outer >= inner else values
    if all(map(str.isdigit, whole)):  # a series
        return values
    if count_known(whole.keys() - lists.keys() - {"id", "source"}, reading.choices):
        return [whole]
    if len(lists) == len(whole) > 1 and len(set(map(len, values))) == 1:
        return _transposed({name: dict(enumerate(cells)) for name, cells in lists.items()})
    tables_within = [
        items
        for name, items in lists.items()
        if count_known([name], reading.choices) or (items and isinstance(items[0], dict | list))
    ]
    if len(tables_within) != 1:
        tables_within = list(lists.values()) if len(whole) == 1 else []
    return tables_within[0] if tables_within else [whole]


def _in_part(item: Any, part: str, reading: Reading) -> dict[str, Any]:
    if not isinstance(item, dict):
        item = {"turns" if reading.for_pairs and isinstance(item, list) else "text": item}
    return item | {"split": part}


def _transposed(columns: dict[str, dict]) -> list[dict[str, Any]]:
    rows = dict.fromkeys(row for cells in columns.values() for row in cells)
    return [{name: cells.get(row) for name, cells in columns.items()} for row in rows]
