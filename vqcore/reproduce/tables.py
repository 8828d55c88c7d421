"""A report and its Markdown tables."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from vqcore.errors import naming_file

Cell = str | int | float | None


def write_files(out: Path, report: str, figures: dict[str, bytes]) -> None:
    for name, content in (figures | {"report.md": report.encode()}).items():
        with naming_file(out / name):
            (out / name).write_bytes(content)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    """A section with one table, or nothing if there are no rows."""
    lines = [f"| {' | '.join(map(cell, row))} |" for row in rows]
    if not lines:
        return ""
    return "\n".join(
        [f"## {title}", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines, "", ""]
    )


def beside(ours: Cell, papers: Cell) -> str:
    return f"{cell(ours)} ({papers})"


def cell(value: Cell) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"
    return "-" if value is None else str(value)
