"""The residual search: a chain of codebooks, each for what those before it left over."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vqcore.ops.arguments import integer_argument
from vqcore.ops.assignment import Nearest, search_in_blocks, whole_rows
from vqcore.ops.batching import mapped_first, register_vmap
from vqcore.ops.codebooks import EUCLIDEAN, PreparedCodebook, search_operands
from vqcore.ops.extension import define_op, working_dtype
from vqcore.ops.validation import check_devices
from vqcore.rows import Data, as_rows

MAX_BEAM = 1024  # as in csrc/common/quantize_params.h


def _fake(
    x: Tensor, codebooks: list[Tensor], packed: Tensor | None, metric: int, beam: int, decodes: bool
) -> tuple[Tensor, ...]:
    for codebook in codebooks:
        check_devices(x, codebooks=codebook)
    depth = sum(codebook.shape[0] if codebook.dim() == 3 else 1 for codebook in codebooks)
    each_stage, real = (*x.shape[:-1], depth), working_dtype(x, *codebooks)
    return (
        x.new_empty(each_stage, dtype=torch.int64),
        x.new_empty(x.shape[:-1], dtype=real),
        x.new_empty(each_stage if decodes else (0,), dtype=real),
        x.new_empty(x.shape if decodes else (0,), dtype=real),
    )


_search = define_op(
    "_residual_search(Tensor x, Tensor[] codebooks, Tensor? packed, int metric, int beam, "
    "bool decodes) -> (Tensor, Tensor, Tensor, Tensor)",
    _fake,
)


def _mapped(
    info: Any, axes: Any, x: Tensor, codebooks: list[Tensor], packed: Tensor | None, *options: Any
) -> tuple[Any, Any]:
    """Examples that share their codebooks are one call, and others a call each."""
    size, decoded_axis = info.batch_size, 0 if options[-1] else None
    x = mapped_first(x, axes[0], size)
    if all(axis is None for axis in axes[1]):
        return _search(x, codebooks, packed, *options), (0, 0, decoded_axis, decoded_axis)
    stacks = [mapped_first(*pair, size) for pair in zip(codebooks, axes[1], strict=True)]
    packs = [None] * size if packed is None else mapped_first(packed, axes[2], size)
    results = [
        _search(x[i], [stack[i] for stack in stacks], packs[i], *options) for i in range(size)
    ]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), 0


register_vmap("_residual_search", _mapped)


def residual_nearest(x: Data, codebooks: Data | PreparedCodebook, *, beam: int = 1) -> Nearest:
    """Each row's code in every stage, as `indices` (..., Q), and the squared norm of what is left.

    `x` is (..., d) and `codebooks` (Q, K, d), plain or prepared. With `beam=1` this equals a chain
    of `nearest` calls, each on `residual - code`. A wider beam keeps that many best partial sums
    from stage to stage, and never ends worse. Neither result carries a gradient.
    """
    if isinstance(codebooks, (list, tuple)):  # of stages, and not of chunks
        stages = [as_rows(stage, "codebooks") for stage in codebooks]
        if len(shapes := {tuple(stage.shape) for stage in stages}) != 1:
            raise ValueError(f"codebooks must have one shape (K, d), got {sorted(shapes)}")
        codebooks = torch.stack(stages)
    elif not isinstance(codebooks, PreparedCodebook):
        codebooks = as_rows(codebooks, "codebooks")
    codes, packed, metric = search_operands(codebooks, None)
    if codes.dim() != 3:
        raise ValueError(f"codebooks must have shape (Q, K, d), got {tuple(codes.shape)}")
    beam = integer_argument(beam, "beam", 1, MAX_BEAM)

    def find(rows: Tensor, _: object = None) -> tuple[Tensor, ...]:
        return _search(rows, [codes], packed, metric, beam, False)[:2]

    rows = whole_rows(x, codes)
    return search_in_blocks(x, codes, find, False) if rows is None else Nearest(*find(rows))


def residual_quantize(
    x: Tensor, codebooks: Sequence[Tensor], beam: int
) -> tuple[Tensor, Tensor, Tensor]:
    """For the modules, whose stages are separate tensors (K, d) of any sizes.

    Returns the indices, each stage's squared distance, and the codes summed in stage order.
    """
    indices, _, distances, quantized = _search(x, list(codebooks), None, EUCLIDEAN, beam, True)
    return indices, distances, quantized
