"""The chain of Euclidean stages that Mimi and EnCodec share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from vqcore.acceleration.patch import Part, Patch, is_recording, nearest_indices, valid_indices
from vqcore.acceleration.watch import Watch
from vqcore.ops import PreparedCodebook, prepare, residual_nearest
from vqcore.ops.extension import is_transformed
from vqcore.ops.residual import residual_quantize


@dataclass
class Snapshot:
    """The codes of all stages, prepared in whichever form a call first needs."""

    watch: Watch
    can_stack: bool
    stacked: PreparedCodebook | None = None
    separate: list[PreparedCodebook] | None = None


class ResidualPatch(Patch):
    stage_class: ClassVar[str]
    codebook_class: ClassVar[str]
    watch_step: ClassVar[int]

    _snapshot: Snapshot | None = None

    @abstractmethod
    def codes(self, codebooks: list[Any]) -> list[Tensor]:
        """The (K, d) codes that these first codebooks hold now."""

    def codebooks(self, count: int | None = None) -> list[Any]:
        return [stage.codebook for stage in list(self.module.layers)[:count]]

    def parts(self) -> Iterator[Part]:
        yield from super().parts()
        for stage in self.module.layers:
            yield Part(stage, self.stage_class, ("encode", "decode"))
            yield Part(stage.codebook, self.codebook_class, ("encode", "decode", "quantize"))

    def install(self) -> Patch:
        vars(self.module)["train"] = self.train
        return super().install()

    def train(self, mode: bool = True) -> Any:
        was_training = self.module.training
        type(self.module).train(self.module, mode)
        if mode != was_training:
            self.refresh()
        return self.module

    def refresh(self) -> None:
        self._drop_snapshot()

    def _drop_snapshot(self) -> None:
        self._snapshot = None

    def may_keep(self, tensors: Sequence[Tensor]) -> bool:
        """Whether what is derived from these weights may serve a later call."""
        if self.module.training or is_recording() or is_transformed() or not tensors:
            return False
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        return not any(tensor.is_meta for tensor in tensors)

    def search(self, latents: Tensor, count: int) -> Tensor:
        """The indices (Q, B, T) of latents (B, d, T) in the first `count` stages."""
        rows = latents.detach().transpose(1, 2)
        codes = self.codes(self.codebooks(count))
        snapshot = self._current_snapshot(codes)

        if snapshot is None and _can_fuse(rows, codes):
            indices, _, _ = residual_quantize(rows, codes, 1)
        elif snapshot is None:
            indices = _stage_by_stage(rows, codes, codes)
        elif snapshot.can_stack and _can_fuse(rows, codes[:1]):
            if snapshot.stacked is None:
                snapshot.stacked = prepare(torch.stack(self._all_codes()))
            indices, _ = residual_nearest(rows, snapshot.stacked._first(len(codes)))
        else:
            if snapshot.separate is None:
                snapshot.separate = [prepare(stage) for stage in self._all_codes()]
            indices = _stage_by_stage(rows, codes, snapshot.separate)
        return valid_indices(indices).permute(2, 0, 1).contiguous()

    def _current_snapshot(self, codes: list[Tensor]) -> Snapshot | None:
        if not self.may_keep(codes):
            return None
        snapshot = self._snapshot
        if snapshot is None or not snapshot.watch.is_unchanged(codes):
            codes = self._all_codes()
            can_stack = len({(stage.shape, stage.dtype) for stage in codes}) == 1
            watch = Watch(codes, self.watch_step, self._drop_snapshot)
            snapshot = self._snapshot = Snapshot(watch, can_stack)
        return snapshot

    def _all_codes(self) -> list[Tensor]:
        return self.codes(self.codebooks())


def _can_fuse(rows: Tensor, codes: Sequence[Tensor]) -> bool:
    """The fused search keeps its residual in float32 or wider. The libraries round a half one."""
    dtypes = {stage.dtype for stage in codes}
    return len(dtypes) == 1 and torch.promote_types(rows.dtype, codes[0].dtype).itemsize >= 4


def _stage_by_stage(
    rows: Tensor, codes: Sequence[Tensor], searched: Sequence[Tensor | PreparedCodebook]
) -> Tensor:
    rows = rows.contiguous()
    chosen = []
    for stage, codebook in zip(codes, searched, strict=False):
        chosen.append(nearest_indices(rows, codebook))
        rows = rows - torch.embedding(stage.detach(), chosen[-1])
    return torch.stack(chosen, -1)
