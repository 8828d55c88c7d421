"""The yardstick: the generator alone, told nothing of the sentence, for as many epochs."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vqcore.sentences.model import inference_batches, new_generator, total
from vqcore.sentences.networks import Generator
from vqcore.sentences.run import TEST_FILE, VOCABULARY_FILE
from vqcore.sentences.settings import Settings
from vqcore.sentences.stages import Pretraining, Workspace
from vqcore.sentences.trainer import Job, train_in
from vqcore.text.batching import Sequences
from vqcore.text.vocabulary import Vocabulary
from vqcore.training.folder import RunFolder
from vqcore.training.loop import Trainer
from vqcore.training.precision import evaluating

KIND = "language model"


def train_language_model(out: Path, job: Job) -> None:
    # With no codes, nothing has paid for the length.
    train_in(out, replace(job, settings=replace(job.settings, use_length=False)), _fit, KIND)


@evaluating()
def evaluate_language_model(path: Path, device: torch.device) -> dict[str, float]:
    folder = RunFolder(path)
    config = folder.read_config(KIND, Settings)
    vocabulary = Vocabulary(folder.read_lines(VOCABULARY_FILE, config))
    generator = new_generator(config.settings, len(vocabulary))
    folder.load_weights(generator)
    generator.to(device).eval()
    lines = folder.read_lines(TEST_FILE, config)
    ids = Sequences.from_lists(vocabulary.encode(line.split()) for line in lines)
    nats = total(
        language_model_nats(generator, config.settings, *ids.padded(rows, device))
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


def _fit(workspace: Workspace, trainer: Trainer) -> None:
    settings = workspace.model.settings
    epochs = settings.pretrain_epochs + settings.epochs + settings.frozen_epochs
    if settings.prior == "words":  # the generator learns in the prior's epochs too
        epochs += settings.prior_epochs
    trainer.run([_LanguageModelling(workspace, epochs, 0, epochs)])
    trainer.folder.finish(workspace.model.generator)
