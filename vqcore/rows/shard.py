"""One .npy or .safetensors file of rows: where they lie in it, and a way to map some of them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from vqcore.errors import UserError, option
from vqcore.ops.arguments import MAX_DIM
from vqcore.ops.k_means.inputs import as_tensor

SUFFIXES = (".npy", ".safetensors")

_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_SAFETENSORS_DTYPES = {
    "BOOL": "?",
    "BF16": "<u2",  # which NumPy lacks
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class Shard:
    path: Path
    shape: tuple[int, ...]
    stored: np.dtype[Any]
    offset: int  # in bytes
    order: Literal["C", "F"] = "C"
    is_bfloat16: bool = False

    def read(self, start: int, stop: int) -> Tensor:
        """The rows stay in memory only while the result lives, and only those that are touched."""
        if self.order == "F":
            return as_tensor(
                np.memmap(self.path, self.stored, "r", self.offset, self.shape, "F")[start:stop]
            )
        offset = self.offset + start * self.shape[1] * self.stored.itemsize
        rows = as_tensor(
            np.memmap(self.path, self.stored, "r", offset, (stop - start, self.shape[1]))
        )
        return rows.view(torch.bfloat16) if self.is_bfloat16 else rows


def open_shard(path: Path, key: str | None) -> Shard:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if suffix not in SUFFIXES:
            raise UserError(f"{path} is neither a .npy nor a .safetensors file")
        try:
            shard = _open_npy(path, file) if suffix == ".npy" else _open_tensors(path, file, key)
        except (UserError, OSError):
            raise
        except Exception as error:  # a damaged header can fail in any way
            raise UserError(
                f"{path} is not a {suffix} file, or is cut short before row 0 ({error})"
            ) from None
    _check(shard)
    return shard


def _open_npy(path: Path, file: IO[bytes]) -> Shard:
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    return Shard(path, shape, dtype, file.tell(), "F" if is_fortran else "C")


def _open_tensors(path: Path, file: IO[bytes], key: str | None) -> Shard:
    # The safetensors package would refuse a file that is cut short without saying where.
    length = int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError("its header is too long")
    tensors = json.loads(file.read(length))
    tensors.pop("__metadata__", None)
    tables = [name for name, tensor in tensors.items() if len(tensor["shape"]) == 2]
    if key is None and (len(tables) == 1 or len(tensors) == 1):
        key = next(iter(tables or tensors))
    if key not in tensors:
        names = ", ".join(sorted(tensors)[:8] + ["..."] * (len(tensors) > 8)) or "no tensor"
        advice = f"choose with {option('key')}" if key is None else f"there is no {key}"
        raise UserError(f"{path} holds {names}: {advice}")
    dtype, shape = tensors[key]["dtype"], tuple(map(int, tensors[key]["shape"]))
    if dtype not in _SAFETENSORS_DTYPES:
        raise _uncastable(path, dtype)
    offset = 8 + length + int(tensors[key]["data_offsets"][0])
    if min((offset, *shape)) < 0:
        raise ValueError("its header has a negative size")
    return Shard(path, shape, np.dtype(_SAFETENSORS_DTYPES[dtype]), offset, "C", dtype == "BF16")


def _uncastable(path: Path, dtype: object) -> UserError:
    return UserError(f"{path} holds {dtype} from row 0 on, which cannot be cast to floating point")


def _check(shard: Shard) -> None:
    path, shape, stored = shard.path, shard.shape, shard.stored
    if stored.kind not in "biuf" or stored.itemsize > 8:
        raise _uncastable(path, stored)
    if len(shape) != 2 or shape[0] < 0 or not 1 <= shape[1] <= MAX_DIM:
        raise UserError(f"{path} must have shape (rows, d) with d from 1 to {MAX_DIM}, got {shape}")
    values = max(path.stat().st_size - shard.offset, 0) // stored.itemsize
    if values < shape[0] * shape[1]:
        by_columns = max(values - shape[0] * (shape[1] - 1), 0)
        whole_rows = values // shape[1] if shard.order == "C" else by_columns
        raise UserError(f"{path} is cut short at row {whole_rows} of its {shape[0]}")
