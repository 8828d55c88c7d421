"""A codebook as a layer."""

from typing import Literal

from torch import Tensor

from vqcore.nn._codebook import Codebook
from vqcore.nn._gradients import rotated_through
from vqcore.nn._layout import QuantizerOutput, RowLayout, projections
from vqcore.nn._quantizer import without_masked
from vqcore.nn._settings import check_weight, checked_sizes


# It is a Codebook rather than holding one, so that each tensor's path is its key in the
# state_dict, which FSDP, torch.func and from_pretrained rely on.
class VectorQuantizer(RowLayout, Codebook):
    """Replaces each row of its input by the nearest code, with a straight-through gradient.

    It is a `Codebook` with projections, a layout and a loss. The other arguments are `Codebook`'s.

    Args:
        dim: The size of the input's last axis, or with `channels_first` of its second.
        commitment_weight: The factor on the loss that pulls rows toward their codes.
        codebook_dim: The size of a code. Linear layers lead there and back.
        rotation_trick: Turn and scale the gradient as the row must be to reach its code.
        channels_first: The input is (batch, dim, ...).
    """

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        update: Literal["ema", "gradient", "kmeans"] = "ema",
        slices: int = 1,
        commitment_weight: float = 0.25,
        decay: float = 0.99,
        init: Literal["kmeans", "random", "residual"] = "kmeans",
        restart_after: int | None = 100,
        warmup: bool = True,
        refit_every: int | None = None,
        reservoir_size: int | None = None,
        codebook_dim: int | None = None,
        cosine: bool = False,
        rotation_trick: bool = False,
        channels_first: bool = False,
        distributed: bool = True,
    ) -> None:
        sizes = checked_sizes(dim, codebook_size, slices, codebook_dim)
        check_weight(commitment_weight, "commitment_weight")
        layers = projections(sizes.dim, sizes.row_size)  # a seed draws these before the codes
        super().__init__(
            sizes.row_size,
            codebook_size,
            update=update,
            slices=slices,
            decay=decay,
            init=init,
            restart_after=restart_after,
            warmup=warmup,
            refit_every=refit_every,
            reservoir_size=reservoir_size,
            cosine=cosine,
            distributed=distributed,
        )
        self._set_layout(sizes.dim, layers, channels_first)
        self.commitment_weight = commitment_weight
        self.rotation_trick = rotation_trick

    def is_plain_search(self) -> bool:
        """Whether an eval call is one search of `codebook`, with no hook and nothing replaced."""
        return (
            type(self) is VectorQuantizer
            and not (self.cosine or self._projects or self.slices > 1)
            and not (self._forward_pre_hooks or self._forward_hooks or "forward" in self.__dict__)
        )

    def forward(self, x: Tensor, mask: Tensor | None = None) -> QuantizerOutput:  # type: ignore[override]
        """Quantize `x` (..., dim), and in training mode update the codebook afterwards.

        Rows where `mask` (...) is False get zeros and index -1, and affect nothing. Returns
        `quantized` like `x`, `indices` (...) or (..., slices), and the `loss` to add to yours.
        """
        codebook = self.codebook
        rows, mask, shape = self._to_rows(x, mask, codebook)
        rows, kept = self._sliced(rows, mask)
        quantized, indices, commitment_loss, codebook_loss = self._assign(rows, kept, codebook)
        if self.rotation_trick:
            quantized = rotated_through(quantized, without_masked(rows, kept))
        loss = commitment_loss * self.commitment_weight
        return QuantizerOutput(
            self._from_rows(self._joined(quantized), mask, shape, x),
            self._shaped_indices(indices, shape),
            loss + codebook_loss if self.update == "gradient" else loss,
        )
