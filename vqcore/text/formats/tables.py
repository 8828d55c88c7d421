"""From a file of records to its rows, each with the columns to take from it."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from vqcore.errors import UserError, option
from vqcore.text.choices import Choices
from vqcore.text.columns import (
    PROMPT_NAMES,
    REPLY_NAMES,
    USUAL_NAMES,
    Layout,
    dialogue_layout,
    plain_name,
    sentence_layout,
    unclear_columns,
)
from vqcore.text.delimited import DELIMITERS, Lines, is_quoted_column, parts_columns, read_rows
from vqcore.text.files import look_ahead
from vqcore.text.report import Notes

# Where it is in the file, such as "line 3"; the columns to take; and the cells by column.
Row = tuple[str, Layout, Mapping[str, Any]]

_HEADER_ROWS = 10  # searched for the header, which may have a title above it
_NAME = re.compile(r"[^\W\d][\w.:/()#%-]*(?: [\w/()#%-]+){0,2}(?<![.:])")
_WHOLE_LINE = Layout(text="1")
_TURNS = Layout(conversation="")  # of a record that is a bare list


def cell_text(cell: Any) -> str:
    """Empty for a null, for the NaN that pandas writes in its place, and for what is no text."""
    if isinstance(cell, str):
        return cell.strip()
    return str(cell) if type(cell) is int or (type(cell) is float and math.isfinite(cell)) else ""


@dataclass(frozen=True)
class Table:
    notes: Notes
    choices: Choices
    for_pairs: bool

    def from_records(self, records: Iterator[tuple[str, Any]]) -> Iterator[Row]:
        """Records need not have the same keys, so each gets the layout that fits it."""
        head, records = look_ahead(records)
        layout_of = lru_cache(64)(self._layout)
        cells = [self._cells(record) for _, record in head]
        guess = None
        if head and not any("" in row or layout_of(tuple(row)) for row in cells):
            columns = list(dict.fromkeys(name for row in cells for name in row))
            has_names = any(isinstance(record, Mapping) for _, record in head)
            guess = self._guess(columns, cells, has_names, self.notes.name)
        for place, record in records:
            row = self._cells(record)
            if layout := guess or (_TURNS if "" in row else layout_of(tuple(row))):
                yield place, layout, row
            else:
                self.notes.dropped["missing_column"] += 1

    def from_lines(self, lines: Lines) -> Iterator[Row]:
        """Of a CSV or TSV file."""
        first_lines, lines = look_ahead(lines)
        delimiter = self._delimiter(first_lines)
        if delimiter == "\t" and self._is_plain_text(first_lines):
            self.notes.format, self.notes.columns_are_guessed = "text", True
            yield from (
                (f"line {n}", _WHOLE_LINE, {"1": text}) for n, text in lines if text.strip()
            )
            return
        head, rows = look_ahead(read_rows(lines, delimiter, self.notes.name))
        if not head:
            return
        first = [cells for _, cells in head]
        widths = list(map(_width, first))
        widest = widths.index(max(widths))
        start = self._header_place(first)
        if start is None and self._has_unusual_header(first[widest:], delimiter):
            start = widest
        if start is None:
            header, columns = None, [str(number + 1) for number in range(max(widths))]
        else:
            header, columns = first[start], _column_names(first[start])
            self.notes.dropped["above_header"] += start
            rows = islice(rows, start + 1, None)

        place = f"{self.notes.name}, line {head[widest if start is None else start][0]}"
        if not header and len(columns) == 1 and self.notes.format == "TSV":
            place += ", which has no tab"
        sample = [dict(zip(columns, cells, strict=False)) for cells in first]
        layout = self._layout(tuple(columns)) or self._guess(columns, sample, bool(header), place)
        needed = {layout.text or layout.conversation, layout.reply, *layout.prompt[:1]}
        least = max(number for number, name in enumerate(columns, 1) if name in needed)
        for number, cells in rows:
            if cells == header:
                self.notes.dropped["repeated_header"] += 1
            elif len(cells) < least or any(cells[len(columns) :]):
                raise UserError(
                    f"{self.notes.name}, line {number}: found {len(cells)} column(s) in a table of "
                    f"{len(columns)}; cells are parted by {delimiter!r}, and one that holds that "
                    "mark or a line break must be in quotes"
                )
            else:
                yield f"line {number}", layout, dict(zip(columns, cells, strict=False))

    def _cells(self, record: Any) -> dict[str, Any]:
        if isinstance(record, Mapping):
            return dict(_flattened(record))
        if not isinstance(record, list | tuple):
            return {} if record is None else {"1": record}
        if self.for_pairs and not self.choices.columns:
            return {"": record}
        return {str(number): cell for number, cell in enumerate(record, 1)}

    def _find(self, columns: Sequence[str]) -> Layout | None:
        return (dialogue_layout if self.for_pairs else sentence_layout)(columns, self.choices)

    def _layout(self, columns: tuple[str, ...]) -> Layout | None:
        if not (layout := self._find(columns)):
            return None
        if layout.passed_over:
            if not self._has_order_of_preference(layout):
                raise unclear_columns(self.notes.name, columns, self.choices, self.for_pairs)
            self.notes.warn(
                f"took {layout.prompt[0]!r} and {layout.reply!r}, not "
                f"{', '.join(map(repr, layout.passed_over))}; {option('prompt_column')} and "
                f"{option('reply_column')} choose otherwise"
            )
        self.notes.columns += [name for name in layout.columns if name not in self.notes.columns]
        return layout

    def _has_order_of_preference(self, layout: Layout) -> bool:
        """Runs have been trained on these files, which must go on giving the same pairs."""
        return (
            self.notes.format in ("TSV", "JSON lines")
            and bool(layout.prompt)
            and plain_name(layout.prompt[0]) in (*PROMPT_NAMES, "instruction")
            and plain_name(layout.reply or "") in REPLY_NAMES
        )

    def _guess(
        self, columns: list[str], sample: list[dict[str, Any]], has_names: bool, place: str
    ) -> Layout:
        """For a table without a usual name, whose shape leaves only one reading."""
        layout = None
        if self.choices.columns:
            pass
        elif len(columns) == 1 and (not self.for_pairs or self.choices.separator):
            layout = Layout(text=columns[0])
        elif self.for_pairs and not has_names and len(columns) == 2:
            layout = Layout(prompt=(columns[0],), reply=columns[1])
            prompts = [row[columns[0]] for row in sample]
            if all(map(_NAME.fullmatch, prompts)) and 4 * len(set(prompts)) <= len(prompts):
                self.notes.warn(
                    f"column 1 is read as prompts; for speakers, give {option('text_column', '2')}"
                )
        elif not self.for_pairs and not has_names:
            running = [name for name in columns if _is_running_text(r.get(name) for r in sample)]
            if len(running) == 1:
                layout = Layout(text=running[0])
                self.notes.warn(
                    f"no header, so took column {running[0]}, the only one with running text; "
                    f"{option('text_column')} chooses otherwise"
                )
        if not layout:
            raise unclear_columns(place, columns, self.choices, self.for_pairs, has_names)
        self.notes.columns, self.notes.columns_are_guessed = layout.columns, True
        return layout

    def _delimiter(self, lines: list[tuple[int, str]]) -> str:
        """The one that shows a header; or else the one between the cells."""
        texts = [line for _, line in lines]
        if self.notes.format == "TSV" and any("\t" in line for line in texts):
            return "\t"
        header_widths = {}
        for delimiter in DELIMITERS:
            rows: list[list[str]] = []
            with suppress(UserError):  # these few lines may end within a cell
                for _, cells in islice(read_rows(iter(lines), delimiter, ""), _HEADER_ROWS):
                    rows.append(cells)
            if (place := self._header_place(rows)) is not None:
                header_widths[delimiter] = len(rows[place])
        if header_widths:
            return max(header_widths, key=header_widths.__getitem__)
        possible = DELIMITERS if self.notes.format == "CSV" else ""
        # Commas last, since text between semicolons has them too.
        in_order = sorted(possible, key=",".__eq__)
        return next((mark for mark in in_order if parts_columns(texts, mark)), "\t")

    def _is_plain_text(self, lines: list[tuple[int, str]]) -> bool:
        """Whether it is a sentence a line under a table's name, so that its quotes are text."""
        texts = [text for _, text in lines if text.strip()]
        if self.for_pairs or self.choices.columns or any("\t" in text.strip() for text in texts):
            return False
        has_header = self._header_place([[text.strip('" ')] for text in texts]) is not None
        return not (
            has_header or is_quoted_column(texts, '",' if self.notes.format == "CSV" else '"')
        )

    def _header_place(self, rows: list[list[str]]) -> int | None:
        """Of a header that has usual or chosen names."""
        chosen = {plain_name(name) for name in self.choices.columns.values() if not name.isdigit()}
        scores = []
        for place, cells in enumerate(rows[:_HEADER_ROWS]):
            names = {plain_name(cell) for cell in cells}
            known = len(names & USUAL_NAMES) + 2 * len(names & chosen)
            # One usual name may be a label in a row of data.
            if known > 1 or (known and _are_names(cells) and self._find(_column_names(cells))):
                scores.append((known, _width(cells), -place))
        return -max(scores)[2] if scores else None

    def _has_unusual_header(self, rows: list[list[str]], delimiter: str) -> bool:
        given = self.choices.columns.values()
        by_number = bool(given) and all(map(str.isdigit, given))
        if _width(rows[0]) < 2 or not _are_names(rows[0]):
            return False
        is_pair = self.for_pairs and delimiter == "\t" and _width(rows[0]) == 2 and not given
        if not (is_pair or by_number):
            return True
        if 2 * sum(map(_are_names, rows)) < len(rows):
            flag = option("prompt_column" if is_pair else next(iter(self.choices.columns)))
            self.notes.warn(
                f"the first row, {rows[0][: _width(rows[0])]}, is read as data; "
                f"if it is a header, give {flag} a name from it"
            )
        return False


def _width(cells: list[str]) -> int:
    """Without the empty cells at the end, which spreadsheets add."""
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def _are_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell) for cell in cells if cell)


def _is_running_text(cells: Iterable[Any]) -> bool:
    texts = [text for text in map(cell_text, cells) if text]
    phrases = sum(len(text.split()) > 1 and any(map(str.isalpha, text)) for text in texts)
    return 2 * phrases > len(texts)


def _column_names(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell or str(number)
        names[f"{name} ({number})" if name in names else name] = None
    return list(names)


def _flattened(record: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """{"translation": {"en": ...}} has the column translation.en."""
    for name, cell in record.items():
        if isinstance(cell, dict) and cell:
            yield from ((f"{name}.{inner}", value) for inner, value in cell.items())
        else:
            yield str(name) or "unnamed", cell
