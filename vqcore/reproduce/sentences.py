"""Trains and scores the models of the sentence paper's experiments."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from vqcore import sentences
from vqcore.errors import UserError, option
from vqcore.reproduce import PRESET_NAMES, language_model
from vqcore.reproduce.pretraining import read_records, train_with_shared_pretraining
from vqcore.reproduce.sentence_plan import LANGUAGE_MODEL, Experiment, experiments
from vqcore.reproduce.sentence_report import write_report
from vqcore.sentences.presets import PRESETS
from vqcore.sentences.run import HELD_OUT_FILES, KIND
from vqcore.sentences.settings import Settings
from vqcore.sentences.trainer import train_in
from vqcore.training.folder import RunFolder
from vqcore.training.job import Job, Kind, plan_job
from vqcore.training.settings import check_choice

_RESULT = "result.json"
_SET_BY_THE_PLAN = ("method", "codebook_size", "compression", "slices")


def reproduce(
    data: str, out: Path, preset: str, only: Sequence[str], device: str, overrides: dict[str, Any]
) -> str:
    """Runs what `out` lacks of the parts or runs in `only`, or of all. Returns the report."""
    check_choice("preset", preset, PRESET_NAMES)
    plan = list(experiments(preset))
    known = tuple(dict.fromkeys([e.part for e in plan] + [e.name for e in plan]))
    for name in only:
        check_choice("only", name, known)
    for name in _SET_BY_THE_PLAN:
        if name in overrides:
            raise UserError(f"each experiment has its own {option(name)}")

    chosen = [e for e in plan if not only or {e.part, e.name} & set(only)]
    shared = _settings_so_far(plan, out, preset) | overrides
    # All are planned first, so that a bad setting does not show only after hours.
    jobs = [
        plan_job(_kind(e), data, RunFolder(out / e.name), preset, shared | e.overrides, device)
        for e in chosen
    ]
    for number, (experiment, job) in enumerate(zip(chosen, jobs, strict=True), 1):
        if job.options.ranks.size > 1:
            raise UserError(
                f"start this without torchrun; {option('only')} spreads it over processes"
            )
        job.progress.say(f"\n{experiment.name} ({number} of {len(chosen)})")
        _run(experiment, out, job)

    folders = {e.name: RunFolder(out / e.name) for e in plan if (out / e.name / _RESULT).exists()}
    return write_report({name: _read_result(folder) for name, folder in folders.items()}, out)


def _kind(experiment: Experiment) -> Kind:
    kind = language_model.KIND if experiment.name == LANGUAGE_MODEL else KIND
    return replace(kind, presets={name: PRESETS[name] for name in PRESET_NAMES})


def _settings_so_far(plan: list[Experiment], out: Path, preset: str) -> dict[str, Any]:
    """The runs of one table must agree, so those still to come follow those that have begun."""
    settings: dict[str, Any] = {}
    for experiment in plan:
        stored = RunFolder(out / experiment.name).begun(_kind(experiment).name, Settings)
        if stored and stored.preset == preset:
            own = asdict(stored.settings) | stored.reading
            settings |= {name: own[name] for name in own if name not in experiment.overrides}
    return settings


def _run(experiment: Experiment, out: Path, job: Job) -> None:
    folder, device = RunFolder(out / experiment.name), str(job.options.device)
    if experiment.name == LANGUAGE_MODEL:
        train_in(folder, job, language_model.fit)
    else:
        train_with_shared_pretraining(folder, job, out / "pretraining")
    if (folder.path / _RESULT).exists():
        return

    result: dict[str, Any] = {"records": read_records(folder)}
    if experiment.name == LANGUAGE_MODEL:
        result |= language_model.LanguageModelRun(folder.path, device, True).evaluate()
    else:
        run = sentences.load(folder.path, device=device, progress=True)
        result |= run.evaluate(samples=experiment.samples)
        test_file = folder.path / HELD_OUT_FILES["test"]
        codes = run.encode(test_file.read_text(encoding="utf-8").splitlines())
        usage = np.bincount(list(chain.from_iterable(codes)), minlength=result["codebook_size"])
        result["usage"] = usage.tolist()
    folder.write(_RESULT, json.dumps(result).encode())


def _read_result(folder: RunFolder) -> dict[str, Any]:
    with folder.reading(_RESULT, "delete it to score the run again") as path:
        return dict(json.loads(path.read_bytes()))
