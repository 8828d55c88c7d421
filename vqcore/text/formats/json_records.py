"""The records of a JSON or JSON lines file, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from vqcore.errors import UserError
from vqcore.text.columns import USUAL_NAMES, plain_name
from vqcore.text.files import MAX_LINE, MAX_PARSED_WHOLE, Source

_READ_AHEAD = 1 << 16  # characters
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_DECODER = json.JSONDecoder()


def read_json_lines(source: Source, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each with the number of its line."""
    for number, line in source.lines(encoding):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError):
                raise UserError(
                    f"{source.label}, line {number}: expected a whole JSON value on each line, "
                    'such as {"text": "..."}; a file that is one value should be named .json'
                ) from None


def read_json(source: Source, encoding: str) -> Iterator[Any]:
    """The items of a list, the table within an object, or objects one after the other."""
    with source.text(encoding) as text:
        values = _Values(text, source.label)
        if values.take("["):
            yield from values.list_items()
            if values.peek():
                raise values.error("more follows the list; JSON lines should be named .jsonl")
        elif values.peek():
            first = values.next(MAX_PARSED_WHOLE)
            yield from [first] if values.peek() else _table_within(first)
            while values.peek():
                yield values.next(MAX_LINE)


class _Values:
    """Hands `json` one value at a time, since a list of records may not fit in memory."""

    def __init__(self, text: IO[str], label: str) -> None:
        self._text, self._label = text, label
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
        more = self._text.read(max(_READ_AHEAD, len(rest)))
        self._buffer, self._place = rest + more, 0
        if "\0" in more:
            raise UnicodeError  # UTF-16 taken for UTF-8
        return bool(more)


def _table_within(whole: Any) -> list[Any]:
    """The records of {"data": [...]} or of a layout that pandas writes; else `whole` is one."""
    if not isinstance(whole, dict) or not whole:
        return [whole]
    values = list(whole.values())
    lists = {name: value for name, value in whole.items() if isinstance(value, list)}
    if any(plain_name(name) in USUAL_NAMES - {"id", "source"} for name in whole.keys() - lists):
        by_column = all(isinstance(value, dict) for value in values)
        return _transposed(whole) if by_column else [whole]
    if all(isinstance(value, dict) for value in values):
        by_column = all(key.isdigit() for key in values[0])
        return _transposed(whole) if by_column else values
    if lists.keys() >= {"columns", "data"} and all(isinstance(row, list) for row in lists["data"]):
        return [dict(zip(map(str, lists["columns"]), row, strict=False)) for row in lists["data"]]
    if len(lists) == len(whole) > 1 and len(set(map(len, values))) == 1:
        return _transposed({name: dict(enumerate(cells)) for name, cells in lists.items()})
    tables = [
        items
        for name, items in lists.items()
        if plain_name(name) in USUAL_NAMES or (items and isinstance(items[0], dict | list))
    ]
    if len(tables) != 1:
        tables = list(lists.values()) if len(whole) == 1 else []
    return tables[0] if tables else [whole]


def _transposed(columns: dict[str, dict]) -> list[dict[str, Any]]:
    rows = dict.fromkeys(row for cells in columns.values() for row in cells)
    return [{name: cells.get(row) for name, cells in columns.items()} for row in rows]
