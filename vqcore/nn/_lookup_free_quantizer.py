"""Lookup-free quantization (Yu et al. 2023)."""

import math

import torch
from torch import Tensor

from vqcore.nn._entropy import batch_entropy, row_entropies
from vqcore.nn._scalar_quantizer import MAX_BITS, ScalarQuantizer
from vqcore.nn._settings import check_weight
from vqcore.nn._updates import sharing_ranks
from vqcore.ops.arguments import integer_argument

_MAX_GROUP_BITS = 30  # the table of a group's codes then takes 4 GiB


class LookupFreeQuantizer(ScalarQuantizer):
    """Replaces each number of a row by its sign, so that the index is a string of bits.

    In training the loss is `entropy_weight * (the rows' mean entropy - diversity_weight * the
    entropy of their mean)`, which makes each row sure of its code and spreads the rows over all
    codes. In any mode it has `commitment_weight` times the mean of (row - code)**2.

    Args:
        codebook_size: A power of 2.
        dim: The size of the input's rows. Unless it is `log2(codebook_size)`, the default, linear
            layers lead there and back.
        channels_first: The input is (batch, dim, ...).
        inverse_temperature: For the entropies, a row picks a code with a probability proportional
            to exp(-inverse_temperature * their squared distance).
        group_bits: The entropy of the mean is exact up to this many bits. More are cut into even
            groups, whose entropies are added.
        distributed: Take that mean over all ranks when `torch.distributed` is initialised. Every
            rank must then make the same training calls.
    """

    def __init__(
        self,
        codebook_size: int,
        *,
        dim: int | None = None,
        channels_first: bool = False,
        entropy_weight: float = 0.1,
        diversity_weight: float = 1.0,
        commitment_weight: float = 0.0,
        inverse_temperature: float = 100.0,
        group_bits: int = 18,
        distributed: bool = True,
    ) -> None:
        codebook_size = integer_argument(codebook_size, "codebook_size", 2, 2**MAX_BITS)
        bits = codebook_size.bit_length() - 1
        if codebook_size != 2**bits:
            raise ValueError(
                f"codebook_size must be a power of 2, such as {2**bits} or {2 ** (bits + 1)}, "
                f"got {codebook_size}"
            )
        check_weight(entropy_weight, "entropy_weight")
        check_weight(diversity_weight, "diversity_weight")
        check_weight(commitment_weight, "commitment_weight")
        check_weight(inverse_temperature, "inverse_temperature")
        group_bits = integer_argument(group_bits, "group_bits", 1, _MAX_GROUP_BITS)
        place_values = tuple(2**place for place in reversed(range(bits)))
        super().__init__((2,) * bits, place_values, dim, channels_first)
        self.entropy_weight = entropy_weight
        self.diversity_weight = diversity_weight
        self.commitment_weight = commitment_weight
        self.inverse_temperature = inverse_temperature
        self.group_bits = group_bits
        self.distributed = distributed

    def extra_repr(self) -> str:
        return f"{self.codebook_size}, dim={self.dim}"

    def _round(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return (rows > 0).to(rows.dtype), rows

    def _codes(self, digits: Tensor) -> Tensor:
        return 2 * digits - 1

    def _add_loss(self, loss: Tensor, rows: Tensor, codes: Tensor, mask: Tensor | None) -> Tensor:
        kept = torch.ones_like(rows[:, 0]) if mask is None else mask.to(rows.dtype)
        shares = kept / kept.sum().clamp_min(1)
        if self.commitment_weight:
            loss = loss + ((rows - codes).square().mean(1) * shares).sum() * self.commitment_weight
        if not self.training or not self.entropy_weight:
            return loss
        # (x + 1)**2 - (x - 1)**2 is 4x, so the bits are independent, with these log odds.
        log_odds = rows * (4 * self.inverse_temperature)
        entropy = (row_entropies(log_odds) * shares).sum()
        if self.diversity_weight:
            ranks = sharing_ranks(self.distributed)
            for group in log_odds.tensor_split(math.ceil(self.codebook_dim / self.group_bits), 1):
                entropy = entropy - batch_entropy(group, kept, ranks) * self.diversity_weight
        return loss + entropy * self.entropy_weight
