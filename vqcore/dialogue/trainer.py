"""From a corpus to a finished run folder."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import torch

from vqcore.dialogue.corpus import (
    HELD_OUT_FILES,
    TRAINING_FILES,
    VOCABULARY_FILE,
    Corpus,
    encode_pairs,
    is_stored,
    open_training_pairs,
)
from vqcore.dialogue.model import Models
from vqcore.dialogue.run import KIND, DialogueRun, load
from vqcore.dialogue.scan import scan_dataset
from vqcore.dialogue.settings import Settings, choose_settings
from vqcore.dialogue.stages import Workspace, build_stages
from vqcore.errors import UserError, option
from vqcore.progress import Progress
from vqcore.text import first_rules
from vqcore.text.choices import Choices
from vqcore.text.conversations import MAX_UNPACKED_MIB, Dataset, open_dataset
from vqcore.text.readers import Data, is_path, label_of
from vqcore.text.report import Report, report_lines
from vqcore.text.vocabulary import Vocabulary
from vqcore.training.folder import CHECKPOINT, CONFIG, RunConfig, RunFolder, checksum
from vqcore.training.loop import LoopOptions, Trainer
from vqcore.training.runs import finish_run, train_once

_VALIDATION_PAIRS = 10_000  # at most, after each epoch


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
    preset: str = "small",
    encoding: str = "utf-8",
    max_unpacked_mib: int = MAX_UNPACKED_MIB,
    text_column: str | int | None = None,
    prompt_column: str | int | None = None,
    reply_column: str | int | None = None,
    conversation_column: str | int | None = None,
    turn_separator: str | None = None,
    split_sentences: bool = False,
    dry_run: bool = False,
    device: str = "auto",
    precision: str = "auto",
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
    **overrides: Any,
) -> DialogueRun | Report:
    """Train in the folder `out`, or resume there, and return the finished run.

    `data` is "demo"; a file, folder or archive of subtitles, conversations or pairs; or a list of
    pairs. With `dry_run`, nothing is trained or written, and the result says what was read.
    `overrides` set fields of the preset, such as `model="lv"` or `free_bits=8`.
    """
    stored = None if dry_run else _DialogueFolder.required(out).begun_with(KIND, Settings)
    settings = choose_settings(preset, overrides, stored)
    options = LoopOptions.choose(settings, device, precision, checkpoint_seconds)
    ranks = options.ranks
    display = Progress(progress and ranks.rank == 0)
    choices, label = (
        Choices(
            text_column,
            prompt_column,
            reply_column,
            conversation_column,
            turn_separator,
            split_sentences,
        ),
        label_of(data),
    )
    opened = partial(open_dataset, data, encoding, max_unpacked_mib, choices)
    if dry_run:
        with opened() as dataset, scan_dataset(dataset, settings, display) as scan:
            return Corpus(scan, settings, label).report()
    folder = _DialogueFolder.required(out)
    ranks.require_same({"the settings": settings})

    def claim(claimed: ExitStack) -> None:
        if is_path(data) and data != "demo":
            folder.check_outside(Path(label))
        _claim_and_store(folder, opened, label, choices, settings, display, claimed)

    train_once(folder, options, display, claim, partial(_fit, folder, options, display))
    return load(folder.path, device=device)


def _claim_and_store(
    folder: RunFolder,
    opened: Callable[[bool], AbstractContextManager[Dataset]],
    source: str,
    choices: Choices,
    settings: Settings,
    progress: Progress,
    claimed: ExitStack,
) -> None:
    by_first_rules = not choices.given and first_rules.made_run(folder.path / CONFIG)
    with ExitStack() as reading:
        dataset = reading.enter_context(opened(by_first_rules))
        config = RunConfig(KIND, settings, {"sha256": dataset.sha256}, {})
        folder.check_free_for(config)
        if folder.holds(config) and (folder.finished or is_stored(folder)):
            claimed.enter_context(folder.claim(config))
            return
        if by_first_rules:  # it has stored no pairs, so its data is read as a new run's is
            dataset = reading.enter_context(opened(False))
        # Read before the folder is made, so that bad data leaves nothing behind.
        corpus = Corpus(
            reading.enter_context(scan_dataset(dataset, settings, progress)), settings, source
        )
        facts = {"source": source, "sha256": dataset.sha256, first_rules.READING: choices.given}
        checksums = {name: checksum(text) for name, text in corpus.text_files.items()}
        fresh = RunConfig(KIND, settings, facts | corpus.facts, checksums)
        claimed.enter_context(folder.claim(config if folder.holds(config) else fresh))
        _match_config(folder, fresh)
        for line in report_lines(corpus.report()):
            progress.say(line)
        corpus.store(folder)


def _match_config(folder: RunFolder, fresh: RunConfig) -> None:
    """The same files may give other pairs than they did to the vqcore that began the run."""
    stored = folder.read_config(KIND, Settings)
    if (stored.checksums, stored.data.get("pairs")) != (fresh.checksums, fresh.data["pairs"]):
        if (folder.path / CHECKPOINT).exists():
            raise UserError(
                f"{folder.path} has lost its training pairs, and its data now gives other ones: "
                f"choose another {option('out')}"
            )
        folder.write_config(fresh)


def _fit(folder: RunFolder, options: LoopOptions, progress: Progress) -> None:
    from vqcore.dialogue.plots import draw_plots  # matplotlib is slow to import

    with options.ranks.together():
        config = folder.read_config(KIND, Settings)
        settings: Settings = config.settings
        vocabulary = Vocabulary(folder.read_lines(VOCABULARY_FILE, config))
        with folder.reading(CONFIG):
            sizes = {name: int(size) for name, size in config.data["pairs"].items()}
        train_set, counts = open_training_pairs(folder, sizes["train"], len(vocabulary))
        valid = folder.read_lines(HELD_OUT_FILES["valid"], config)
    valid_set = encode_pairs(valid[:: -(-len(valid) // _VALIDATION_PAIRS)], vocabulary)
    progress.say(
        f"{', '.join(f'{size:,} {name}' for name, size in sizes.items())} pairs; "
        f"{len(vocabulary):,} words; {options.device}, "
        f"{'bfloat16' if options.bfloat16 else 'float32'}"
    )

    torch.manual_seed(settings.seed)
    models = Models(settings, torch.from_numpy(counts)).to(options.device)
    stages = build_stages(Workspace(models, train_set, valid_set, progress))
    trainer = Trainer(models, folder, options, progress)
    finish_run(trainer, models, partial(draw_plots, trainer.run(stages)))
