"""Several codebooks, each for what those before it left over."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vqcore.nn import _residual_search as fused
from vqcore.nn._gradients import rotated_through, straight_through
from vqcore.nn._indices import index_argument
from vqcore.nn._layout import QuantizerOutput, RowLayout, projections
from vqcore.nn._quantizer import unflattened, widened, without_masked
from vqcore.nn._read_only import read_only
from vqcore.nn._settings import check_share, checked_codes, checked_sizes
from vqcore.nn._utilization import Utilization, stacked
from vqcore.nn._vector_quantizer import VectorQuantizer
from vqcore.ops.arguments import integer_argument
from vqcore.ops.extension import is_transformed, working_dtype
from vqcore.ops.residual import MAX_BEAM
from vqcore.ops.tracing import is_eager, is_exporting_onnx, is_traced, known_shape
from vqcore.rows import Array, Data, as_tensor
from vqcore.rows.arrays import check_elements

# Far more than any codec has, and few enough modules to build in a moment.
MAX_QUANTIZERS = 4096


def _padded_stack(parts: list[Tensor], axis: int, fill: float) -> Tensor:
    """Stacks tensors whose sizes differ along the negative `axis`."""
    longest, after = max(part.shape[axis] for part in parts), (0, 0) * (-axis - 1)
    return torch.stack(
        [
            part
            if part.shape[axis] == longest
            else nn.functional.pad(part, (*after, 0, longest - part.shape[axis]), value=fill)
            for part in parts
        ]
    )


def _needs_gradient(rows: Tensor, codebooks: list[Tensor]) -> bool:
    if torch.jit.is_tracing():  # which checks its graph against one made without gradients
        return True
    unknown = torch.compiler.is_exporting() or is_transformed()  # the tensors at hand do not tell
    return torch.is_grad_enabled() and (unknown or any(t.requires_grad for t in (rows, *codebooks)))


class ResidualQuantizer(RowLayout):
    """A chain of `VectorQuantizer`s. Its output is the sum of their codes.

    Args:
        codebook_size: The number of codes of every stage, or a sequence with one for each.
        num_quantizers: The number of stages, Q.
        quantizer_dropout: In training, this share of the examples (the first axis) use only their
            first n stages, with n drawn evenly from 1 to Q.
        beam: In eval mode and in `encode`, keep this many partial sums from stage to stage.
        codebook_dim, rotation_trick, channels_first: Apply once, around all the stages.
        options: Those of `VectorQuantizer`, for each stage.
    """

    beam = 1  # for the pickles of vqcore 0.1.0

    def __init__(
        self,
        dim: int,
        codebook_size: int | Sequence[int],
        num_quantizers: int,
        *,
        quantizer_dropout: float = 0.0,
        beam: int = 1,
        codebook_dim: int | None = None,
        rotation_trick: bool = False,
        channels_first: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        num_quantizers = integer_argument(num_quantizers, "num_quantizers", 1, MAX_QUANTIZERS)
        one_size = np.ndim(codebook_size) == 0
        given: Any = [codebook_size] * num_quantizers if one_size else codebook_size
        if len(given) != num_quantizers:
            raise ValueError(
                f"codebook_size must be one size, or one for each of {num_quantizers} stages, "
                f"got {len(given)}"
            )
        each = [checked_sizes(dim, k, options.get("slices", 1), codebook_dim) for k in given]
        sizes, counts = each[0], tuple(stage.codebook_size for stage in each)
        check_elements((sum(counts), sizes.row_size), "the codebooks of all num_quantizers stages")
        check_share(quantizer_dropout, "quantizer_dropout")
        self._set_layout(sizes.dim, projections(sizes.dim, sizes.row_size), channels_first)
        self.codebook_size = counts[0] if one_size else counts
        self.slices, self.codebook_dim = sizes.slices, sizes.codebook_dim
        self.num_quantizers = num_quantizers
        self.quantizer_dropout = quantizer_dropout
        self.rotation_trick = rotation_trick

        later: dict[str, Any] = options
        if options.get("init", "kmeans") == "kmeans":
            later = options | {"init": "residual"}
        stages = [VectorQuantizer(sizes.row_size, counts[0], **options)]
        stages += [VectorQuantizer(sizes.row_size, count, **later) for count in counts[1:]]
        self.stages = nn.ModuleList(stages)
        self.beam = self._checked_beam(beam, stages)

    @property
    def codebook(self) -> Tensor:
        """A read-only copy of the stages' codebooks, stacked. NaN fills up the smaller ones."""
        codes = _padded_stack([stage.codebook for stage in self._first_stages()], -2, torch.nan)
        return read_only(codes) if is_eager(codes) else codes

    @codebook.setter
    def codebook(self, codes: Array | Sequence[Array]) -> None:
        self.set_codes(codes)

    @property
    def started(self) -> bool:
        """False while a stage's k-means start still waits for rows. They start in turn."""
        return all(stage.started for stage in self._first_stages())

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        num_quantizers: int | None = None,
        beam: int | None = None,
    ) -> QuantizerOutput:
        """As `VectorQuantizer`, with `indices` (..., Q) and the sum of the stages' losses.

        `num_quantizers` runs only the first stages, and `beam` stands in for the module's. A stage
        that an example dropped has index -1.
        """
        stages = self._first_stages(num_quantizers)
        rows, mask, shape = self._to_rows(x, mask, stages[0].codebook)
        if self.training or any(stage.training for stage in stages):
            if beam not in (None, 1):
                raise ValueError(f"beam={beam} needs eval mode, or encode(): training is greedy")
            total, indices, loss = self._chain(stages, rows, mask, shape)
        else:
            total, indices, loss = self._evaluate(stages, rows, mask, shape, beam)
        return QuantizerOutput(
            self._from_rows(total, mask, shape, x), unflattened(indices, shape), loss
        )

    @torch.no_grad()
    def encode(
        self,
        x: Data,
        mask: Array | None = None,
        *,
        num_quantizers: int | None = None,
        beam: int | None = None,
    ) -> Tensor:
        """The indices that `forward` gives in eval mode. Nothing changes, in any mode."""
        stages = self._first_stages(num_quantizers)
        residual, mask, shape = self._data_to_rows(x, mask, stages[0].codebook)
        beam = self._checked_beam(beam, stages)
        if codebooks := self._fused_codebooks(stages, residual, beam):
            return unflattened(fused.search(residual, mask, codebooks, beam)[0], shape)
        indices = []
        for stage in stages:
            indices.append(stage.encode(residual, mask))
            residual = residual - stage.decode(indices[-1], dtype=residual.dtype)
        return unflattened(torch.stack(indices, 1), shape)

    def decode(self, indices: Array, *, dtype: torch.dtype | None = None) -> Tensor:
        """The sum of the codes of the first n stages, for `indices` (..., n). -1 adds nothing."""
        flat, shape = self._index_rows(indices)
        pairs = zip(self._first_stages(), flat.unbind(1), strict=False)
        codes = [stage.decode(own, dtype=working_dtype(stage.codebook)) for stage, own in pairs]
        total = sum(codes, torch.zeros_like(codes[0]))
        return self._decoded(total, (flat >= 0).flatten(1).any(1), shape, dtype)

    def set_codes(self, codes: Array | Sequence[Array]) -> None:
        """Use a copy of `codes`: one codebook for each stage, stacked or in a sequence."""
        for stage, own in zip(self._first_stages(), self._each_stages_codes(codes), strict=True):
            stage.set_codes(own)

    @torch.no_grad()
    def refit(self, x: Data, *, mask: Array | None = None, **options: Any) -> None:
        """`VectorQuantizer.refit` on each stage in turn."""
        stages = self._first_stages()
        residual, mask, _ = self._data_to_rows(x, mask, stages[0].codebook)
        for stage in stages:
            stage.refit(residual, mask=mask, **options)
            residual = residual - stage.decode(stage.encode(residual, mask), dtype=residual.dtype)

    def usage(self) -> Tensor:
        """The stages' usage, stacked. Smaller ones are filled up with zeros."""
        return _padded_stack([stage.usage() for stage in self._first_stages()], -1, 0)

    def utilization(self, indices: Array | None = None) -> Utilization:
        """Each stage's live codes and perplexity, of `indices` or of its last training calls."""
        if indices is None:
            return stacked([stage.utilization() for stage in self._first_stages()])
        pairs = zip(self._first_stages(), self._index_rows(indices)[0].unbind(1), strict=False)
        return stacked([stage.utilization(chosen) for stage, chosen in pairs])

    # The two ways through the stages. Each gives the sum of the codes, the indices and the loss.

    def _chain(
        self, stages: list[VectorQuantizer], rows: Tensor, mask: Tensor | None, shape: torch.Size
    ) -> tuple[Tensor, Tensor, Tensor]:
        depths = self._draw_depths(shape, len(stages), rows.device)
        residual, total, indices, losses = rows, torch.zeros_like(rows), [], []
        for number, stage in enumerate(stages):
            kept = mask
            if depths is not None:
                kept = depths > number if mask is None else mask & (depths > number)
            codes, chosen, loss = stage(residual, kept)
            residual, total = residual - codes.detach(), total + codes.detach()
            indices.append(chosen)
            losses.append(loss)
        return self._with_gradient(total, rows), torch.stack(indices, 1), torch.stack(losses).sum()

    def _evaluate(
        self,
        stages: list[VectorQuantizer],
        rows: Tensor,
        mask: Tensor | None,
        shape: torch.Size,
        beam: int | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        beam = self._checked_beam(beam, stages)
        codebooks = self._fused_codebooks(stages, rows, beam)
        needs_gradient = _needs_gradient(rows, codebooks)
        if not codebooks or (needs_gradient and beam == 1):
            return self._chain(stages, rows, mask, shape)
        indices, distances, total = fused.search(rows, mask, codebooks, beam)
        if not needs_gradient:
            return total, indices, fused.loss_value(stages, rows, mask, distances)
        loss = fused.differentiable_loss(stages, rows, mask, indices)
        return self._with_gradient(total, rows), indices, loss

    def _fused_codebooks(
        self, stages: list[VectorQuantizer], rows: Tensor, beam: int
    ) -> list[Tensor]:
        """The codebooks for one kernel call, or none if the stages must be called in turn."""
        if beam == 1 and (is_traced() or not all(stage.is_plain_search() for stage in stages)):
            return []
        codebooks = [stage.codes_in_use() for stage in stages]
        # The stages keep the residual in the rows' dtype, and the kernel in the wider of the two.
        return [] if beam == 1 and codebooks[0].dtype == torch.float64 != rows.dtype else codebooks

    def _with_gradient(self, total: Tensor, rows: Tensor) -> Tensor:
        return (rotated_through if self.rotation_trick else straight_through)(total, rows)

    def _draw_depths(self, shape: torch.Size, count: int, device: torch.device) -> Tensor | None:
        """How many of `count` stages each row uses."""
        if not self.training or self.quantizer_dropout == 0:
            return None
        each = shape[:1] + (1,) * (len(shape) - 1)
        drawn = torch.randint(1, count + 1, each, device=device)
        drops = torch.rand(each, device=device) < self.quantizer_dropout
        return drawn.where(drops, count).expand(shape).reshape(-1)

    # What a caller passed.

    def _first_stages(self, count: int | None = None) -> list[VectorQuantizer]:
        stages: list[Any] = list(self.stages)
        if count is None:
            return stages
        return stages[: integer_argument(count, "num_quantizers", 1, len(stages))]

    def _checked_beam(self, beam: int | None, stages: list[VectorQuantizer]) -> int:
        beam = integer_argument(self.beam if beam is None else beam, "beam", 1, MAX_BEAM)
        if beam > 1 and any(stage.cosine for stage in stages):
            raise ValueError(f"beam={beam} cannot be combined with cosine=True")
        if beam > 1 and is_exporting_onnx():
            raise ValueError(f"beam={beam} has no ONNX form: set beam to 1, or use torch.export")
        return beam

    def _to_rows(
        self, x: Tensor, mask: Tensor | None, codebook: Tensor | None
    ) -> tuple[Tensor, Tensor | None, torch.Size]:
        """In half precision, the later residuals would be mostly rounding."""
        rows, mask, shape = super()._to_rows(x, mask, codebook)
        return without_masked(widened(rows), mask), mask, shape

    def _index_rows(self, given: Array) -> tuple[Tensor, torch.Size]:
        """(N, n) or (N, n, slices), and the shape that N stands for."""
        indices = index_argument(given, self._first_stages()[0].rows_needed.device)
        axis = indices.ndim - (2 if self.slices > 1 else 1)
        if axis < 0 or not 1 <= known_shape(indices)[axis] <= self.num_quantizers:
            raise ValueError(
                f"indices must have from 1 to {self.num_quantizers} stages, "
                f"got shape {tuple(indices.shape)}"
            )
        return indices.reshape(-1, *indices.shape[axis:]), indices.shape[:axis]

    def _each_stages_codes(self, codes: Array | Sequence[Array]) -> list[Tensor]:
        """All are checked before any is used. The filling that `codebook` adds is dropped."""
        stages = self._first_stages()
        if not isinstance(codes, (list, tuple)):
            codes = list(torch.atleast_1d(as_tensor(codes, "codes")))
        if len(codes) != len(stages):
            raise ValueError(f"codes must hold {len(stages)} codebooks, got {len(codes)}")
        checked = []
        for stage, given in zip(stages, codes, strict=True):
            own = as_tensor(given, "codes")
            if own.dim() > 1 and own[..., stage.codebook_size :, :].isnan().all():
                own = own[..., : stage.codebook_size, :]
            checked.append(checked_codes(own, stage.codebook))
        return checked

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Takes the key `codebook` as a `VectorQuantizer` does. The stages load after this."""
        if prefix + "codebook" in state_dict:
            for number, own in enumerate(
                self._each_stages_codes(state_dict.pop(prefix + "codebook"))
            ):
                state_dict.setdefault(f"{prefix}stages.{number}.codebook", own)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
