"""What a cell of a table holds."""

import ast
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")

_NAME = re.compile(r"[^\W\d][\w.:/()#%-]*(?: [\w/()#%-]+){0,2}(?<![.:])")
_LIST = re.compile(r"""\[\s*(?:[{"'].*)?\]""", re.DOTALL)
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")
# pandas turns whole numbers with a gap into floats, and Reddit marks a parent's id with its kind.
_AROUND_ID = re.compile(r"^t\d_|(?<=\d)[.,]0+$")


def cell_text(cell: Any) -> str:
    """Empty for a null, for the NaN that pandas writes in its place, and for what is no text."""
    if isinstance(cell, str):
        return cell.strip()
    is_number = type(cell) in (int, Decimal) or (isinstance(cell, float) and math.isfinite(cell))
    return str(cell) if is_number else ""


def cell_id(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return _AROUND_ID.sub("", cell_text(cell))


def as_list(cell: Any) -> list | tuple | None:
    """In a CSV a list is written as JSON or, by pandas, as Python."""
    if isinstance(cell, str) and cell.startswith("[") and _LIST.fullmatch(cell):
        for parse in json.loads, _parse_python:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    return cell if isinstance(cell, list | tuple) else None


def message_text(cell: Any) -> str:
    """The text of one message, which may come in pieces: ["a ", {"type": "bold", "text": "b"}]."""
    if (pieces := as_list(cell)) is None:
        return cell_text(cell)
    kinds = {piece.get("type") if isinstance(piece, dict) else "bare" for piece in pieces}
    texts = (piece.get("text") if isinstance(piece, dict) else piece for piece in pieces)
    # Runs of a style bring their own spaces. The parts of a chat model's message do not.
    space = "" if len(kinds) > 1 and kinds & {"bare", "plain"} else " "
    return space.join(text for text in texts if isinstance(text, str)).strip()


def is_in_pieces(listed: Iterable[Any]) -> bool:
    """Whether a list is one message, and not several."""
    return any(
        isinstance(piece, dict) and piece.keys() <= {"type", "text", "href"} and "type" in piece
        for piece in listed
    )


def are_names(cells: Iterable[str]) -> bool:
    return all(_NAME.fullmatch(cell) for cell in cells if cell)


def is_running_text(cells: Iterable[Any]) -> bool:
    texts = [text for text in map(cell_text, cells) if text]
    phrases = sum(len(text.split()) > 1 and any(map(str.isalpha, text)) for text in texts)
    return 2 * phrases > len(texts)


def are_numbers(cells: Iterable[Any]) -> bool:
    texts = [text for text in map(cell_text, cells) if text]
    return bool(texts) and all(map(NUMBER.fullmatch, texts))


def are_labels(cells: Iterable[Any]) -> bool:
    """Whether a column holds a few names again and again, as one of speakers or classes does."""
    texts = [text for text in map(cell_text, cells) if text]
    return bool(texts) and are_names(texts) and 4 * len(set(texts)) <= len(texts)


def _parse_python(text: str) -> Any:
    """NumPy prints an array without commas, and Python would join its strings into one."""
    return ast.literal_eval(_ITEM_END.sub(lambda end: end[1] + ("," if end[2] else ""), text))
