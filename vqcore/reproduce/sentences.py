"""Trains and scores the models of the sentence paper's experiments."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from vqcore import sentences
from vqcore.errors import UserError, option
from vqcore.progress import Progress
from vqcore.reproduce.language_model import evaluate_language_model, train_language_model
from vqcore.reproduce.pretraining import read_records, train_with_shared_pretraining
from vqcore.reproduce.sentence_plan import LANGUAGE_MODEL, PRESETS, Experiment, experiments
from vqcore.reproduce.sentence_report import write_report
from vqcore.sentences.run import TEST_FILE
from vqcore.sentences.trainer import Job
from vqcore.text import first_rules
from vqcore.training.folder import CONFIG, RunFolder
from vqcore.training.loop import LoopOptions
from vqcore.training.settings import check_choice

_RESULT = "result.json"
_CHECKPOINT_SECONDS = 60.0
_SET_BY_THE_PLAN = ("method", "codebook_size", "compression", "slices")


def reproduce(
    data: str, out: Path, preset: str, only: Sequence[str], device: str, overrides: dict[str, Any]
) -> str:
    """Runs what `out` lacks of the parts or runs in `only`, or of all. Returns the report."""
    check_choice("preset", preset, tuple(PRESETS))
    plan = list(experiments(preset))
    known = tuple(dict.fromkeys([e.part for e in plan] + [e.name for e in plan]))
    for name in only:
        check_choice("only", name, known)
    for name in _SET_BY_THE_PLAN:
        if name in overrides:
            raise UserError(f"each experiment has its own {option(name)}")

    chosen = [e for e in plan if not only or {e.part, e.name} & set(only)]
    # All settings first, so that a bad one does not show only after hours.
    settings = [replace(PRESETS[preset], **overrides | e.overrides) for e in chosen]
    progress = Progress()
    # The runs share their pretraining, so all must read the data as the first one did.
    by_first_rules = any(map(first_rules.made_run, out.rglob(CONFIG)))
    for number, (experiment, own) in enumerate(zip(chosen, settings, strict=True), 1):
        progress.say(f"\n{experiment.name} ({number} of {len(chosen)})")
        options = LoopOptions.choose(own, device, "auto", _CHECKPOINT_SECONDS)
        if options.ranks.size > 1:
            raise UserError(
                f"start this without torchrun; {option('only')} spreads it over processes"
            )
        job = Job(data, "utf-8", own, options, progress, by_first_rules=by_first_rules)
        _run(experiment, out, job)

    folders = {e.name: RunFolder(out / e.name) for e in plan if (out / e.name / _RESULT).exists()}
    return write_report({name: _read_result(folder) for name, folder in folders.items()}, out)


def _run(experiment: Experiment, out: Path, job: Job) -> None:
    folder, device = RunFolder(out / experiment.name), job.options.device
    if experiment.name == LANGUAGE_MODEL:
        train_language_model(folder.path, job)
    else:
        train_with_shared_pretraining(folder.path, job, out / "pretraining")
    if (folder.path / _RESULT).exists():
        return

    result: dict[str, Any] = {"records": read_records(folder)}
    if experiment.name == LANGUAGE_MODEL:
        result |= evaluate_language_model(folder.path, device)
    else:
        run = sentences.load(folder.path, device=str(device), progress=True)
        result |= run.evaluate(samples=experiment.samples)
        codes = run.encode((folder.path / TEST_FILE).read_text(encoding="utf-8").splitlines())
        usage = np.bincount(list(chain.from_iterable(codes)), minlength=result["codebook_size"])
        result["usage"] = usage.tolist()
    folder.write(_RESULT, json.dumps(result).encode())


def _read_result(folder: RunFolder) -> dict[str, Any]:
    with folder.reading(_RESULT, "delete it to score the run again") as path:
        return dict(json.loads(path.read_bytes()))
