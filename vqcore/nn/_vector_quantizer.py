"""A codebook as a layer."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vqcore.nn import _updates
from vqcore.nn._gradients import rotated_through, straight_through
from vqcore.nn._layout import (
    QuantizerOutput,
    RowLayout,
    check_indices,
    without_masked,
)
from vqcore.nn._recompute import CodebookHistory, is_recomputing
from vqcore.nn._shard import is_sharded, write_moved_codes
from vqcore.nn._training_ops import after_search, before_search
from vqcore.nn._updates import Reservoir, State
from vqcore.ops import quantize
from vqcore.ops.arguments import (
    MAX_ELEMENTS,
    MAX_INT64,
    check_elements,
    integer_argument,
    real_argument,
)
from vqcore.ops.extension import is_transformed
from vqcore.ops.indices import checked_indices

_RESERVOIR_ROWS_PER_CODE = 64


def _unit(vectors: Tensor) -> Tensor:
    wide = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    return nn.functional.normalize(wide, dim=-1)


class VectorQuantizer(RowLayout):
    """Replaces each row of its input by the nearest code, with a straight-through gradient.

    Args:
        dim: The size of the input's last axis, or with `channels_first` of its second.
        codebook_size: The number of codes, per slice.
        update: How the codes learn: `"ema"` (moving averages of their rows), `"gradient"` (the
            codebook is a parameter) or `"kmeans"` (once started, only in a refit).
        slices: Cut each row into this many equal parts, each with a codebook of its own.
        commitment_weight: The factor on the loss that pulls rows toward their codes.
        decay: Of the moving averages, per training call.
        init: `"kmeans"` clusters the first training rows once there are `codebook_size` of them;
            `"random"` keeps the random codes.
        restart_after: Move a code to a far row after this many training calls without a row.
            `None` never does, nor does `update="kmeans"`.
        refit_every: Refit on a reservoir of recent rows after each this many training calls.
        reservoir_size: Its rows. The default is 64 for each code.
        codebook_dim: The size of a code. Linear layers lead there and back.
        cosine: Scale rows and codes to unit length.
        rotation_trick: Turn and scale the gradient as the row must be to reach its code.
        channels_first: The input is (batch, dim, ...).
        distributed: Share the codebook with all ranks when `torch.distributed` is initialised.
            Every rank must then make the same training calls and refits.
    """

    # vqcore/nn/_updates.py has their meanings.
    codebook: Tensor
    ema_weights: Tensor
    recent_counts: Tensor
    idle_steps: Tensor
    rows_needed: Tensor

    _shard: Tensor | None = None

    # Set on a residual stage. While an earlier stage collects rows for its start, they reach this
    # one as zeros: it must give zeros back, and not start from them.
    _follows_a_stage = False

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        update: Literal["ema", "gradient", "kmeans"] = "ema",
        slices: int = 1,
        commitment_weight: float = 0.25,
        decay: float = 0.99,
        init: Literal["kmeans", "random"] = "kmeans",
        restart_after: int | None = 100,
        refit_every: int | None = None,
        reservoir_size: int | None = None,
        codebook_dim: int | None = None,
        cosine: bool = False,
        rotation_trick: bool = False,
        channels_first: bool = False,
        distributed: bool = True,
    ) -> None:
        super().__init__(dim, codebook_size, slices, codebook_dim, channels_first)
        codebook_size, slices = self.codebook_size, self.slices
        if restart_after is not None:
            restart_after = integer_argument(restart_after, "restart_after", 1, MAX_INT64)
        if refit_every is not None:
            refit_every = integer_argument(refit_every, "refit_every", 1, MAX_INT64)
        if update not in ("ema", "gradient", "kmeans"):
            raise ValueError(f"update must be 'ema', 'gradient' or 'kmeans', got {update!r}")
        if init not in ("kmeans", "random"):
            raise ValueError(f"init must be 'kmeans' or 'random', got {init!r}")
        if not 0 <= real_argument(decay, "decay") <= 1:
            raise ValueError(f"decay must be between 0 and 1, got {decay}")
        if not real_argument(commitment_weight, "commitment_weight") >= 0:
            raise ValueError(f"commitment_weight must be at least 0, got {commitment_weight}")
        if reservoir_size is None:
            reservoir_size = _RESERVOIR_ROWS_PER_CODE * codebook_size
        elif not refit_every:
            raise ValueError(f"reservoir_size needs refit_every, got {reservoir_size} without it")
        reservoir_size = integer_argument(
            reservoir_size, "reservoir_size", codebook_size, MAX_ELEMENTS
        )
        if refit_every:
            check_elements(
                (slices, reservoir_size, self.codebook_dim),
                "a reservoir of slices by reservoir_size by codebook_dim",
            )

        self._add_projections()
        self.update = update
        self.commitment_weight = commitment_weight
        self.decay = decay
        self.init = init
        self.restart_after = restart_after
        self.refit_every = refit_every
        self.cosine = cosine
        self.rotation_trick = rotation_trick
        self.distributed = distributed

        def add_buffer(name: str, dtype: torch.dtype, *shape: int) -> None:
            self.register_buffer(name, torch.empty(shape, dtype=dtype))

        each = () if slices == 1 else (slices,)
        if update == "gradient":
            self.codebook = nn.Parameter(torch.empty(*each, codebook_size, self.codebook_dim))
        else:
            add_buffer("codebook", torch.float32, *each, codebook_size, self.codebook_dim)
        add_buffer("ema_weights", torch.float32, *each, codebook_size)
        add_buffer("recent_counts", torch.float32, *each, codebook_size)
        add_buffer("idle_steps", torch.int64, *each, codebook_size)
        add_buffer("rows_needed", torch.int64)
        if refit_every:
            add_buffer("reservoir", torch.float32, *each, reservoir_size, self.codebook_dim)
            add_buffer("reservoir_rows", torch.int64)
            add_buffer("reservoir_calls", torch.int64)
        self._history = CodebookHistory()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Return the codebook to the untrained state, with random codes of about unit length."""
        nn.init.normal_(self.codebook, std=self.codebook_dim**-0.5)
        if self._follows_a_stage and self.init == "kmeans":
            nn.init.zeros_(self.codebook)
        for buffer in self.recent_counts, self.idle_steps, *self._reservoir():
            buffer.zero_()
        self.ema_weights.fill_(1)
        self.rows_needed.fill_(self.codebook_size if self.init == "kmeans" else 0)
        self._forget_start()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> QuantizerOutput:
        """Quantize `x` (..., dim), and in training mode update the codebook afterwards.

        Rows where `mask` (...) is False get zeros and index -1, and affect nothing. Returns
        `quantized` like `x`, `indices` (...) or (..., slices), and the `loss` to add to yours.
        """
        codebook = self.codebook
        rows, mask, shape = self._to_rows(x, mask, codebook)
        rows = self._sliced(rows, mask)
        kept = None if mask is None else mask.expand(rows.shape[:-1])

        if not self.training:
            quantized, indices, loss = self._quantize(rows, codebook, kept)
        elif not torch.compiler.is_compiling() and is_recomputing():
            codebook = self._history.recall(rows, codebook)
            quantized, indices, loss = self._quantize(rows, codebook, kept)
        else:
            quantized, indices, loss = self._quantize_and_learn(rows, codebook, kept)

        if self.rotation_trick:
            quantized = rotated_through(quantized, without_masked(rows, kept))
        if self.slices > 1:
            quantized = quantized.transpose(0, 1).flatten(1)
            indices = indices.T.contiguous()
        if len(shape) != 1:
            indices = indices.view(shape + indices.shape[1:])
        return QuantizerOutput(self._from_rows(quantized, mask, shape, x), indices, loss)

    def decode(self, indices: Tensor) -> Tensor:
        """What `forward` gives for `indices`, as it returns them. Index -1 gives zeros."""
        check_indices(indices)
        if self.slices > 1 and indices.shape[-1:] != (self.slices,):
            raise ValueError(f"indices must be (..., {self.slices}), got {tuple(indices.shape)}")
        shape = indices.shape[:-1] if self.slices > 1 else indices.shape
        indices = checked_indices(indices, self.codebook_size).view(-1, self.slices)
        first_of_slice = torch.arange(self.slices, device=indices.device) * self.codebook_size
        codebook = _unit(self.codebook) if self.cosine else self.codebook
        codes = nn.functional.embedding(
            indices.clamp_min(0) + first_of_slice, codebook.flatten(0, -2)
        )
        kept = indices >= 0
        return self._from_rows(without_masked(codes, kept).flatten(1), kept.any(1), shape)

    @torch.no_grad()
    def refit(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        seed: int | None = None,
        rounds: int = 5,
        oversampling: float = 2.0,
        max_iters: int = 100,
    ) -> None:
        """Replace the codebook by a fresh k-means of `x` (..., dim), which renumbers the codes.

        The other arguments are those of `vqcore.kmeans`. On an error nothing changes.
        """
        ranks = _updates.sharing_ranks(self.distributed)
        with ranks.together():
            rows, mask, _ = self._to_rows(x, mask, self.codebook)
        rows = self._sliced(rows if mask is None else rows[mask], None)
        before = self.codebook.clone()
        _updates.fit(
            self._state(),
            _updates.gather(rows, ranks),
            ranks,
            seed=seed,
            rounds=rounds,
            oversampling=oversampling,
            max_iters=max_iters,
        )
        if self._shard is not None:
            write_moved_codes(self._shard, before, self.codebook)

    def usage(self) -> Tensor:
        """Each code's share of recent training rows, (K,) or (slices, K). Zeros before any."""
        total = self.recent_counts.sum(-1, keepdim=True)
        return self.recent_counts / total.where(total > 0, 1)

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.codebook_size}, update={self.update!r}, slices={self.slices}"

    def _sliced(self, rows: Tensor, mask: Tensor | None) -> Tensor:
        """As the ops take them: (N, d), or (slices, N, d)."""
        if self.slices > 1:
            rows = rows.unflatten(1, (self.slices, self.codebook_dim)).transpose(0, 1)
        return _unit(without_masked(rows, mask)) if self.cosine else rows

    def _quantize(
        self, rows: Tensor, codebook: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        codebook = _unit(codebook) if self.cosine else codebook
        quantized, indices, commitment_loss, codebook_loss = quantize(rows, codebook, mask=mask)
        loss = commitment_loss * self.commitment_weight
        return quantized, indices, loss + codebook_loss if self.update == "gradient" else loss

    def _quantize_and_learn(
        self, rows: Tensor, codebook: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # An exported or transformed call may come with other state than this module's.
        started = None if torch.compiler.is_exporting() or is_transformed() else self._started
        state, inputs = list(self._state()), rows.detach()
        # The start moves codes too, so this copy is not the one below.
        gathered = None if self._shard is None else state[0].clone()
        codes = before_search(state, started, inputs, mask, self._follows_a_stage, self.distributed)
        if not torch.compiler.is_compiling() and started is not None:
            self._history.record(rows, codes)
        if codebook.requires_grad:
            codes = straight_through(codes, codebook)
        quantized, indices, loss = self._quantize(rows, codes, mask)
        after_search(
            state + self._reservoir(),
            started,
            inputs,
            quantized.detach(),
            indices,
            self.decay,
            self.update == "ema",
            None if self.update == "kmeans" else self.restart_after,
            self.refit_every,
            self.distributed,
        )
        if self._shard is not None and gathered is not None:
            write_moved_codes(self._shard, gathered, codebook)
        return quantized, indices, loss

    def _state(self) -> State:
        codebook = self.codebook.detach() if self.update == "gradient" else self.codebook
        return State(
            codebook, self.ema_weights, self.recent_counts, self.idle_steps, self.rows_needed
        )

    def _reservoir(self) -> list[Tensor]:
        return [getattr(self, name) for name in Reservoir._fields] if self.refit_every else []

    def _forget_start(self) -> None:
        with torch.inference_mode(False):
            self._started = torch.zeros((), dtype=torch.bool, device="cpu")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "codebook" and is_sharded(value):
            self.__dict__["_shard"] = value  # not a second parameter
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "VectorQuantizer":
        """Let `.bfloat16()` and the like move the buffers, but not round them."""
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self.get_buffer(name)
            if new.dtype != old.dtype and (new.itemsize < 4 or not old.is_floating_point()):
                setattr(self, name, old.to(new.device))
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if prefix + "codebook" in state_dict and prefix + "rows_needed" not in state_dict:
            self.rows_needed.zero_()  # a codebook loaded by itself is meant to be kept
        self._forget_start()
