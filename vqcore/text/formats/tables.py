"""From rows of cells to records, for every format that holds a table."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from functools import lru_cache
from itertools import count
from typing import Any

from vqcore.errors import UserError, option
from vqcore.text.choices import UnclearData
from vqcore.text.formats.cells import as_list, cell_id, cell_text, is_in_pieces, message_text
from vqcore.text.formats.columns import (
    INDEX,
    Layout,
    are_turns,
    find_layout,
    guess_layout,
    message_layout,
)
from vqcore.text.formats.lines import from_lines
from vqcore.text.formats.records import ROOT, Reading, Record, Records, look_ahead, part_in

Cells = Mapping[Any, Any]
Row = tuple[int, Layout, Cells]  # with its number in the file

_TURNS = Layout(conversation="")  # of an item that is a bare list
_TURN_NUMBER = re.compile(r"[^\d-]*(-?\d+(?:\.\d+)?)")
_part_in = lru_cache(64)(part_in)


class Table:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._choices = reading, reading.choices
        self._keyed_layout = lru_cache(64)(lambda keys: self.layout(keys, reading.name))
        self._message_layout = lru_cache(64)(lambda keys: message_layout(keys, reading.choices))
        self._numbers = count()
        self._key: list[str] = []
        self._conversation: int | str = -1  # that of the last row which was a turn
        self._has_parents = self._has_parts = False

    def layout(self, columns: Sequence[str], place: str) -> Layout | None:
        if layout := find_layout(columns, self._reading, place):
            self._reading.has_usual_columns = True
            self._note(layout.columns)
        return layout

    def guess(
        self, columns: list[str], rows: Sequence[Cells], has_names: bool, place: str
    ) -> Layout:
        layout = guess_layout(columns, rows, has_names, self._reading, place)
        self._note(layout.columns)
        return layout

    def from_items(self, items: Iterable[tuple[int, Any]], unit: str) -> Records:
        """Strings, lists or dicts, each with its number. Dicts need not have the same keys."""
        head, items = look_ahead(items)
        first = [item for _, item in head if item is not None]
        if not (self._choices.columns or any(isinstance(i, list | tuple | Mapping) for i in first)):
            texts = (self._string(item, f"{unit} {number}") for number, item in items)
            yield from from_lines(texts) if self._reading.for_pairs else map(Record, texts)
            return
        are_talks = self._are_conversations(first)
        sample = [_cells(item, are_talks) for item in first]
        guess = None
        if sample and not any("" in row or self._keyed_layout(tuple(row)) for row in sample):
            columns = list(dict.fromkeys(name for row in sample for name in row))
            has_names = not all(name.isdigit() or INDEX.fullmatch(name) for name in columns)
            guess = self.guess(columns, sample, has_names, self._reading.name)

        def rows() -> Iterator[Row]:
            for number, item in items:
                row = _cells(item, are_talks)
                if layout := guess or (_TURNS if "" in row else self._keyed_layout(tuple(row))):
                    yield number, layout, row
                else:
                    self._reading.dropped["missing_column"] += 1

        yield from self.from_rows(rows(), unit)

    def from_rows(self, rows: Iterable[Row], unit: str) -> Records:
        head, rows = look_ahead(rows)
        quoting = sum(bool(cell_id(row.get(layout.quoted))) for _, layout, row in head)
        self._has_parents = 2 * quoting >= len(head) or any(layout.parent for _, layout, _ in head)
        self._has_parts = any(_part_in(cell_text(row.get(layout.part))) for _, layout, row in head)
        has_text = False
        for _, layout, cells in rows:
            part = None
            if layout.part and (named := cell_text(cells.get(layout.part))):
                if part := _part_in(named):
                    self._has_parts = True
                    self._note([layout.part])
                elif self._has_parts and "split" in layout.part.lower():  # not any "dataset"
                    self._reading.dropped["other_parts"] += 1
                    continue
            for record in self._records(layout, cells):
                record.part, has_text = part, has_text or bool(record.text)
                yield record
        if head and not has_text:
            number, layout, _ = head[0]
            where = " and ".join(map(repr, layout.columns)) or "its lists"
            raise UserError(
                f"{self._reading.name}, {unit} {number}: expected text in {where}, "
                "and no row has any"
            )

    def _records(self, layout: Layout, cells: Cells) -> list[Record]:
        number = next(self._numbers)
        if layout.reply is not None:
            return self._exchange(layout, cells, number)
        if (listed := as_list(cells.get(layout.conversation))) is not None:
            return self._messages(listed, number)
        if layout.text is None:
            text = cell_text(cells.get(layout.conversation))
            if text and not self._choices.separator:
                line_break = option("turn_separator", r"\n")
                raise UnclearData(
                    f"{self._reading.name}: the column {layout.conversation!r} has text, not lists "
                    f"of messages: give the mark between its turns, such as {line_break}, or "
                    f"{option('text_column')} if a row is one turn"
                )
            return [Record(text, number)]
        listed = as_list(cells.get(layout.text))
        if listed and not (cell_text(cells.get(layout.speaker)) or is_in_pieces(listed)):
            return self._messages(listed, number)
        if self._choices.separator and not (layout.speaker or layout.conversation):
            return [Record(message_text(cells.get(layout.text)), number)]
        return [self._turn(layout, cells, self._conversation_of(layout, cells, number))]

    def _exchange(self, layout: Layout, cells: Cells, number: int) -> list[Record]:
        parts = [cells.get(name) for name in layout.prompt]
        prompt = parts[0] if len(parts) == 1 else " ".join(filter(None, map(cell_text, parts)))
        reply = cells.get(layout.reply)
        if (replies := as_list(reply)) and all(isinstance(text, str) for text in replies):
            # They are alternatives, and do not answer each other.
            self._reading.dropped["further_replies"] += len(replies) - 1
            reply = replies[0]
        records = []
        for cell in prompt, reply:
            if (listed := as_list(cell)) and not is_in_pieces(listed):
                side = self._messages(listed, number)
            else:
                side = [Record(message_text(cell), number)]
            if not any(record.text for record in side):
                return [Record("", number)]
            records += side
        return [Record(record.text, number, speaker=record.speaker) for record in records]

    def _messages(self, messages: Sequence[Any], number: int) -> list[Record]:
        records = []
        for message in messages:
            if isinstance(message, dict):
                fields = {str(key): value for key, value in message.items() if value is not None}
                records.append(self._turn(self._message_layout(tuple(fields)), fields, number))
            else:
                records.append(Record(message_text(message), number))
        if any(r.time is not None or r.turn is not None or r.parent for r in records):
            for record in records:  # they may be out of order, so their conversation gets a name
                record.conversation = str(number)
                if record.parent is None and self._has_parents:
                    record.parent = ROOT
        return records or [Record("", number)]

    def _turn(self, layout: Layout, cells: Cells, conversation: int | str) -> Record:
        record = Record(message_text(cells.get(layout.text)), conversation)
        record.speaker = cell_text(cells.get(layout.speaker))
        if layout.time:
            record.time = " ".join(_time_text(cells.get(n)) for n in layout.time).strip() or None
        if layout.turn and (found := _TURN_NUMBER.fullmatch(cell_id(cells.get(layout.turn)))):
            record.turn = float(found[1])
        if layout.id:
            record.id = cell_id(cells.get(layout.id))
        self._has_parents = self._has_parents or bool(layout.parent)
        if layout.quoted or self._has_parents:
            parent = cell_id(cells.get(layout.parent or layout.quoted))
            record.parent = parent or (ROOT if self._has_parents else None)
        return record

    def _conversation_of(self, layout: Layout, cells: Cells, number: int) -> int | str:
        names = *filter(None, [layout.conversation]), *layout.groups, *layout.scenes
        key = [cell_id(cells.get(name)) for name in names]
        # A spreadsheet may name a conversation only in its first row.
        if any(key) and key != self._key:
            # A scene's name may come back, and is then another scene.
            is_scene = names == layout.scenes and not (layout.time or layout.turn)
            self._key, self._conversation = key, number if is_scene else repr(key)
        return self._conversation

    def _are_conversations(self, items: list[Any]) -> bool:
        """Whether bare lists hold turns, and are not rows without a header."""
        if not self._reading.for_pairs or self._choices.columns:
            return False
        # A program that passes tuples of strings means them as turns.
        rows = [item for item in items if isinstance(item, list)]
        is_table = len(rows) == len(items) and len(set(map(len, rows))) == 1
        if any(type(cell) in (int, bool) for i in items if type(i) is tuple for cell in i):
            return False
        return not is_table or are_turns(list(zip(*rows, strict=True)))

    def _string(self, item: Any, place: str) -> str:
        if isinstance(item, list | tuple | Mapping):
            raise UserError(f"{self._reading.name}, {place}: expected a string, like those before")
        return cell_text(item)

    def _note(self, columns: list[str]) -> None:
        self._reading.columns += [name for name in columns if name not in self._reading.columns]


def _cells(item: Any, is_conversation: bool) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(_flattened(item))
    if not isinstance(item, list | tuple):
        return {} if item is None else {"1": item}
    return {"": item} if is_conversation else {str(n): cell for n, cell in enumerate(item, 1)}


def _flattened(item: Cells) -> Iterator[tuple[str, Any]]:
    """{"translation": {"en": ...}} has the column translation.en."""
    # pandas numbers the columns that have no name from 0, and a flag numbers them from 1.
    starts_at_zero = "0" in item or 0 in item
    for key, cell in item.items():
        name = str(int(key) + 1) if starts_at_zero and str(key).isdecimal() else str(key)
        if isinstance(cell, dict) and cell:
            yield from ((f"{name}.{inner}", value) for inner, value in cell.items())
        else:
            yield name or "unnamed", cell


def _time_text(cell: Any) -> str:
    if isinstance(cell, timedelta):
        return str(cell.total_seconds())
    is_missing = type(cell).__name__ == "NaTType"
    return cell.isoformat() if isinstance(cell, date | time) and not is_missing else cell_text(cell)
