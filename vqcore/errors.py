"""The one exception that the command line prints as a single line, and how it names a setting."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_names_flags = ContextVar("names_flags", default=False)


class UserError(ValueError):
    """A mistake in what the user gave: a file, a setting, a run folder."""


def option(name: str, value: str | None = None) -> str:
    """A setting as the user would write it: `beam_size` in Python, `--beam-size` in a command."""
    if _names_flags.get():
        flag = "--" + name.replace("_", "-")
        return flag if value is None else f"{flag} {value}"
    return name if value is None else f"{name}={value!r}"


@contextmanager
def naming_flags() -> Iterator[None]:
    """The command line runs inside this."""
    token = _names_flags.set(True)
    try:
        yield
    finally:
        _names_flags.reset(token)
