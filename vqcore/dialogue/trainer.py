"""From a corpus to a finished run folder."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, overload

import numpy as np
import torch

from vqcore.dialogue.corpus import (
    HELD_OUT_FILES,
    TRAINING_FILES,
    Corpus,
    encode_pairs,
    is_stored,
    open_training_pairs,
    read_corpus,
)
from vqcore.dialogue.model import Models
from vqcore.dialogue.run import KIND, DialogueRun, load
from vqcore.dialogue.settings import Settings
from vqcore.dialogue.stages import Workspace, build_stages
from vqcore.text.choices import Choices
from vqcore.text.corpus.dataset import open_dataset
from vqcore.text.report import Report, report_lines
from vqcore.text.sources.lists import Data
from vqcore.text.vocabulary import Vocabulary
from vqcore.training.folder import CONFIG, RunConfig, RunFolder
from vqcore.training.job import CHECKPOINT_SECONDS, Job, plan_job
from vqcore.training.loop import Trainer
from vqcore.training.runs import VOCABULARY_FILE, finish_run, train_once

_VALIDATION_PAIRS = 10_000  # at most, after each epoch
_COMPARED_AT_ONCE = 10_000  # pairs


class _DialogueFolder(RunFolder):
    working_files = TRAINING_FILES


@overload
def train(
    data: Data, out: str | Path | None, *, dry_run: Literal[False] = False, **options: Any
) -> DialogueRun: ...
@overload
def train(
    data: Data, out: str | Path | None = None, *, dry_run: Literal[True], **options: Any
) -> Report: ...
def train(
    data: Data,
    out: str | Path | None = None,
    *,
    preset: str | None = None,
    dry_run: bool = False,
    device: str = "auto",
    precision: str = "auto",
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: bool = True,
    **options: Any,
) -> DialogueRun | Report:
    """Train in the folder `out`, or resume there, and return the finished run.

    `data` is "demo"; a file, folder or archive of subtitles, conversations or pairs; or a list of
    pairs. With `dry_run`, nothing is trained or written, and the result says what was read.
    `options` say how to read it, such as `encoding` or `prompt_column`, or set fields of the
    preset, such as `model="lv"`. The preset is "small" unless it is given, or the run has begun:
    that goes on with its own settings.
    """
    folder = None if dry_run and out is None else _DialogueFolder.required(out)
    job = plan_job(
        KIND, data, folder, preset, options, device, precision, checkpoint_seconds, progress
    )
    if dry_run or folder is None:
        with (
            open_dataset(data, Choices(**job.reading), for_pairs=True) as dataset,
            read_corpus(dataset, job.settings, job.progress) as corpus,
        ):
            return corpus.report()
    train_once(folder, job, partial(_claim_and_store, folder, job), partial(_fit, folder, job))
    return load(folder.path, device=device)


def _claim_and_store(folder: RunFolder, job: Job, claimed: ExitStack) -> None:
    """It reads before the folder is made or changed, so that bad data leaves nothing behind."""
    stored = job.stored
    with ExitStack() as opened:
        with job.reading_text():
            dataset = opened.enter_context(
                open_dataset(job.data, Choices(**job.reading), for_pairs=True)
            )
            # Parsing may take hours, so the same bytes are trusted, unless another reader had them.
            if (
                stored
                and stored.data.get("sha256") == dataset.sha256
                and (folder.finished or (is_stored(folder) and not stored.is_migrated))
            ):
                claimed.enter_context(folder.claim(stored))
                return
            corpus = opened.enter_context(read_corpus(dataset, job.settings, job.progress))
        config = job.config({"sha256": dataset.sha256, **corpus.facts}, corpus.text_files)
        if stored and not _has_same_pairs(folder, stored, config, corpus):
            raise folder.refusal([folder.other_data])
        claimed.enter_context(folder.claim(stored or config))
        if not folder.finished:
            for line in report_lines(corpus.report()):
                job.progress.say(line)
            folder.write_config(config)
            if not is_stored(folder):
                corpus.store(folder)


def _has_same_pairs(folder: RunFolder, stored: RunConfig, fresh: RunConfig, corpus: Corpus) -> bool:
    if (stored.checksums, stored.data.get("pairs")) != (fresh.checksums, fresh.data["pairs"]):
        return False
    if not is_stored(folder):  # only the bytes are left to go by, and format 1 hashed other files
        return stored.is_migrated or stored.data.get("sha256") == fresh.data["sha256"]
    size, words, cpu = fresh.data["pairs"]["train"], len(corpus.vocabulary), torch.device("cpu")
    with TemporaryDirectory() as scratch:
        corpus.store(again := RunFolder(scratch))
        old, new = (open_training_pairs(each, size, words)[0] for each in (folder, again))
        for start in range(0, size, _COMPARED_AT_ONCE):
            rows = np.arange(start, min(start + _COMPARED_AT_ONCE, size))
            if not all(map(torch.equal, old.batch(rows, cpu), new.batch(rows, cpu))):
                return False
    return True


def _fit(folder: RunFolder, job: Job) -> None:
    from vqcore.dialogue.plots import draw_plots  # matplotlib is slow to import

    settings, options = job.settings, job.options
    with options.ranks.together():
        config = folder.read_config(KIND.name, Settings)
        vocabulary = Vocabulary(folder.read_lines(VOCABULARY_FILE, config))
        with folder.reading(CONFIG):
            sizes = {name: int(size) for name, size in config.data["pairs"].items()}
        train_set, counts = open_training_pairs(folder, sizes["train"], len(vocabulary))
        valid = folder.read_lines(HELD_OUT_FILES["valid"], config)
    valid_set = encode_pairs(valid[:: -(-len(valid) // _VALIDATION_PAIRS)], vocabulary)
    job.announce(sizes, "pairs", len(vocabulary))

    torch.manual_seed(settings.seed)
    models = Models(settings, torch.from_numpy(counts)).to(options.device)
    stages = build_stages(Workspace(models, train_set, valid_set, job.progress))
    trainer = Trainer(models, folder, options, job.progress)
    finish_run(trainer, models, partial(draw_plots, trainer.run(stages)))
