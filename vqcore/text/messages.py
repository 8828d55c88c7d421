"""The text in a cell that holds a list of chat messages."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vqcore.text.columns import SPEAKER_NAMES, TEXT_NAMES
from vqcore.text.report import Notes
from vqcore.text.tables import cell_text

_NOT_SPEAKERS = ("system", "developer", "tool", "function", "function_call", "observation")
_LIST_OF_TURNS = re.compile(r"""\[\s*(?:[{"'].*)?\]""", re.DOTALL)
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


def as_list(cell: Any) -> list | tuple | None:
    """In a CSV a list is written as JSON or, by pandas, as Python."""
    if isinstance(cell, str) and _LIST_OF_TURNS.fullmatch(cell):
        for parse in json.loads, _parse_python:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell)
                break
    return cell if isinstance(cell, list | tuple) else None


def message_texts(messages: Iterable[Any], notes: Notes) -> list[str]:
    turns = []
    for message in messages:
        speaker = None
        if isinstance(message, dict):
            fields = {str(k).lower(): value for k, value in message.items() if value is not None}
            speaker = next((fields[name] for name in SPEAKER_NAMES if name in fields), None)
            message = next((fields[n] for n in (*TEXT_NAMES, "value") if n in fields), None)
        turns += message_text(speaker, message, notes)
    return turns


def message_text(speaker: Any, content: Any, notes: Notes) -> list[str]:
    """The one turn that a message is, or none."""
    role = unicodedata.normalize("NFKC", cell_text(speaker)).lower().rstrip(".:")
    if role in _NOT_SPEAKERS:
        notes.dropped["system_messages"] += 1
        return []
    if isinstance(content, list):  # [{"type": "text", "text": "..."}, ...]
        pieces = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = " ".join(map(cell_text, pieces))
    text = cell_text(content)
    notes.dropped["empty"] += not text
    return [text] if text else []


def _parse_python(text: str) -> Any:
    """NumPy prints an array without commas, and Python would join its strings into one."""
    return ast.literal_eval(_ITEM_END.sub(lambda end: end[1] + ("," if end[2] else ""), text))
