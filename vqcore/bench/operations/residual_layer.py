"""The whole forward of a `ResidualQuantizer` in eval mode, which keeps nothing between calls."""

import torch
from torch import Tensor

from vqcore.bench.cases import residual
from vqcore.bench.operation import Call, Contender, Operation, Problem
from vqcore.bench.residual import residual_work, stages_of, torch_loop, wrong_paths
from vqcore.nn import ResidualQuantizer


def _ours(problem: Problem) -> Call:
    x = problem.x
    layer = ResidualQuantizer(x.shape[-1], problem.k, problem.stages).to(x.device).eval()
    layer.load_state_dict(
        {f"stages.{i}.codebook": codes for i, codes in enumerate(stages_of(problem))}, strict=False
    )

    @torch.no_grad()
    def run() -> Tensor:
        return layer(x).indices

    return Call(run)


OPERATION = Operation(
    _ours,
    peers=[Contender("torch", torch_loop)],
    quick=[residual(4, 1024, 128, 75)],
    suites=["residual"],
    metric="wrong_rows",
    judge=wrong_paths,
    work=residual_work,
    batches=False,
)
