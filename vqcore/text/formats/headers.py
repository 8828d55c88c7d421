"""Which row of a CSV or TSV file is its header."""

from vqcore.text.choices import UnclearData, switch
from vqcore.text.formats.cells import are_names, are_numbers
from vqcore.text.formats.columns import count_known, find_layout
from vqcore.text.formats.records import Reading

HEADER_ROWS = 10  # searched for the header, which may have a title above it


def header_place(rows: list[list[str]], reading: Reading) -> int | None:
    """Of a header that has usual or chosen names, or those that pandas and R make up."""
    if rows and is_numbering(rows[0]) and not all(map(are_numbers, rows[1:])):
        return 0
    scores = []
    for place, cells in enumerate(rows[:HEADER_ROWS]):
        known = count_known(cells, reading.choices)
        # One usual name may be a label in a row of data.
        if known > 1 or (known and are_names(cells) and names_columns(cells, reading)):
            scores.append((known, row_width(cells), -place))
    return -max(scores)[2] if scores else None


def names_columns(header: list[str], reading: Reading) -> bool:
    """Whether either model would find its columns under this header."""
    for for_pairs in False, True:
        try:
            if find_layout(column_names(header), Reading("", reading.choices, for_pairs), ""):
                return True
        except UnclearData:
            return True
    return False


def is_unusual_header(rows: list[list[str]], reading: Reading, place: str) -> bool:
    """Whether the first row is a header, although none of its names is known."""
    if reading.choices.header is not None:
        return reading.choices.header
    first, others = rows[0][: row_width(rows[0])], rows[1:]
    if not are_names(first):
        return False
    if any(are_numbers(row[n] for row in others if n < len(row)) for n in range(len(first))):
        return True
    is_pair = reading.for_pairs and len(first) == 2
    if len(first) > 1 and not (is_pair or reading.choices.columns):
        return True  # either way the command stops, and then it lists these names
    if not others:
        return len(first) > 1 and reading.format != "TSV"
    is_phrase = any(cell.count(" ") > (len(first) > 1) for cell in first)
    if is_phrase or 2 * sum(map(are_names, others)) >= len(others):
        return False
    raise UnclearData(
        f"{place}: {', '.join(map(repr, first))} may be a header or a row of data: give "
        f"{switch('header', True)} or {switch('header', False)}"
    )


def is_numbering(cells: list[str]) -> bool:
    numbers = cells[1:] if cells[:1] == [""] else cells
    places = range(len(numbers))
    of_pandas, of_r = [str(n) for n in places], [f"V{n + 1}" for n in places]
    return bool(numbers) and numbers in (of_pandas, of_r, ["x"])


def row_width(cells: list[str]) -> int:
    """Without the empty cells at the end, which spreadsheets add."""
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def column_names(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = str(number) if cell and is_numbering(header) else cell or f"unnamed: {number}"
        names[f"{name} ({number})" if name in names else name] = None
    return list(names)
