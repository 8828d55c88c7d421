"""One loop for every model: stages of epochs, early stopping, checkpoints and exact resuming.

Every random draw is seeded by its place in the run (stage, epoch, step), so a checkpoint needs no
generator state and work that is redone after a kill comes out the same.
"""

import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vqcore.errors import UserError, option
from vqcore.ops.ranks import Ranks
from vqcore.progress import Progress
from vqcore.training.folder import CHECKPOINT, METRICS, RunFolder
from vqcore.training.parallel import Step, across_ranks
from vqcore.training.precision import cudnn_tf32

Record = dict[str, Any]

# Guessing among a million words costs 14 nats.
_DIVERGED_NATS = 30.0
# Each stage starts a fresh optimizer, whose first steps are large in every direction.
_WARMUP_STEPS = 20


class Stage(ABC):
    """One phase of training. All that it learns must be in the model's state_dict."""

    name: str
    epochs: int

    def prepare(self) -> None:  # noqa: B027
        """Runs on entering or resuming the stage. It must leave the model as it is."""

    def begin_epoch(self, seed: int) -> None:  # noqa: B027
        """Runs once before each epoch, in eval mode. It may change the model."""

    def begin_step(self, epochs_done: float) -> None:  # noqa: B027
        """Runs before each step, for schedules other than the learning rate's."""

    @abstractmethod
    def optimizer(self) -> torch.optim.Optimizer: ...

    @abstractmethod
    def learning_rate(self, epochs_done: float) -> float: ...

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Sequence[Any]:
        """One epoch's batches, the same number every time. Ranks share a batch by slicing it."""

    @abstractmethod
    def step(self, batch: Any) -> Step: ...

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Figures for the epoch's record. "valid_loss" is in nats a symbol."""

    def score(self, record: Record) -> float:
        """The epoch with the lowest is the best, and decides when to stop."""
        return float(record["valid_loss"])


@dataclass(frozen=True)
class LoopOptions:
    seed: int
    patience: int
    max_gradient_norm: float
    checkpoint_seconds: float
    device: torch.device
    bfloat16: bool
    ranks: Ranks = field(default_factory=Ranks)


@dataclass
class _Epoch:
    number: int = 0
    step: int = 0
    nats: float = 0.0
    symbols: int = 0
    seconds: float = 0.0


@dataclass
class Trainer:
    model: nn.Module
    folder: RunFolder
    options: LoopOptions
    progress: Progress
    _records: list[Record] = field(default_factory=list, init=False)
    _stage_number: int = field(default=0, init=False)
    _epoch: _Epoch = field(default_factory=_Epoch, init=False)
    _best_weights: dict[str, Tensor] = field(default_factory=dict, init=False)
    _saved_at: float = field(default_factory=time.monotonic, init=False)

    def run(self, stages: Sequence[Stage], done: Sequence[Record] = ()) -> list[Record]:
        """Train from the folder's checkpoint, if it has one. Returns a record of each epoch.

        Each stage hands on the weights of its best epoch. `done` are the records of the first
        stages, if the model has been through them elsewhere.
        """
        self._records, self._stage_number = list(done), len({record["stage"] for record in done})
        with self.options.ranks.together():
            optimizer_state = self._resume(stages)
        for tensor in self.model.state_dict().values():
            self.options.ranks.copy_from_first(tensor)  # other hardware may draw other weights
        for stage in stages[self._stage_number :]:
            optimizer = stage.optimizer()
            if optimizer_state:
                optimizer.load_state_dict(optimizer_state)
                optimizer_state = None
            self.model.eval()
            with cudnn_tf32(self.options.bfloat16):
                stage.prepare()
                self._run_stage(stage, optimizer, f"[{self._stage_number + 1}/{len(stages)}]")
            self.model.load_state_dict(self._best_weights)
            self._stage_number, self._epoch = self._stage_number + 1, _Epoch()
        self.model.eval()
        return self._records

    def _run_stage(self, stage: Stage, optimizer: torch.optim.Optimizer, place: str) -> None:
        per_epoch = len(stage.batches(np.random.default_rng(0)))
        done = self._epoch.number * per_epoch + self._epoch.step
        take_step = across_ranks(stage.step, _parameters(optimizer), self.options.ranks)
        with self.progress.bar(f"{place} {stage.name}", stage.epochs * per_epoch, done) as advance:
            while self._epoch.number < stage.epochs:
                if 0 < self.options.patience <= (stale := self._epochs_since_best(stage)):
                    self.progress.say(f"{place} {stage.name} stops: no gain in {stale} epoch(s)")
                    break
                self._train_epoch(stage, take_step, optimizer, advance)
                record = self._validate(stage)
                self._epoch = _Epoch(self._epoch.number + 1)
                self._save(optimizer)
                self.progress.say(f"{place} {_summary(record, stage.epochs)}")

    def _train_epoch(
        self,
        stage: Stage,
        take_step: Callable[[Any], Step],
        optimizer: torch.optim.Optimizer,
        advance: Callable[[str], None],
    ) -> None:
        epoch, ranks = self._epoch, self.options.ranks
        started = time.monotonic() - epoch.seconds
        if epoch.step == 0:
            self.model.eval()
            with torch.no_grad(), self._autocast():
                stage.begin_epoch(self._seed(0))
        batches = stage.batches(np.random.default_rng(self._seed(1)))
        parameters = _parameters(optimizer)

        self.model.train()
        while epoch.step < len(batches):
            torch.manual_seed(self._seed(2 + epoch.step) + ranks.rank)
            warmup = min(1.0, (epoch.number * len(batches) + epoch.step + 1) / _WARMUP_STEPS)
            epochs_done = epoch.number + epoch.step / len(batches)
            for group in optimizer.param_groups:
                group["lr"] = warmup * stage.learning_rate(epochs_done)
            stage.begin_step(epochs_done)

            self.model.zero_grad()
            with self._autocast():
                step = take_step(batches[epoch.step])
            step.objective.backward()
            nats, symbols = step.nats.item(), step.symbols
            norm = nn.utils.clip_grad_norm_(parameters, self.options.max_gradient_norm)
            self._check_loss(stage, nats / symbols if norm.isfinite() else math.nan)
            optimizer.step()

            epoch.step += 1
            epoch.nats += nats
            epoch.symbols += symbols
            epoch.seconds = time.monotonic() - started
            advance(f"epoch {epoch.number + 1}, loss {epoch.nats / epoch.symbols:.3f}")
            if time.monotonic() - self._saved_at >= self.options.checkpoint_seconds:
                self._save(optimizer)

    def _validate(self, stage: Stage) -> Record:
        self.model.eval()
        with torch.no_grad(), self._autocast():
            figures = self.options.ranks.gather(stage.validate())[0]  # so that all stop together
        self._check_loss(stage, figures["valid_loss"])
        epoch = self._epoch
        record = {
            "stage": stage.name,
            "epoch": epoch.number + 1,
            "train_loss": epoch.nats / epoch.symbols,
            **figures,
            "seconds": round(epoch.seconds, 2),
        }
        self._records.append(record)
        if self._epochs_since_best(stage) == 0:
            weights = self.model.state_dict()
            self._best_weights = {
                name: value.to("cpu", copy=True) for name, value in weights.items()
            }
        return record

    def _epochs_since_best(self, stage: Stage) -> int:
        scores = [stage.score(record) for record in self._records if record["stage"] == stage.name]
        return len(scores) - 1 - scores.index(min(scores)) if scores else 0

    def _check_loss(self, stage: Stage, nats: float) -> None:
        if not nats < _DIVERGED_NATS:
            raise UserError(
                f"the loss diverged ({nats:.3g} nats a symbol) in epoch {self._epoch.number + 1} "
                f"of {stage.name}: try a lower {option('learning_rate')}, "
                f"with a new {option('out')}"
            )

    def _seed(self, draw: int) -> int:
        place = (self._stage_number, self._epoch.number, draw)
        return int(np.random.SeedSequence(self.options.seed, spawn_key=place).generate_state(1)[0])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.options.device.type, torch.bfloat16, self.options.bfloat16)

    def _save(self, optimizer: torch.optim.Optimizer) -> None:
        if self.options.ranks.rank > 0:
            return
        self.folder.save_checkpoint(
            {
                "stage": self._stage_number,
                "epoch": vars(self._epoch),
                "records": self._records,
                "weights": self.model.state_dict(),
                "best_weights": self._best_weights,
                "optimizer": optimizer.state_dict(),
            }
        )
        self._write_metrics()
        self._saved_at = time.monotonic()

    def _resume(self, stages: Sequence[Stage]) -> dict[str, Any] | None:
        """Restore everything but the optimizer, whose state it returns."""
        state = self.folder.load_checkpoint()
        if state is None:
            return None
        with self.folder.reading(CHECKPOINT):
            self._stage_number, self._epoch = state["stage"], _Epoch(**state["epoch"])
            self._records, self._best_weights = state["records"], state["best_weights"]
            self.model.load_state_dict(state["weights"])
            name = stages[self._stage_number].name
        if self.options.ranks.rank == 0:
            self._write_metrics()
        self.progress.say(
            f"resuming {name} after {self._epoch.number} epoch(s) and {self._epoch.step} step(s)"
        )
        return state["optimizer"]

    def _write_metrics(self) -> None:
        # Always the whole file, from the checkpoint's records: no line is torn or comes twice.
        self.folder.write_lines(METRICS, [json.dumps(record) for record in self._records])


def decay_groups(
    parts: Iterable[nn.Module], spared: nn.Module | None = None
) -> list[dict[str, Any]]:
    """For an optimizer: the matrices, and with no weight decay the rest and all of `spared`."""
    decayed: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for part in parts:
        for parameter in part.parameters():
            (decayed if parameter.ndim > 1 and part is not spared else others).append(parameter)
    return [{"params": decayed}, {"params": others, "weight_decay": 0.0}]


def _parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _summary(record: Record, epochs: int) -> str:
    figures = [
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in record.items()
        if name not in ("stage", "epoch", "seconds")
    ]
    label = f"{record['stage']} epoch {record['epoch']}/{epochs}"
    return f"{label}: {', '.join(figures)} ({record['seconds']:.0f} s)"
