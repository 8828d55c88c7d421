"""Many files of rows as one table, of which each rank takes a part."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vqcore.cluster.shard import SUFFIXES, Shard, open_shard
from vqcore.errors import UserError
from vqcore.ops.k_means.chunks import Layout
from vqcore.ops.k_means.inputs import floating_dtype
from vqcore.ops.k_means.problem import block_rows
from vqcore.ops.ranks import Ranks
from vqcore.ops.validation import find_bad_rows
from vqcore.progress import Progress
from vqcore.training.parallel import own_part

_CHECKED_ELEMENTS = 2**23  # at a time

Piece = tuple[Shard, int, int]  # and its first and last rows, the last not included


class Shards:
    def __init__(self, paths: Sequence[Path], key: str | None) -> None:
        self._shards = [open_shard(path, key) for path in _in_natural_order(paths)]
        first = self._shards[0]
        self.dim = first.shape[1]
        for shard in self._shards:
            if shard.shape[1] != self.dim:
                raise UserError(
                    f"{shard.path} has rows of size {shard.shape[1]} from row 0 on, but "
                    f"{first.path} has rows of size {self.dim}"
                )
        self._starts = list(accumulate((shard.shape[0] for shard in self._shards), initial=0))
        self.count = self._starts[-1]

    def describe(self) -> list[dict[str, Any]]:
        """Which rows came from which file."""
        return [
            {"file": str(shard.path), "first_row": start, "rows": shard.shape[0]}
            for shard, start in zip(self._shards, self._starts, strict=False)
        ]

    def check_values(self, ranks: Ranks, progress: Progress) -> str:
        """Reads every row. Returns a digest of them, which is the same for any number of ranks."""
        pieces = self._pieces(range(self.count), max(_CHECKED_ELEMENTS // self.dim, 1))
        with ranks.together():
            own = [_checksum(*piece) for piece in progress.track("check", own_part(pieces, ranks))]
        checksums = [checksum for of_rank in ranks.gather(own) for checksum in of_rank]
        return hashlib.sha256(repr((self.dim, checksums)).encode()).hexdigest()

    def own_rows(self, k: int, ranks: Ranks, device: torch.device) -> "_Rows":
        dtypes = (floating_dtype(shard.read(0, 1)) for shard in self._shards if shard.shape[0])
        layout = Layout(1, self.dim, reduce(torch.promote_types, dtypes), device)
        pieces = self._pieces(own_part(range(self.count), ranks), block_rows(layout, k))
        return _Rows(pieces, layout)

    def _pieces(self, rows: range, longest: int) -> list[Piece]:
        pieces = []
        for shard, (first, last) in zip(self._shards, pairwise(self._starts), strict=True):
            start, stop = max(rows.start, first) - first, min(rows.stop, last) - first
            parts = max(-((stop - start) // -longest), 0)
            ends = [start + (stop - start) * part // max(parts, 1) for part in range(parts + 1)]
            pieces += [(shard, *span) for span in pairwise(ends)]
        return pieces


@dataclass
class _Rows:
    pieces: list[Piece]
    layout: Layout

    def __iter__(self) -> Iterator[Tensor]:
        for shard, start, stop in self.pieces:
            rows = shard.read(start, stop).to(self.layout.device)
            yield rows if floating_dtype(rows) == self.layout.dtype else rows.to(self.layout.dtype)


def _checksum(shard: Shard, start: int, stop: int) -> int:
    rows = shard.read(start, stop).contiguous()
    if found := find_bad_rows(rows):
        raise UserError(f"row {start + int(found[0].nonzero()[0])} of {shard.path} {found[1]}")
    return zlib.crc32(rows.view(-1).view(torch.uint8).numpy().data)


def _in_natural_order(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the shards in it."""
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
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], str(path)
