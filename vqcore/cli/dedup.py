"""`vqcore dedup`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from vqcore.cli.cluster import Files, Key, print_result
from vqcore.cli.options import Device
from vqcore.cli.output import Json
from vqcore.cluster.dedup import dedup_files

_AGAINST = "--against"


class DedupCommand(TyperCommand):
    """Gives --against every file up to the next flag, as a shell's `train/*.npy` needs."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag == _AGAINST and words[-1] != _AGAINST:
                words.append(_AGAINST)
            words.append(word)
        return super().parse_args(ctx, words)


def dedup(
    files: Files,
    similarity: Annotated[
        float, typer.Option(help="The least cosine similarity of duplicates, such as 0.95.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for same_as.npy.")],
    against: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE...", help="Find each row's nearest duplicate in these instead."),
    ] = None,
    key: Key = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Find duplicate rows, in files of any size. If it is stopped, the same command goes on."""
    if figures := dedup_files(files, against or [], key, out, similarity, device):
        print_result(figures, "similarity", as_json)
