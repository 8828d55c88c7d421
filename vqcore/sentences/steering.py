"""The weights that hold the stochastic method's rate, and keep its posterior soft.

Pressed down at once, the rate takes all codes but one with it. And once q is certain it passes no
gradient, so the rate cannot be raised again. Hence both targets come down slowly.
"""

import torch
from torch import Tensor, nn

_RATE_DESCENT = 0.4  # the share of training in which the rate falls from twice its target
_ENTROPY_DESCENT = 0.9  # and that in which the least entropy falls from one nat a code to none


class Controller(nn.Module):
    """A weight that rises while an error is positive. Its state is in buffers, for checkpoints.

    The ELBO is nearly flat in what is steered, which therefore drifts at a speed set by the weight.
    An integral term alone would make it swing; the proportional one damps that.
    """

    def __init__(self, proportional: float, integral: float, largest_error: float) -> None:
        super().__init__()
        self._gains, self._largest_error = (proportional, integral), largest_error
        self.error: Tensor
        self.integral: Tensor
        self.register_buffer("error", torch.tensor(0.0))
        self.register_buffer("integral", torch.tensor(0.0))

    @property
    def weight(self) -> Tensor:
        return (self.integral + self._gains[0] * self._clipped_error).clamp_min(0)

    def observe(self, error: Tensor) -> None:
        self.error.lerp_(error, 0.05)
        self.integral.add_(self._gains[1] * self._clipped_error).clamp_(0, 1.5)

    @property
    def _clipped_error(self) -> Tensor:
        return self.error.clamp(-self._largest_error, self._largest_error)


class Steering(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rate = Controller(1.0, 0.005, largest_error=0.2)
        self.entropy = Controller(0.3, 0.003, largest_error=1.0)

    def observe(self, rate: Tensor, sentences: Tensor, entropy: Tensor, progress: float) -> None:
        """Takes a batch's figures, `progress` of the way through training.

        `rate` is in units of the final target, and `sentences` in units of an average sentence,
        both over the size of a batch. `entropy` is in nats a code.
        """
        self.rate.observe(rate / (1 + max(0.0, 1 - progress / _RATE_DESCENT)) - sentences)
        self.entropy.observe(max(0.0, 1 - progress / _ENTROPY_DESCENT) - entropy)
