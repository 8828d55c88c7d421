"""The stochastic method's q(z | x), and the controller that holds its rate.

Shapes: B sentences of up to S codes, out of K vectors of d dimensions.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Near its optimum the ELBO is almost flat in the rate, so the rate drifts at a speed set by the
# weight. An integral term alone would make it swing; the proportional one damps that.
_PROPORTIONAL_GAIN = 1.0
_INTEGRAL_GAIN = 0.005
_SMOOTHING = 0.05
_MAX_WEIGHT = 1.5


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


class RateController(nn.Module):
    """Steers the weight of the KL term. It is a module so that checkpoints hold its state."""

    def __init__(self) -> None:
        super().__init__()
        self.integral: Tensor
        self.excess: Tensor
        self.register_buffer("integral", torch.tensor(0.0))
        self.register_buffer("excess", torch.tensor(0.0))

    @property
    def weight(self) -> Tensor:
        return (self.integral + _PROPORTIONAL_GAIN * self._clipped).clamp(0, _MAX_WEIGHT)

    @torch.no_grad()
    def observe(self, excess: Tensor) -> None:
        """`excess` is by how much a batch's rate passed the target, as a share of the target."""
        self.excess.lerp_(excess, _SMOOTHING)
        self.integral.add_(_INTEGRAL_GAIN * self._clipped).clamp_(0, _MAX_WEIGHT)

    @property
    def _clipped(self) -> Tensor:
        # A heavy weight early on kills all the codes but one, and they do not come back.
        return self.excess.clamp(-0.2, 0.2)
