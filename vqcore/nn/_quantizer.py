"""What every quantizer has: checked rows from a user's tensor, and a switch to freeze it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from vqcore.nn._allocation import SelfInitialising
from vqcore.ops.tracing import without_tracer_warnings
from vqcore.rows import Array, Data, as_rows, as_tensor
from vqcore.rows.arrays import check_readable

AnyQuantizer = TypeVar("AnyQuantizer", bound="Quantizer")


def without_masked(rows: Tensor, mask: Tensor | None) -> Tensor:
    """Zeros there, since a NaN would survive a zero gradient."""
    return rows if mask is None else rows.where(mask.unsqueeze(-1), 0)


def widened(rows: Tensor) -> Tensor:
    """In float32, unless they are float64."""
    return rows if rows.dtype in (torch.float32, torch.float64) else rows.float()


def unflattened(indices: Tensor, shape: torch.Size) -> Tensor:
    """(N, ...) with the axes that N stands for."""
    return indices if len(shape) == 1 else indices.view(shape + indices.shape[1:])


def _kind(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__


class Quantizer(SelfInitialising):
    """Works on rows (N, dim)."""

    dim: int
    channels_first = False
    _projects = False
    _frozen = False
    _stopped_before: frozenset[str] = frozenset()  # what did not learn even before freeze()
    _cast: torch.dtype | None = None  # the module's dtype, unless that is float32

    def __init__(self) -> None:
        super().__init__()
        self._note_cast(torch.get_default_dtype())

    @property
    def frozen(self) -> bool:
        return self._frozen

    @frozen.setter
    def frozen(self, mode: bool) -> None:
        self.freeze(mode)

    def freeze(self: AnyQuantizer, mode: bool = True) -> AnyQuantizer:
        """Stop all learning in this module, in any mode, until `freeze(False)`.

        Gradients still pass through it to its input. What did not learn before stays that way.
        """
        if not isinstance(mode, bool):
            raise TypeError(f"mode must be True or False, got {mode!r}")
        parameters = dict(self.named_parameters())
        stages = {n: m for n, m in self.named_modules() if n and isinstance(m, Quantizer)}
        if mode:
            if not self._frozen:
                stopped = [n for n in parameters if not parameters[n].requires_grad]
                self._stopped_before = frozenset(stopped + [n for n in stages if stages[n].frozen])
            for stage in stages.values():
                stage.freeze()
            self.requires_grad_(False)
            self.zero_grad()  # an optimizer's momentum moves a parameter whose gradient is zero
        elif self._frozen:
            for name in stages.keys() - self._stopped_before:
                stages[name].freeze(False)
            for name in parameters.keys() - self._stopped_before:
                parameters[name].requires_grad_()
        self._frozen = mode
        return self

    def _note_cast(self, dtype: torch.dtype) -> None:
        self._cast = dtype if dtype.is_floating_point and dtype != torch.float32 else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """No tensor need show a cast: a codebook stays in float32, and a grid is not stored."""
        self._note_cast(fn(torch.empty(0, dtype=self._cast or torch.float32, device="cpu")).dtype)
        return super()._apply(fn, recurse)

    def _data_to_rows(
        self, x: Data, mask: Array | None, codebook: Tensor | None
    ) -> tuple[Tensor, Tensor | None, torch.Size]:
        """`_to_rows` for a method without a gradient. What is no tensor goes to our device."""
        rows = as_rows(x, "x")
        if not isinstance(x, Tensor):
            rows = rows.to(self._device())
        if mask is not None and not isinstance(mask, Tensor):
            mask = as_tensor(mask, "mask").to(rows.device)
        return self._to_rows(rows, mask, codebook)

    def _device(self) -> torch.device | None:
        """None if the module has no tensor."""
        return next((t.device for t in (*self.buffers(), *self.parameters())), None)

    def _decoded(
        self, rows: Tensor, mask: Tensor, shape: torch.Size, dtype: torch.dtype | None
    ) -> Tensor:
        x = self._from_rows(rows, mask, shape)
        return x.to(dtype or self._cast or x.dtype)

    def _to_rows(
        self, x: Tensor, mask: Tensor | None, codebook: Tensor | None
    ) -> tuple[Tensor, Tensor | None, torch.Size]:
        """The rows, their mask (N,), and the shape that N stands for."""
        with without_tracer_warnings():
            self._check_input(x, mask, codebook)
        if self.channels_first:
            x = x.movedim(1, x.ndim - 1)
        rows = x if x.ndim == 2 else x.reshape(-1, self.dim)
        return rows, None if mask is None else mask.reshape(-1), x.shape[:-1]

    def _from_rows(
        self, rows: Tensor, mask: Tensor | None, shape: torch.Size, like: Tensor | None = None
    ) -> Tensor:
        """As (*shape, dim), in the dtype of `like`."""
        if like is not None and rows.dtype != like.dtype:
            rows = rows.to(like.dtype)
        return rows if len(shape) == 1 else rows.reshape(*shape, self.dim)

    def _check_input(self, x: Tensor, mask: Tensor | None, codebook: Tensor | None) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            raise TypeError(f"x must be a floating-point tensor, got {_kind(x)}")
        if x.dtype.itemsize == 1 and not self._projects:  # float8, which only a projection widens
            raise TypeError(f"x must be float32, bfloat16, float16 or float64, got {x.dtype}")
        if codebook is not None:
            if x.device != codebook.device:
                raise ValueError(f"x is on {x.device}, but the codebook on {codebook.device}")
            check_readable(codebook, "codebook")
        check_readable(x, "x")
        if self.channels_first:
            if x.shape[1:2] != (self.dim,):
                raise ValueError(f"x must be (batch, {self.dim}, ...), got {tuple(x.shape)}")
        elif x.shape[-1:] != (self.dim,):
            raise ValueError(f"x must be (..., {self.dim}), got {tuple(x.shape)}")
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
                raise TypeError(f"mask must be a bool tensor, got {_kind(mask)}")
            shape = x.shape[:1] + x.shape[2:] if self.channels_first else x.shape[:-1]
            if mask.shape != shape:
                raise ValueError(f"mask must be {tuple(shape)}, got {tuple(mask.shape)}")
            check_readable(mask, "mask")
