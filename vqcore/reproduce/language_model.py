"""The yardstick: the generator alone, told nothing of the sentence, for as many epochs."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vqcore.sentences import run
from vqcore.sentences.model import inference_batches, new_generator, total
from vqcore.sentences.networks import Generator
from vqcore.sentences.settings import Settings
from vqcore.sentences.stages import Pretraining, Workspace
from vqcore.text.batching import Sequences
from vqcore.training.loop import Trainer
from vqcore.training.precision import evaluating
from vqcore.training.runs import TrainedRun

KIND = replace(run.KIND, name="language model")


class LanguageModelRun(TrainedRun):
    _kind = KIND

    def _new_model(self) -> Generator:
        return new_generator(self._settings, len(self._vocabulary))

    @evaluating()
    def evaluate(self) -> dict[str, float]:
        lines, device = self._lines(run.HELD_OUT_FILES["test"]), self._model.softmax.weight.device
        ids = Sequences.from_lists(self._vocabulary.encode(line.split()) for line in lines)
        nats = total(
            language_model_nats(self._model, self._settings, *ids.padded(rows, device))
            for rows in inference_batches(ids)
        )
        return {"nats": nats / len(ids), "ppl": math.exp(nats / len(ids.values))}


def language_model_nats(
    generator: Generator, settings: Settings, tokens: Tensor, lengths: Tensor
) -> Tensor:
    """-log p(x) of each sentence."""
    # A second convolution's edge would tell the length, so the codes run on past the sentence.
    count = -(-tokens.shape[1] // settings.compression) + settings.kernel_size
    nothing = torch.zeros(len(tokens), count, settings.latent_size, device=tokens.device)
    return generator(nothing, torch.full_like(lengths, count), tokens, lengths)


class _LanguageModelling(Pretraining):
    name = "language model"
    trained_parts = ("generator",)

    def _nats(self, sentences: Sequences, rows: np.ndarray) -> Tensor:
        batch = sentences.padded(rows, self.model.device)
        return language_model_nats(self.model.generator, self.settings, *batch)


def fit(workspace: Workspace, trainer: Trainer) -> None:
    settings = workspace.model.settings
    epochs = settings.pretrain_epochs + settings.epochs + settings.frozen_epochs
    if settings.prior == "words":  # the generator learns in the prior's epochs too
        epochs += settings.prior_epochs
    trainer.run([_LanguageModelling(workspace, epochs, 0, epochs)])
    trainer.folder.finish(workspace.model.generator)
