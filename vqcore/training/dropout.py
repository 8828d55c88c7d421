"""Dropout that is cheap on a CPU, where torch draws a 64-bit number for every element."""

import torch
from torch import Tensor, nn

_LEVELS = 2**16


class Dropout(nn.Dropout):
    """Each draw decides four elements, so the rate is rounded down to a multiple of 2 ** -16."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        dropped = int(self.p * _LEVELS)
        kept = draws.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - _LEVELS // 2
        return x * kept.to(x.dtype) * (_LEVELS / (_LEVELS - dropped))
