"""Runs each check on each path of a device."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from vqcore import _C
from vqcore.check import rounding
from vqcore.check.hardware import using_isa
from vqcore.check.ops import CHECKS, Trial

Paths = dict[str, Callable[[], AbstractContextManager[object]]]


class Verdict(NamedTuple):
    check: str
    path: str
    passed: bool
    detail: str


@contextmanager
def _screening(isa: str) -> Iterator[None]:
    _C.always_screen(True)
    try:
        with using_isa(isa):
            yield
    finally:
        _C.always_screen(False)


def paths_of(device: torch.device) -> Paths:
    """wgmma has not run on a card, and could hang one. So it is checked only where it is chosen."""
    if device.type == "cpu":
        paths: Paths = {}
        for isa in _C.available_isas():
            paths |= {isa: partial(using_isa, isa), f"{isa}, screened": partial(_screening, isa)}
        return paths
    names = ["plain"] + ["tensor"] * (torch.cuda.get_device_capability(device) >= (8, 0))
    names += ["wgmma"] * (os.environ.get("VQCORE_CUDA_PATH") == "wgmma")
    return {name: partial(patch.dict, os.environ, VQCORE_CUDA_PATH=name) for name in names}


def verdicts(device: torch.device, paths: Paths) -> Iterator[Verdict]:
    """The inputs are the same on every run."""
    for check, make_trials in CHECKS.items():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            trials = list(make_trials())
        for path, taking_it in paths.items():
            with taking_it():
                fault = next(filter(None, (_fault(trial, device) for trial in trials)), None)
            yield Verdict(check, path, not fault, fault or f"{len(trials)} input(s)")
    if "tensor" in paths:
        with paths["tensor"]():
            yield _rounding(device)


def _fault(trial: Trial, device: torch.device) -> str | None:
    try:
        moved = (each.to(device) if isinstance(each, Tensor) else each for each in trial.arguments)
        results = [result.detach().cpu() for result in trial.run(*moved)]
    except Exception as error:
        return f"{trial.name}: {_first_line(error)}"
    for place, (result, expected) in enumerate(zip(results, trial.expected, strict=True), 1):
        expected = torch.as_tensor(expected).detach().double()
        if result.shape != expected.shape:
            return f"{trial.name}: result {place} has shape {tuple(result.shape)}"
        size = expected.nan_to_num(0, 0, 0).abs().max().item() + torch.finfo(torch.float32).tiny
        allowed = trial.tolerance * size * result.is_floating_point()
        if wrong := int((~result.double().isclose(expected, 0, allowed, equal_nan=True)).sum()):
            return (
                f"{trial.name}: {wrong} of the {result.numel()} values of result {place} are wrong"
            )
    return None


def _rounding(device: torch.device) -> Verdict:
    verdict = partial(Verdict, "tensor-core rounding", "tensor")
    try:
        share = rounding.largest_error(device) / rounding.ALLOWED_ERROR
    except Exception as error:
        return verdict(False, _first_line(error))
    return verdict(share <= 1, f"{share:.0%} of the error that the bound allows")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
