"""A GRU that trains quickly on a CPU, where torch has no fused kernel for one.

Torch's records a dozen operations for each step, and makes a weight gradient for each. Here only
the recurrence goes step by step, and all else is done once for the whole sequence.

T is the length, B the batch and H the width. The gates are torch's: reset, update and candidate.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from vqcore.training import precision


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Under autocast the weight is bfloat16, and so is the product. The states stay float32."""
    return a.to(b.dtype) @ b


class _Recurrence(torch.autograd.Function):
    """(T, B, 3H) input terms and the (B, H) first state -> (T, B, H) states."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size = first.shape[1]
        states = first.new_empty(len(inputs) + 1, *first.shape)
        states[0] = first
        # The two gates, and the state's term in the candidate.
        gates, candidates = torch.empty_like(inputs), torch.empty_like(states[1:])
        for t, (own, given) in enumerate(zip(gates, inputs, strict=True)):
            torch.add(_product(states[t], weight.T), bias, out=own)
            own[:, : 2 * size].add_(given[:, : 2 * size]).sigmoid_()
            reset, update, recurrent = own.split(size, 1)
            torch.addcmul(given[:, 2 * size :], reset, recurrent, out=candidates[t]).tanh_()
            torch.lerp(candidates[t], states[t], update, out=states[t + 1])
        ctx.save_for_backward(states, gates, candidates, weight)
        return states[1:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_states: Tensor) -> tuple[Tensor, ...]:
        states, gates, candidates, weight = ctx.saved_tensors
        size, aten = states.shape[2], torch.ops.aten
        grad_gates, grad_candidates = torch.empty_like(gates), torch.empty_like(candidates)
        grad = torch.zeros_like(states[0])
        for t in reversed(range(len(gates))):
            reset, update, recurrent = gates[t].split(size, 1)
            grad_reset, grad_update, grad_recurrent = grad_gates[t].split(size, 1)
            grad += grad_states[t]
            kept = grad * update
            torch.sub(states[t], candidates[t], out=grad_update).mul_(grad)
            aten.tanh_backward(grad.sub_(kept), candidates[t], grad_input=grad_candidates[t])
            torch.mul(grad_candidates[t], recurrent, out=grad_reset)
            torch.mul(grad_candidates[t], reset, out=grad_recurrent)
            both = grad_gates[t, :, : 2 * size]
            aten.sigmoid_backward(both, gates[t, :, : 2 * size], grad_input=both)
            grad = kept.add_(_product(grad_gates[t], weight))
        flat = grad_gates.flatten(0, 1)
        grad_weight = _product(flat.T, states[:-1].flatten(0, 1).to(weight.dtype))
        grad_bias = flat.sum(0)
        grad_gates[..., 2 * size :] = grad_candidates  # which makes it the inputs' gradient
        return grad_gates, grad, grad_weight, grad_bias


class GRU(precision.GRU):
    """One layer, over (T, B, E) inputs. Its weights and results are those of torch's."""

    weight_ih_l0: Tensor
    weight_hh_l0: Tensor
    bias_ih_l0: Tensor
    bias_hh_l0: Tensor

    def forward(self, x: Any, state: Any = None) -> Any:
        if not x.is_cpu:
            return super().forward(x, state)
        inputs = F.linear(x, self.weight_ih_l0, self.bias_ih_l0)
        weight, bias = self.weight_hh_l0.to(inputs.dtype), self.bias_hh_l0
        first = bias.new_zeros(x.shape[1], self.hidden_size) if state is None else state[0]
        states = _Recurrence.apply(inputs.to(bias.dtype), first.to(bias.dtype), weight, bias)
        return states, states[-1:]
