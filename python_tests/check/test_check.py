"""`vqcore check` passes on sound kernels, and fails on broken ones."""

import json
from functools import partial

import emulator
import pytest
import torch
from emulator import mutations

from vqcore import _C
from vqcore.check import rounding, running
from vqcore.check.ops import CHECKS
from vqcore.cli import main
from vqcore.ops import assignment
from vqcore.ops.extension import compiled_ops

CPU = torch.device("cpu")


def only(monkeypatch, name):
    monkeypatch.setattr(running, "CHECKS", {name: CHECKS[name]} if name else {})


def test_it_passes_on_every_path_of_this_cpu(capsys):
    assert main(["check", "--device", "cpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"] and report["hardware"]
    assert len(report["checks"]) == len(CHECKS) * 2 * len(_C.available_isas())


def test_it_runs_every_compiled_op():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(running.verdicts(CPU, {"tensor": running.paths_of(CPU)["portable"]}))
    ran = {event.key.removeprefix("vqcore::") for event in profile.key_averages()}
    assert set(compiled_ops) - ran == {"_ambiguous"}  # which only the bench calls


def test_a_search_that_is_only_nearly_exact_fails_it(capsys, monkeypatch):
    def nearly(x, codebook):
        distances, indices = torch.cdist(x.float(), codebook.float()).square().min(-1)
        return assignment.Nearest(indices, distances)

    only(monkeypatch, "nearest")
    monkeypatch.setattr("vqcore.ops.nearest", nearly)
    assert main(["check", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED nearest" in printed and "values of result 1 are wrong" in printed


@pytest.mark.emulator
@pytest.mark.parametrize("path", ["plain", "tensor", "wgmma"])
def test_it_passes_on_the_emulator(path):
    paths = {path: partial(emulator.emulate, "sm_90", path=path)}
    assert [verdict for verdict in running.verdicts(CPU, paths) if not verdict.passed] == []


@pytest.mark.emulator
@pytest.mark.parametrize(
    "mutation", [("mma", "halves of the B fragment swapped"), ("wgmma", "rows not swizzled")]
)
def test_a_broken_kernel_fails_it(mutation, monkeypatch):
    only(monkeypatch, "nearest")
    mutations.choose(*mutation)
    path = {"mma": "tensor", "wgmma": "wgmma"}[mutation[0]]
    paths = {"broken": partial(emulator.emulate, "sm_90", path=path, kernels="mutants")}
    (verdict,) = running.verdicts(CPU, paths)
    assert not verdict.passed and "are wrong" in verdict.detail


def test_tensor_cores_that_keep_too_few_bits_fail_it(monkeypatch):
    def coarse(a, b, starts):
        terms = torch.cat([a.double() * b, starts[:, None]], 1)
        return ((terms * 2**22).trunc().sum(1) / 2**22).float()

    only(monkeypatch, None)
    monkeypatch.setattr(rounding, "tensor_core_sums", coarse)
    (verdict,) = running.verdicts(CPU, {"tensor": running.paths_of(CPU)["portable"]})
    assert not verdict.passed and "of the error that the bound allows" in verdict.detail


@pytest.mark.cuda
def test_it_passes_on_this_card():
    assert main(["check", "--device", "cuda"]) == 0
