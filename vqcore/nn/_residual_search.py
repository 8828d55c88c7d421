"""All the stages of a residual quantizer in one kernel call, for when none of them learns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vqcore.nn._vector_quantizer import VectorQuantizer
from vqcore.ops.extension import working_dtype
from vqcore.ops.residual import residual_quantize
from vqcore.ops.tracing import known_shape


def search(
    rows: Tensor, mask: Tensor | None, codebooks: list[Tensor], beam: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The indices and squared distances, (N, Q) or (N, Q, slices), and the sum of the codes."""
    if codebooks[0].dim() == 3:
        parts = [
            search(part, mask, [codebook[number] for codebook in codebooks], beam)
            for number, part in enumerate(rows.chunk(known_shape(codebooks[0])[0], 1))
        ]
        chosen, left, sums = zip(*parts, strict=True)
        return torch.stack(chosen, 2), torch.stack(left, 2), torch.cat(sums, 1)
    indices, distances, total = residual_quantize(rows, codebooks, beam)
    if mask is None:
        return indices, distances, total
    kept = mask.unsqueeze(1)
    return indices.where(kept, -1), distances.where(kept, 0), total.where(kept, 0)


def _elements(rows: Tensor, mask: Tensor | None) -> Any:
    if mask is None and not torch.jit.is_tracing():
        return torch.sym_max(rows.numel(), 1)
    kept = torch.ones_like(rows[:, 0], dtype=torch.bool) if mask is None else mask
    return (kept.sum() * rows.shape[1]).clamp_min(1)


def loss_value(
    stages: Sequence[VectorQuantizer], rows: Tensor, mask: Tensor | None, distances: Tensor
) -> Tensor:
    """The sum of the stages' losses, without a gradient."""
    weights = [stage.commitment_weight + (stage.update == "gradient") for stage in stages]
    if all(weight == weights[0] for weight in weights):
        total = distances.sum(dtype=torch.float64) * weights[0]
    else:
        pairs = zip(distances.unbind(1), weights, strict=True)
        total = torch.stack([part.sum(dtype=torch.float64) * w for part, w in pairs]).sum()
    return (total / _elements(rows, mask)).to(distances.dtype)


def differentiable_loss(
    stages: Sequence[VectorQuantizer], rows: Tensor, mask: Tensor | None, indices: Tensor
) -> Tensor:
    """The same, with the gradients that the stages would give had they chosen `indices`."""
    residual, losses = rows, []
    for stage, chosen in zip(stages, indices.unbind(1), strict=True):
        codes = stage.decode(chosen, dtype=working_dtype(rows, stage.codebook))
        if stage.update == "gradient":
            losses.append((residual.detach() - codes).square().sum())
        residual = residual - codes.detach()
        losses.append(residual.square().sum() * stage.commitment_weight)
    return torch.stack(losses).sum() / _elements(rows, mask)
