"""What the commands print."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from vqcore.text.report import Report, report_lines
from vqcore.text.report import printable as printable

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def print_lines(lines: Iterable[str]) -> None:
    """In UTF-8 whatever the locale, which is how the next command in a pipe will read it."""
    sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines)


def print_figures(figures: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_lines([json.dumps(figures, indent=2)])
    else:
        width = max(map(len, figures))
        print_lines(f"{name:<{width}}  {_cell(value)}" for name, value in figures.items())


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Under the keys of the first row, after a blank line."""
    cells = [list(rows[0]), *([_cell(row.get(name)) for name in rows[0]] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print_lines(["", *("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)])


def print_report(report: Report, as_json: bool) -> None:
    print_lines([json.dumps(report, indent=2)] if as_json else report_lines(report))


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value)) or "-"
    if isinstance(value, float):
        return f"{value:.2f}" if value >= 10 else f"{value:.3g}"
    return "-" if value is None else str(value)
