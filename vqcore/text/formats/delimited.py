"""The rows of a CSV or TSV file, as lists of cells."""

import csv
import re
from collections.abc import Iterator
from itertools import islice, tee

from vqcore.errors import UserError
from vqcore.text.files import MAX_LINE

Lines = Iterator[tuple[int, str]]  # each with its number
Rows = Iterator[tuple[int, list[str]]]  # each with the number of its first line

DELIMITERS = "\t,;|"
_FENCE = re.compile(r"```\w*")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


def read_rows(lines: Lines, delimiter: str, label: str) -> Rows:
    """Without empty rows, the fences of a table copied from Markdown, or spaces around a cell."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    rows = _tab_rows(lines) if delimiter == "\t" else _csv_rows(lines, delimiter, label)
    return (row for row in rows if not _is_blank(row[1]))


def parts_columns(lines: list[str], delimiter: str) -> bool:
    """Whether the mark stands between cells in these lines, and is not their punctuation."""
    try:
        rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(row)]
    except csv.Error:
        return False
    tight = sum(any(not cell.startswith(" ") for cell in row[1:]) for row in rows)
    widths = set(map(len, rows))
    return 2 * tight > len(rows) or (len(widths) == 1 and widths != {1})


def is_quoted_column(lines: list[str], marks: str) -> bool:
    """Whether a program wrote these lines as cells: some in quotes, and all that hold a mark."""
    bare = [line for line in lines if not line.startswith('"')]
    return len(bare) < len(lines) and not any(mark in line for line in bare for mark in marks)


def _is_blank(cells: list[str]) -> bool:
    return not any(cells) or (len(cells) == 1 and bool(_FENCE.fullmatch(cells[0])))


def _csv_rows(lines: Lines, delimiter: str, label: str) -> Rows:
    # Strict, or a quote that is never closed would swallow the rows after it.
    texts = (line.rstrip(" ") + "\n" for _, line in lines)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{label}, line {number}: not valid CSV ({error}); a cell that opens with a quote "
            "must end with one, and those inside it are doubled"
        ) from None


def _tab_rows(lines: Lines) -> Rows:
    """Some programs quote the cells of a TSV, and others write a quotation mark as it is."""
    width = 2
    while numbered := next(lines, None):
        number, line = numbered
        raw = [cell.strip() for cell in line.split("\t")]
        cells = [_unquote(cell) for cell in raw]
        if any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in raw):
            lines, ahead = tee(lines)
            if quoted := _quoted_row(line, ahead, width):
                cells, further_lines = quoted
                list(islice(lines, further_lines))
            del ahead  # or every later line would be kept for it
        if any(cells):
            width = len(cells)
        yield number, cells


def _quoted_row(first: str, ahead: Lines, width: int) -> tuple[list[str], int] | None:
    """The row that starts at `first`, and how many more lines it takes, if its quotes are CSV's."""
    taken = [first]

    def texts() -> Iterator[str]:
        yield first + "\n"
        for _, line in ahead:
            taken.append(line)
            yield line + "\n"

    try:
        cells = next(csv.reader(texts(), delimiter="\t", strict=True))
    except csv.Error:
        return None
    if width > 1 and all(line.count("\t") + 1 >= width for line in taken if line.strip()):
        # Each line is a row by itself, unless a tab within the quotes explains a cell too many.
        overfull = any(any(line.split("\t")[width:]) for line in taken)
        if not (overfull and len(cells) == width):
            return None
    return [cell.strip() for cell in cells], len(taken) - 1


def _unquote(cell: str) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell
