"""Sentence runs that share their pretraining."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from torch import nn

from vqcore.sentences.settings import Settings
from vqcore.sentences.stages import Pretraining, Workspace
from vqcore.sentences.trainer import Job, fit, train_in
from vqcore.training.folder import METRICS, RunFolder
from vqcore.training.loop import Record, Trainer

_READ_ONLY_LATER = (
    "method",
    "codebook_size",
    "slices",
    "commitment_weight",
    "ema_decay",
    "rate",
    "seeding_rounds",
    "oversampling",
    "lloyd_iterations",
    "epochs",
    "frozen_epochs",
    "prior_epochs",
)


def train_with_shared_pretraining(out: Path, job: Job, store: Path) -> None:
    """Gives the weights of `sentences.train`, but pretrains only if `store` lacks the result."""
    settings = job.settings
    # With fewer later epochs, the learning rate would start to fall within the pretraining.
    if not 0 < settings.pretrain_epochs <= settings.epochs + settings.frozen_epochs:
        return train_in(out, job, fit)

    # The smallest codebook, which any corpus can fill.
    neutral = Settings(codebook_size=2)
    shared = replace(settings, **{name: getattr(neutral, name) for name in _READ_ONLY_LATER})
    name = hashlib.sha256(json.dumps(_changed(shared)).encode()).hexdigest()[:8]
    folder = RunFolder(store / name)

    def fit_from_shared(workspace: Workspace, trainer: Trainer) -> None:
        train_in(folder.path, replace(job, settings=shared), _pretrain, kind="pretraining")
        folder.load_weights(_autoencoder(workspace))
        fit(workspace, trainer, read_records(folder))

    train_in(out, job, fit_from_shared)


def read_records(folder: RunFolder) -> list[Record]:
    with folder.reading(METRICS) as path:
        return [json.loads(line) for line in path.read_text().splitlines()]


def _changed(settings: Settings) -> list[tuple[str, object]]:
    """Without the defaults, so that a field added later renames no folder."""
    return sorted(vars(settings).items() - vars(Settings()).items())


def _autoencoder(workspace: Workspace) -> nn.Module:
    return nn.ModuleDict(
        {"encoder": workspace.model.encoder, "generator": workspace.model.generator}
    )


def _pretrain(workspace: Workspace, trainer: Trainer) -> None:
    epochs = workspace.model.settings.pretrain_epochs
    trainer.run([Pretraining(workspace, epochs, 0, 2 * epochs)])
    trainer.folder.finish(_autoencoder(workspace))
