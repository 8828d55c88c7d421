"""What `torch.onnx.export` and `torch.jit.trace` record in place of the fused kernels."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from vqcore.ops.assignment import nearest
from vqcore.ops.extension import is_transformed, without_autocast, working_dtype


def is_traced() -> bool:
    """Whether either of the two is recording."""
    return torch.jit.is_tracing() or is_exporting_onnx()


def records_ops() -> bool:
    """Whether a graph is being made, which can hold an op but no autograd.Function."""
    return (torch.compiler.is_compiling() and not is_transformed()) or torch.jit.is_tracing()


def is_exporting_onnx() -> bool:
    # In this order, a plain call never imports torch.onnx.
    is_recording = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return is_recording and _is_in_onnx_export()


def _is_in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


# The exporter falls back on Dynamo, which would answer False unless it is told to run the function.
# This is all that torch.compiler.assume_constant_result does, after a slow import.
_is_in_onnx_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_eager(tensor: Tensor) -> bool:
    """Whether `tensor` has values that Python may read or keep."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed():
        return False
    return type(tensor) is Tensor and not tensor.is_meta


def without_tracer_warnings() -> AbstractContextManager[None]:
    """For checks of shapes, which are not meant to become part of a trace."""
    return _quiet_tracer() if torch.jit.is_tracing() else nullcontext()


@contextmanager
def _quiet_tracer() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        yield


def known_shape(tensor: Tensor) -> tuple[int, ...]:
    """For a check. A trace would give each size as a tensor."""
    if not torch.jit.is_tracing():
        return tensor.shape
    with _quiet_tracer():
        return tuple(int(size) for size in tensor.shape)


def nearest_indices(rows: Tensor, codebook: Tensor, *, cosine: bool = False) -> Tensor:
    """Those of `nearest`. ONNX has no exact search, and gets a matrix product."""
    rows, codebook = rows.detach(), codebook.detach()
    if not is_exporting_onnx():
        return nearest(rows, codebook, metric="cosine" if cosine else None).indices
    dtype = working_dtype(rows, codebook)
    rows, codebook = rows.to(dtype), codebook.to(dtype)
    if cosine:
        rows, codebook = (torch.nn.functional.normalize(t, dim=-1) for t in (rows, codebook))
    usable = codebook.isfinite().all(-1, keepdim=True)
    # About the shortest code, a shared offset costs no precision, and nor does a stray code.
    lengths = codebook.square().sum(-1, keepdim=True).where(usable, torch.inf)
    shortest = lengths == lengths.amin(-2, keepdim=True)
    center = codebook.where(shortest, 0).sum(-2, keepdim=True) / shortest.sum(-2, keepdim=True)
    codebook = (codebook - center).where(usable, 0)
    half_norms = (codebook.square().sum(-1, keepdim=True) / 2).where(usable, torch.inf)
    with without_autocast(rows):
        scores = half_norms.transpose(-1, -2) - (rows - center) @ codebook.transpose(-1, -2)
    return scores.argmin(scores.ndim - 1).where(rows.isfinite().all(rows.ndim - 1), -1)
