"""Data that a program holds: a list, an array, a data frame or the like."""

import math
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

# A path, the name of a built-in corpus, or the items themselves.
Data = str | os.PathLike | Iterable[Any]


def is_path(data: Data) -> bool:
    return isinstance(data, str | os.PathLike)


def label_of(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the list"


def as_items(data: Any) -> list[Any]:
    """Strings, tuples and dicts, and None for a missing one."""
    if hasattr(data, "columns") and hasattr(data, "to_dict"):  # it would iterate over its header
        index = getattr(getattr(data, "index", None), "names", ())
        named = [name for name in index if name is not None and name not in data.columns]
        data = (data.reset_index(named) if named else data).to_dict("records")
    if not isinstance(data, Iterable) or isinstance(data, bytes | Mapping | Set):
        raise TypeError(f"data must be a path, or a list of strings or of pairs, got {type(data)}")
    items = [_plain(item) for item in data]
    for number, item in enumerate(items):
        if not (item is None or isinstance(item, str | list | tuple | Mapping)):
            raise TypeError(f"data[{number}] must be a string, a pair or a dict, got {item!r}")
    return [tuple(item) if isinstance(item, list) else item for item in items]


def _plain(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {name: _without_array(cell) for name, cell in item.items()}
    item = _without_array(item)
    is_missing = type(item).__name__ == "NAType" or (isinstance(item, float) and math.isnan(item))
    return None if is_missing else item


def _without_array(cell: Any) -> Any:
    return cell.tolist() if hasattr(cell, "tolist") else cell
