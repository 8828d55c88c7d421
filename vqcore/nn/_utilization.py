"""How much of a codebook is in use."""

import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vqcore.nn._recompute import is_recomputing
from vqcore.ops.extension import define_op, is_transformed
from vqcore.ops.tracing import is_eager

# Few enough that a collapse shows at once, where a moving average takes hundreds of calls.
RECENT_CALLS = 10

_serials = itertools.count()
_by_serial: "weakref.WeakValueDictionary[int, RecentIndices]" = weakref.WeakValueDictionary()


class Utilization(NamedTuple):
    live: Tensor  # how many codes got a row
    perplexity: Tensor  # how many codes, used evenly, would have the same entropy


def stacked(parts: Sequence[Utilization]) -> Utilization:
    return Utilization(*(torch.stack(field) for field in zip(*parts, strict=True)))


def utilization_of(indices: Tensor) -> Utilization:
    """Of (N,), or of each row of (slices, N). Index -1 does not count."""
    if indices.dim() == 2:
        return stacked([utilization_of(part) for part in indices])
    counts = indices[indices >= 0].unique(return_counts=True)[1]
    live = (counts > 0).sum()
    entropy = torch.special.entr(counts.double() / counts.sum()).sum()
    return Utilization(live, entropy.exp().float().where(live > 0, 0))


class RecentIndices:
    """The indices of a module's last training calls. They are no part of its saved state."""

    def __init__(self) -> None:
        self.clear()
        serial = next(_serials)
        _by_serial[serial] = self
        # A compiled graph finds this object by a tensor, so that one graph serves any module.
        with torch.inference_mode(False):
            self._serial = torch.full((), serial, device="cpu")

    def __reduce__(self) -> tuple:
        return RecentIndices, ()

    def record(self, indices: Tensor) -> None:
        if is_eager(indices):
            self._keep(indices)
        elif torch.compiler.is_compiling() and not (
            torch.compiler.is_exporting() or is_transformed()
        ):
            _record(self._serial, indices)

    def clear(self) -> None:
        """The ring always has all its slots. Those without a call are empty."""
        self._calls = deque(
            (torch.empty(0, device="cpu") for _ in range(RECENT_CALLS)), RECENT_CALLS
        )

    def joined(self, each: tuple[int, ...], device: torch.device | None) -> Tensor:
        """All of them, as (*each, N)."""
        calls = [call for call in self._calls if call.numel()]
        if not calls:
            return torch.empty(*each, 0, dtype=torch.int64, device=device)
        return torch.cat([call.to(device or calls[-1].device) for call in calls], -1)

    def _keep(self, indices: Tensor) -> None:
        if not is_recomputing():
            self._calls.append(indices.clone())  # the caller may write to theirs


# It is declared to write to `serial`, or the compiler would drop it.
_record = define_op(
    "_record_indices(Tensor(a!) serial, Tensor indices) -> ()",
    lambda *_: None,
    lambda serial, indices: _by_serial[int(serial)]._keep(indices),
    (torch.Tag.cudagraph_unsafe,),
)
