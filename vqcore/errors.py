"""The exceptions that the command line prints as a single line, and how they name a setting."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_names_flags = ContextVar("names_flags", default=False)


class UserError(ValueError):
    """A mistake in what the user gave: a file, a setting, a run folder."""


class OutOfMemory(UserError, torch.OutOfMemoryError, MemoryError):
    """It says what to lower, and is still caught where the error behind it would be."""


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain RuntimeError."""
    signs = "can't allocate memory", "std::bad_alloc"
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def is_out_of_room(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@contextmanager
def naming_file(name: object) -> Iterator[None]:
    """The system names a file that cannot be opened, but not one that has no room to grow."""
    try:
        yield
    except OSError as error:
        if is_out_of_room(error) and error.filename is None:
            error.filename = str(name)
        raise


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
