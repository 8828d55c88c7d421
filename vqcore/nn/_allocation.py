"""Gives values to tensors that were allocated without any, so that old memory decides nothing.

That happens in `to_empty`, and in transformers' `from_pretrained` to what its checkpoint lacks.
Neither tells the module, and their tensors look like any that a user assigns, so they are known by
name. python_tests/nn/test_given_codes.py pins both.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vqcore.nn._shard import local_parts


def _is_missing_from_checkpoint() -> bool:
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(name.startswith("_move_missing_keys_from_meta") for name in callers)


@torch.no_grad()
def initialise_(tensor: Tensor, values: Tensor) -> None:
    """`copy_` by way of nn.init, which transformers patches to spare what it has loaded."""
    unset = torch.inf if tensor.is_floating_point() else -1
    nn.init.constant_(tensor, unset)
    local, part = local_parts(tensor, values)
    local.copy_(part.where(local == unset, local))


class SelfInitialising(nn.Module):
    """Its tensors never hold what was in memory."""

    def _initialise(self, name: str) -> None:
        """Gives one of the module's own tensors its untrained values, through nn.init."""

    def _initialise_all(self) -> None:
        for name in *self._parameters, *self._buffers:
            self._initialise(name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        is_own = isinstance(value, Tensor) and (name in self._parameters or name in self._buffers)
        if is_own and not torch.compiler.is_compiling() and _is_missing_from_checkpoint():
            self._initialise(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if getattr(fn, "__qualname__", "").startswith("Module.to_empty."):
            self._initialise_all()
        return self
