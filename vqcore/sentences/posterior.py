"""The stochastic method's q(z | x), and gradients through a draw from it.

Shapes: B sentences of up to S codes, out of K vectors of d dimensions.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Posterior(nn.Module):
    """Each code is drawn on its own, from softmax(-sharpness * squared distance)."""

    def __init__(self) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.zeros(()))
        self.started: Tensor
        self.register_buffer("started", torch.tensor(False))

    @torch.no_grad()
    def start(self, mean_squared_error: float) -> None:
        """As if each code were a Gaussian with the clustering's variance in every dimension."""
        self.log_sharpness.fill_(-math.log(2 * max(mean_squared_error, 1e-6)))
        self.started.fill_(True)

    def forward(self, vectors: Tensor, codebook: Tensor) -> Tensor:
        """log q, (B, S, K), from the encoder's (B, S, d) vectors."""
        with torch.autocast(vectors.device.type, enabled=False):
            # A vector's own norm is the same for all codes, and drops out of the softmax.
            closeness = 2 * vectors @ codebook.T - codebook.square().sum(-1)
            return (self.log_sharpness.exp() * closeness).log_softmax(-1)


def draw(log_q: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """(B, S) codes. Unlike `multinomial`, it lets a NaN through to the loss, which reports it."""
    uniform = torch.rand(*log_q.shape[:-1], 1, device=log_q.device, generator=generator)
    cumulative = log_q.detach().exp().cumsum(-1)
    return (cumulative[..., :-1] <= uniform * cumulative[..., -1:]).sum(-1)


def straight_through(log_q: Tensor, codes: Tensor) -> Tensor:
    """One-hot `codes` with the second-order gradient of ReinMax (Liu et al. 2023)."""
    chosen = F.one_hot(codes, log_q.shape[-1]).to(log_q)
    q = log_q.exp()
    # The softmax's Jacobian at p is the gradient of p * (logits - sum(p * logits)), p held fixed.
    midpoint = (chosen + q.detach()) / 2
    surrogate = 2 * midpoint * (log_q - (midpoint * log_q).sum(-1, keepdim=True)) - q / 2
    return chosen + (surrogate - surrogate.detach())


def divergence(log_q: Tensor, log_p: Tensor | float, kept: Tensor) -> Tensor:
    """The mean under q of log q - log p, summed over each sentence's `kept` positions."""
    return (log_q.exp() * (log_q - log_p) * kept[..., None]).sum((1, 2))


def scale_gradient(x: Tensor, factor: Tensor | float) -> Tensor:
    return x.detach() + factor * (x - x.detach())
