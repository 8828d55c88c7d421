"""CSV and TSV: the mark between the cells, the header, and the rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, tee

from vqcore.errors import UserError
from vqcore.text.formats.cells import are_names
from vqcore.text.formats.headers import (
    HEADER_ROWS,
    column_names,
    header_place,
    is_numbering,
    is_unusual_header,
    names_columns,
    row_width,
)
from vqcore.text.formats.lines import from_lines
from vqcore.text.formats.records import Reading, Records, look_ahead
from vqcore.text.formats.tables import Row, Table
from vqcore.text.sources.decoding import MAX_LINE
from vqcore.text.sources.files import Source

Rows = Iterator[tuple[int, list[str]]]  # each with the number of its first line

_DELIMITERS = "\t;|,"  # commas last, since text between semicolons has them too
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)  # Excel's first line
_NO_ROW = re.compile(r"```\w*|(?::?-{3,}:?){2,}")  # a fence or a rule, copied from Markdown
# R's write.table parts cells by spaces unless told otherwise, and puts a backslash before a quote.
_R_HEADER = re.compile(r'"[\w.]+"(?:([ \t])"[\w.]+".*\n|\n"1"([ \t]))')
_DOUBLED_QUOTE = re.compile(r'[^\\\s]""')
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
# What R, pandas, spreadsheets and databases write for a missing cell, without quotes.
_MISSING = {"NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"}
_MISSING |= {"#N/A", "#NAME?", "#REF!", "#VALUE!"}
_QUOTED_MISSING = re.compile(f'(?<![^\t,;| ])"({"|".join(map(re.escape, _MISSING))})"(?!")')
_INNER_TAB = re.compile(r"[^:\t ] *\t+ *\S")  # after a colon, a tab only lines up a speaker's text


def read(source: Source, reading: Reading) -> Records:
    texts, lines = look_ahead(reading.lines(source))
    delimiter = _delimiter(texts, reading)
    if _is_plain_text(texts, delimiter, reading):
        reading.format = "text"
        return from_lines(lines)
    if _r_delimiter(texts) and not any(map(_DOUBLED_QUOTE.search, texts)):
        lines = (line.replace('\\"', '""') for line in lines)
    table, rows = Table(reading), _rows(lines, delimiter, reading.name)
    return table.from_rows(_named_rows(rows, delimiter, table, reading), "line")


def is_tsv(head: list[str], reading: Reading) -> bool:
    tabbed = [bool(_INNER_TAB.search(line[:5000])) for line in head if line.strip()]
    are_tabs_the_rule = 2 * sum(tabbed) > len(tabbed) and not reading.choices.separator
    return are_tabs_the_rule or _has_header_and_rows(head, "\t", reading)


def is_csv(head: list[str], reading: Reading) -> bool:
    if _r_delimiter(head) or (reading.choices.columns and _delimiter(head, reading) != "\t"):
        return True
    if any(_has_header_and_rows(head, mark, reading) for mark in _DELIMITERS[1:]):
        return True
    rows = _first_rows(head, "\t")
    if rows and are_names(rows[0]) and names_columns(rows[0], reading):  # one named column
        return True
    # In a sentence a space follows the mark, or it is within a number.
    return not reading.choices.separator and any(
        len(widths := set(map(len, _first_rows(head, mark)))) == 1
        and widths != {1}
        and all(re.search(rf"\S[{mark}][^\s\d]|[^\s\d][{mark}]\d", line) for line in head if line)
        and len(head) > 2
        for mark in _DELIMITERS[1:]
    )


def _has_header_and_rows(head: list[str], delimiter: str, reading: Reading) -> bool:
    rows = _first_rows(head, delimiter)
    if (start := header_place(rows, reading)) is None or (width := len(rows[start])) < 2:
        return False
    # A list of words such as "question, answer" may also be a line of plain text.
    as_words = f"{delimiter} ".join(rows[start])
    is_spaced = any(as_words in line for line in head)
    fitting = sum(len(row) == width for row in rows[start + 1 :])
    return 2 * fitting > len(rows) - start - 1 or not (is_spaced or start)


def _named_rows(rows: Rows, delimiter: str, table: Table, reading: Reading) -> Iterator[Row]:
    head, rows = look_ahead(rows)
    if not head:
        return
    first = [cells for _, cells in head]
    widths = list(map(row_width, first))
    start = None if reading.choices.header is False else header_place(first, reading)
    widest = widths.index(max(widths))
    place = f"{reading.name}, line {head[widest if start is None else start][0]}"
    if start is None and is_unusual_header(first[widest:], reading, place):
        start = widest
    header, columns = None, [str(number + 1) for number in range(max(widths))]
    if start is not None:
        header, first = first[start], first[start + 1 :]
        # R gives its column of row numbers no cell in the header.
        is_short = delimiter in " \t" and any(row[-1] for row in first)
        is_short &= all(len(row) == len(header) + 1 and row[0].isdigit() for row in first)
        columns = column_names([""] * is_short + header)
        reading.dropped["above_header"] += start
        rows = islice(rows, start + 1, None)
    elif len(columns) == 1 and reading.format == "TSV":
        place += ", which has no tab"

    sample: list = [dict(zip(columns, cells, strict=False)) for cells in first]
    has_names = header is not None and not is_numbering(header)
    layout = table.layout(columns, place) or table.guess(columns, sample, has_names, place)
    needed = {layout.text or layout.conversation, layout.reply, *layout.prompt[:1]}
    least = max(number for number, name in enumerate(columns, 1) if name in needed)
    for number, cells in rows:
        if cells == header:
            reading.dropped["repeated_header"] += 1
        elif len(cells) < least or any(cells[len(columns) :]):
            raise UserError(
                f"{reading.name}, line {number}: found {len(cells)} column(s) in a table of "
                f"{len(columns)}; cells are parted by {delimiter!r}, and one that holds that "
                "mark or a line break must be in quotes"
            )
        else:
            yield number, layout, dict(zip(columns, cells, strict=False))


def _delimiter(lines: list[str], reading: Reading) -> str:
    """The one that is stated; or the one that shows a header; or the one between the cells."""
    if lines and (stated := _STATED_DELIMITER.fullmatch(lines[0])):
        return stated[1]
    if mark := _r_delimiter(lines):
        return mark
    if reading.format == "TSV" and any("\t" in line for line in lines):
        return "\t"
    header_widths = {}
    for mark in "\t,;|":
        rows = _first_rows(lines, mark)
        if (place := header_place(rows, reading)) is not None:
            header_widths[mark] = len(rows[place])
    if header_widths:
        return max(header_widths, key=header_widths.__getitem__)
    possible = _DELIMITERS if reading.format != "TSV" else ""
    return next((mark for mark in possible if _parts_columns(lines, mark)), "\t")


def _r_delimiter(lines: list[str]) -> str:
    found = _R_HEADER.match("\n".join(lines[:2]))
    return found[1] or found[2] if found else ""


def _parts_columns(lines: list[str], delimiter: str) -> bool:
    """Whether the mark stands between cells in these lines, and is not their punctuation."""
    try:
        rows = [row for row in csv.reader(lines, delimiter=delimiter) if any(row)]
    except csv.Error:
        return False
    tight = sum(any(not cell.startswith(" ") for cell in row[1:]) for row in rows)
    widths = set(map(len, rows))
    return 2 * tight > len(rows) or (len(widths) == 1 and widths != {1})


def _is_plain_text(head: list[str], delimiter: str, reading: Reading) -> bool:
    """Whether these are only lines under a table's name, so that their quotes are text."""
    texts = [text.strip() for text in head if text.strip()]
    if delimiter != "\t" or reading.choices.columns or reading.choices.header:
        return False
    if reading.for_pairs or any("\t" in text for text in texts):
        are_turns = reading.choices.separator == "\t" and reading.format == "TSV"
        return are_turns and not _has_header_and_rows(head, "\t", reading)
    rows = [[text.strip('" ')] for text in texts]
    if not rows or header_place(rows, reading) is not None:
        return False
    # A program that writes cells quotes all those that hold a mark.
    bare = [text for text in texts if not text.startswith('"')]
    marks = '",' if reading.format == "CSV" else '"'
    is_quoted = len(bare) < len(texts) and not any(m in text for text in bare for m in marks)
    return not (is_quoted or is_unusual_header(rows, reading, f"{reading.name}, line 1"))


def _first_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(UserError):  # these few lines may end within a cell
        rows.extend(cells for _, cells in islice(_rows(lines, delimiter, ""), 2 * HEADER_ROWS))
    return rows


def _rows(lines: Iterable[str], delimiter: str, label: str) -> Rows:
    """Without empty rows, or spaces around a cell. A missing cell is empty."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    kept = (
        "" if n == 0 and _STATED_DELIMITER.fullmatch(line) else line for n, line in enumerate(lines)
    )
    # A space within its quotes tells the word "NA" from the missing cell, until cells are stripped.
    marked = (_QUOTED_MISSING.sub(r'"\1 "', line) if '"' in line else line for line in kept)
    rows = _tab_rows(marked) if delimiter == "\t" else _csv_rows(marked, delimiter, label)
    for number, cells in rows:
        if (joined := "".join(map(str.strip, cells))) and not _NO_ROW.fullmatch(joined):
            yield number, ["" if cell in _MISSING else cell.strip() for cell in cells]


def _csv_rows(lines: Iterator[str], delimiter: str, label: str) -> Rows:
    # Strict, or a quote that is never closed would swallow the rows after it.
    texts = (line.rstrip(" ") + "\n" for line in lines)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{label}, line {number}: not valid CSV ({error}); a cell that opens with a quote "
            "must end with one, and those inside it are doubled"
        ) from None


def _tab_rows(texts: Iterator[str]) -> Rows:
    """Some programs quote the cells of a TSV, and others write a quotation mark as it is."""
    lines: Iterator[tuple[int, str]] = enumerate(texts, 1)
    width = 2
    while numbered := next(lines, None):
        number, line = numbered
        cells = raw = [cell.strip() for cell in line.split("\t")]
        if '"' in line:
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


def _quoted_row(
    first: str, ahead: Iterator[tuple[int, str]], width: int
) -> tuple[list[str], int] | None:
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
    return cells, len(taken) - 1


def _unquote(cell: str) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell
