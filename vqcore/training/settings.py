"""Dataclass fields that carry their own help text and valid range."""

import math
import operator
from dataclasses import field, fields
from typing import Any

from vqcore.errors import UserError, option

_BOUNDS = {
    "low": (operator.ge, "at least"),
    "high": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}


def setting(default: Any, summary: str, choices: tuple[str, ...] = (), **bounds: float) -> Any:
    """`low` and `high` are inclusive bounds, `above` and `below` not. No number is negative."""
    if type(default) in (int, float) and "above" not in bounds:
        bounds.setdefault("low", 0)
    return field(default=default, metadata={"help": summary, "choices": choices, "bounds": bounds})


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(f"{option(name)} must be one of {', '.join(choices)}; got {value!r}")


def check_fields(settings: Any) -> None:
    """Refuse a value of the wrong type or out of its range."""
    for item in fields(settings):
        value, kind = getattr(settings, item.name), type(item.default)
        if type(value) not in ((int, float) if kind is float else (kind,)):
            raise UserError(f"{option(item.name)} must be of type {kind.__name__}, got {value!r}")
        if kind is float and not math.isfinite(value):
            raise UserError(f"{option(item.name)} must be finite, got {value}")
        if item.metadata["choices"]:
            check_choice(item.name, value, item.metadata["choices"])
        for name, bound in item.metadata["bounds"].items():
            holds, wording = _BOUNDS[name]
            if not holds(value, bound):
                raise UserError(f"{option(item.name)} must be {wording} {bound}, got {value}")
