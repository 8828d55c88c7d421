"""Indices that a caller gives back to a quantizer."""

import torch
from torch import Tensor

from vqcore.ops.arguments import MAX_INT64
from vqcore.ops.indices import checked_indices
from vqcore.ops.tracing import is_exporting_onnx
from vqcore.rows import Array, as_tensor
from vqcore.rows.arrays import check_readable


def index_argument(value: Array, device: torch.device | None = None) -> Tensor:
    """As int64. An array goes to `device`."""
    if not isinstance(value, Array):
        raise TypeError(
            f"indices must be integers in a tensor or an array, got {type(value).__name__}"
        )
    indices = as_tensor(value, "indices")
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"indices must be integers, got {value.dtype}")
    if not torch.jit.is_tracing():
        check_readable(indices, "indices")
    signed = indices.long()
    if indices.dtype == torch.uint64:  # the largest must not pass for -1
        signed = signed.where(signed >= 0, MAX_INT64)
    return signed if isinstance(value, Tensor) else signed.to(device)


def in_range(indices: Tensor, codebook_size: int) -> Tensor:
    """`indices`, or an IndexError. An ONNX graph cannot raise one."""
    return indices if is_exporting_onnx() else checked_indices(indices, codebook_size)
