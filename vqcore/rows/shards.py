"""Many files of rows as one table."""

import re
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from pathlib import Path

import torch

from vqcore.errors import UserError
from vqcore.rows.shard import SUFFIXES, open_shard
from vqcore.rows.source import Layout, Rows


class Shards:
    """Making one reads the headers only. A folder stands for the shards in it."""

    def __init__(self, paths: Sequence[Path], key: str | None) -> None:
        self.files = [open_shard(path, key) for path in _in_natural_order(paths)]
        first = self.files[0]
        for shard in self.files:
            if shard.dim != first.dim:
                raise UserError(
                    f"{shard.path} has rows of size {shard.dim} from row 0 on, but "
                    f"{first.path} has rows of size {first.dim}"
                )
        *self.first_rows, self.count = accumulate(map(len, self.files), initial=0)
        self.dim = first.dim

    def rows(self, span: range, device: torch.device) -> Rows:
        """Those of the table's rows, in the narrowest floating type that serves every file."""
        dtypes = [shard.floating_dtype for shard in self.files if len(shard)] or [torch.float32]
        parts = [
            shard.part(slice(max(span.start - first, 0), span.stop - first))
            for shard, first in zip(self.files, self.first_rows, strict=True)
            if first < span.stop
        ]
        layout = Layout(self.dim, reduce(torch.promote_types, dtypes), device)
        return Rows([part for part in parts if len(part)], len(span), layout)


def _in_natural_order(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if path.is_dir():
            visible = (file for file in path.iterdir() if not file.name.startswith("."))
            found = [file for file in visible if file.suffix.lower() in SUFFIXES]
            if not found:
                raise UserError(f"{path} has no .npy or .safetensors file")
        for file in found:
            if files.setdefault(file.resolve(), file) is not file:
                raise UserError(f"{file} is given twice")
    return sorted(files.values(), key=_natural_key)


def _natural_key(path: Path) -> tuple[list[str | int], str]:
    """Stored labels follow this order. natsort's differs from it on names with accents."""
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], str(path)
