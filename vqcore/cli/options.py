"""The arguments that the commands of both text models take."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from vqcore.errors import UserError
from vqcore.text.files import decode_lines, read_file_lines, read_limited

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A trained run folder.")]
Input = Annotated[
    str, typer.Argument(metavar="[FILE]", help="Standard input if left out.", show_default=False)
]
Out = Annotated[Path | None, typer.Option(help="The run folder; needed unless --dry-run.")]
Split = Annotated[str, typer.Option(help="test or valid.")]
Encoding = Annotated[str, typer.Option(help="Of the input, such as cp1252 or utf-16.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto: CUDA where there is one.")]
Precision = Annotated[
    str, typer.Option(help="float32, or auto: bfloat16 where the hardware has it.")
]
CheckpointSeconds = Annotated[float, typer.Option(help="Time between checkpoints within an epoch.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only say what is read; train and write nothing.")
]
TextColumn = Annotated[
    str | None, typer.Option(help="A table's column of text, by name or by number from 1.")
]
SplitSentences = Annotated[
    bool,
    typer.Option("--split-sentences", help="Split paragraphs and wrapped lines into sentences."),
]


def check_json_has_dry_run(as_json: bool, dry_run: bool) -> None:
    if as_json and not dry_run:
        raise UserError("--json goes with --dry-run")


def read_input(file: str, encoding: str) -> list[str]:
    if file != "-":
        return read_file_lines(Path(file), encoding)
    label = "standard input"
    return decode_lines(read_limited(sys.stdin.buffer, label), label, encoding)
