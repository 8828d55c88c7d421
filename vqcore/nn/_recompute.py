"""Lets a module that changes its codebook in `forward` run under activation checkpointing.

Checkpointing runs `forward` again during backward, when the codebook has moved on. So a call
inside a checkpoint leaves a record of the codebook it used, and the second run looks that up.
torch says in public whether a backward pass is running, but nothing about checkpoints. The private
calls that ask are all in this file, and python_tests/nn/test_private_torch_calls.py pins each.
"""

import itertools
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from vqcore.nn._gradients import straight_through

# A reentrant checkpoint gives no sign of being dropped without a backward pass, so only this
# many of its calls are remembered.
MAX_REENTRANT_CALLS = 64

_TRACKER = ModuleTracker()  # never entered, so it hooks nothing


@dataclass(eq=False)
class _Call:
    codebook: Tensor
    fingerprint: Tensor
    node_number: int  # autograd's count of nodes when the call was made
    region: weakref.ref | None  # lives as long as the checkpoint's graph; None if reentrant
    repeated: bool = False
    serial: int = field(default_factory=itertools.count().__next__)

    def may_repeat(self) -> bool:
        return not self.repeated if self.region is None else self.region() is not None


def is_recomputing() -> bool:
    return _TRACKER.is_bw


def _fingerprint(x: Tensor) -> Tensor:
    return x.detach().nansum(dtype=torch.float32)


class CodebookHistory:
    """The codebooks of the checkpointed calls whose backward pass may still come."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._forgotten_until = -1
        self._last_trigger: tuple[int, int] | None = None
        self._last_serial = -1

    def __reduce__(self) -> tuple:
        return CodebookHistory, ()  # a copy of the module is in no graph

    def record(self, x: Tensor, codebook: Tensor) -> None:
        """Note a first run. Costs no tensor operation outside a checkpoint."""
        self._calls = [call for call in self._calls if call.may_repeat()]

        # The forward of an autograd.Function, as reentrant checkpoints are, has forward AD off.
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            region = None
            waiting = [call for call in self._calls if call.region is None]
            if len(waiting) == MAX_REENTRANT_CALLS:
                self._forgotten_until = waiting[0].node_number
                self._calls.remove(waiting[0])
        else:
            hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
            if not hooks or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
                return
            region = weakref.ref(hooks[0])

        number = torch.autograd._get_sequence_nr()
        self._calls.append(_Call(codebook.detach().clone(), _fingerprint(x), number, region))

    def recall(self, x: Tensor, codebook: Tensor) -> Tensor:
        """`codebook` with the values it had in the first run of the call now being repeated."""
        if not self._calls:
            return codebook
        calls = self._calls
        if len(calls) > 1:
            fingerprint = _fingerprint(x)
            calls = [call for call in calls if call.fingerprint.equal(fingerprint)] or calls
        call = self._next_in_order(calls)
        call.repeated = True
        if codebook.requires_grad:
            return straight_through(call.codebook, codebook)
        return call.codebook

    def _next_in_order(self, calls: list[_Call]) -> _Call:
        """Tell calls with equal inputs apart, by the node whose backward asked for the rerun."""
        node_number = torch._C._current_autograd_node()._sequence_nr()
        trigger = (torch._C._current_graph_task_id(), node_number)

        if trigger == self._last_trigger:  # a further call within one rerun
            fitting = [call for call in calls if call.serial > self._last_serial]
        elif calls[-1].region is None:  # a reentrant checkpoint's node precedes its calls
            if node_number < self._forgotten_until:
                raise RuntimeError(
                    f"a quantizer was called over {MAX_REENTRANT_CALLS} times under reentrant "
                    "checkpointing before backward; pass use_reentrant=False to checkpoint()"
                )
            fitting = [call for call in calls if call.node_number > node_number]
        else:  # otherwise the node is in the checkpoint, after the calls that it depends on
            earlier = [call for call in calls if call.node_number <= node_number] or calls
            fitting = [call for call in calls if call.region is earlier[-1].region]

        call = fitting[0] if fitting else calls[-1]
        self._last_trigger, self._last_serial = trigger, call.serial
        return call
