"""The softmax's benchmarks on tiny shapes."""

import json

import pytest
import torch

from vqcore.bench.cases import gaussian
from vqcore.bench.plan import OPERATIONS
from vqcore.cli import main


@pytest.mark.parametrize("op", ["softmax", "sparse_softmax", "sparse_softmax_step", "topk"])
def test_every_peer_runs_and_is_right(capfd, op):
    status = main(["bench", op, "--shape", "300x53x64", "--repeats", "1", "--json"])
    (result,) = json.loads(capfd.readouterr().out)["results"]
    assert status == 0 and result["passed"] and result["ratio"]
    assert {(entry["skipped"], entry["score"]) for entry in result["contenders"]} == {(None, 0)}


def test_the_judges_count_wrong_rows():
    softmax, topk = OPERATIONS["softmax"], OPERATIONS["topk"]
    problem = topk.problem(gaussian(64, 20, 8), torch.device("cpu"), torch.float32)
    step = softmax.ours(problem).run()
    step.gradients[0][0] *= 1.1
    step.gradients[0][1] = torch.nan
    assert softmax.judge(problem)(step) == 2 / 64
    step.gradients[3][:5] += 1  # of the 20 words' weights
    assert softmax.judge(problem)(step) == 5 / 20

    words = topk.ours(problem).run()
    words[0] = words[0].flip(0)
    assert topk.judge(problem)(words) == 1 / 64
