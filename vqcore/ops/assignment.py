"""The exact nearest codes."""

from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.ops.arguments import MAX_CODES, Array, integer_argument, tensor_argument
from vqcore.ops.codebooks import EUCLIDEAN, PreparedCodebook, search_operands
from vqcore.ops.extension import define_op, working_dtype
from vqcore.ops.validation import check_devices


class Nearest(NamedTuple):
    indices: Tensor
    distances: Tensor


def _fake(
    x: Tensor, codebook: Tensor, packed: Tensor | None = None, k: int | None = None, metric: int = 0
) -> tuple[Tensor, Tensor]:
    check_devices(x, codebook=codebook)
    shape = x.shape[:-1] if k is None else (*x.shape[:-1], k)
    real = working_dtype(x, codebook)
    return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=real)


_nearest = define_op("nearest(Tensor x, Tensor codebook) -> (Tensor, Tensor)", _fake)
search = define_op(
    "_search(Tensor x, Tensor codebook, Tensor? packed, int? k, int metric) -> (Tensor, Tensor)",
    _fake,
)


def nearest(
    x: Array,
    codebook: Array | PreparedCodebook,
    *,
    k: int | None = None,
    metric: str | None = None,
) -> Nearest:
    """The index of each row's nearest code, and its distance.

    `x` is (..., d) against a codebook (K, d), or (B, N, d) against (B, K, d). The index is that
    of a float64 brute force, ties to the lowest. A non-finite row gets -1 and NaN; a non-finite
    code is never chosen. Neither result carries a gradient.

    With `k`, both results gain a last axis of the k nearest codes, nearest first. `metric` is
    "euclidean" (squared), "cosine" (1 - the similarity) or "inner_product" (its negative). None
    means Euclidean, or what the codebook was prepared for.
    """
    x = tensor_argument(x, "x")
    codes, packed, number = search_operands(codebook, metric)
    if k is not None:
        k = integer_argument(k, "k", 1, codes.shape[-2] or 1 if codes.dim() > 1 else MAX_CODES)
    elif packed is None and number == EUCLIDEAN:
        return Nearest(*_nearest(x, codes))
    return Nearest(*search(x, codes, packed, k, number))


# For the profiler: the rows that the screen left with more than one code to refine.
ambiguous = define_op(
    "_ambiguous(Tensor x, Tensor codebook, int metric) -> Tensor",
    lambda x, codebook, metric: _fake(x, codebook)[0].bool(),
)
