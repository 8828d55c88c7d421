"""The `vqcore` command."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

import vqcore
from vqcore.cli import dialogue, reproduce, sentences
from vqcore.cli.bench import bench
from vqcore.cli.check import check
from vqcore.cli.cluster import cluster
from vqcore.cli.dedup import DedupCommand, dedup
from vqcore.cli.output import Json, print_figures, printable
from vqcore.errors import UserError, is_out_of_memory, naming_flags

# Newer typers bring their own copy of click, so its exceptions have no one place to import from.
_ClickException = next(c for c in typer.BadParameter.__mro__ if c.__name__ == "ClickException")

app = typer.Typer(
    help="Exact, fused vector quantization and k-means for PyTorch.",
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(sentences.app, name="sentences")
app.add_typer(dialogue.app, name="dialogue")
app.add_typer(reproduce.app, name="reproduce")
app.command()(cluster)
app.command(cls=DedupCommand)(dedup)
app.command()(bench)
app.command()(check)


@app.command()
def info(as_json: Json = False) -> None:
    """Show the versions, the instruction set in use and the CUDA architectures built."""
    print_figures(vqcore.build_info(), as_json)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Whatever the user can put right is one line."""
    command = typer.main.get_command(app)
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with naming_flags(), _one_line_warnings(), command.make_context("vqcore", words) as context:
            command.invoke(context)
            sys.stdout.flush()
    except typer.Exit as stop:
        return stop.exit_code
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except BrokenPipeError:
        # Python flushes standard output again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail("the output pipe was closed", 141)
    except UserError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        if is_out_of_memory(error):
            return _fail("out of memory")
        if not isinstance(error, _ClickException):
            raise
        return _fail(error.format_message(), 2)  # type: ignore[attr-defined]
    return 0


def _fail(message: str, status: int = 1) -> int:
    if message:  # a bare command has printed its help instead
        _say(message)
    return status


def _say(message: object) -> None:
    print(f"vqcore: {printable(str(message))}", file=sys.stderr)


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage())


@contextmanager
def _one_line_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("vqcore"), _LineHandler()
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(message)
            yield
    finally:
        logger.removeHandler(handler)
