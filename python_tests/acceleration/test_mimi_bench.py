"""`vqcore bench mimi`, with a small model in the place of the real one."""

import pytest
import torch
from acceleration.small_tokenizers import MIMI, transformers

from vqcore.bench.operation import Problem
from vqcore.bench.plan import plan
from vqcore.bench.quantize import mimi
from vqcore.errors import UserError


@pytest.fixture
def load(monkeypatch):
    mimi.mimi_quantizer_and_latents.cache_clear()
    yield lambda loader: monkeypatch.setattr(transformers.MimiModel, "from_pretrained", loader)
    mimi.mimi_quantizer_and_latents.cache_clear()


def test_both_contenders_are_judged_on_every_stage(load):
    load(lambda name: MIMI.build())
    (job,) = plan(["mimi"], cases=["10-seconds"])
    problem = Problem(job.case, torch.device("cpu"), torch.float32)
    judge = job.operation.judge(problem)
    for prepare in job.operation.ours, job.operation.peers[0].prepare:
        codes = prepare(problem).run().clone()
        assert codes.shape == (5, 1, 125) and judge(codes) == 0
        codes[-1] += 1
        assert judge(codes) == 1


def test_missing_weights_are_a_reason_to_skip(load):
    def fail(name):
        raise OSError("offline")

    load(fail)
    with pytest.raises(UserError, match="kyutai/mimi: offline"):
        plan(["mimi"], cases=["one-frame"])[0].case.rows()


def test_it_runs_only_when_its_suite_is_chosen():
    assert "mimi" not in {job.op for job in [*plan(), *plan(shapes=["9x16x8"])]}
    with pytest.raises(UserError, match="only on its own suite, mimi"):
        plan(["mimi"], shapes=["9x16x8"])
