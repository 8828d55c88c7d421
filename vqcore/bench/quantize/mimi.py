"""The quantizer of transformers' Mimi, with its real weights, after `accelerate` and as loaded."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vqcore import reference
from vqcore.acceleration import accelerate
from vqcore.bench.cases import mimi_quantizer_and_latents
from vqcore.bench.operation import Call, Contender, Operation, Problem, Work, search_work

_ORACLE_FRAMES = 32


def _quantizer(problem: Problem) -> Any:
    return copy.deepcopy(mimi_quantizer_and_latents()[0]).to(problem.x)


def _latents(problem: Problem) -> Tensor:
    return problem.x.T[None].contiguous()


def _encode(quantizer: Any, problem: Problem) -> Call:
    latents, encode = _latents(problem), torch.inference_mode()(quantizer.encode)
    encode(latents[..., :1])  # the first call derives the codebooks, once for a model
    return Call(lambda: encode(latents))


@torch.no_grad()
def _wrong_frames(problem: Problem) -> Callable[[Any], float]:
    """Scores codes (Q, 1, T) by the share of sampled frames that differ in any stage."""
    count = len(problem.x)
    frames = torch.linspace(0, count - 1, min(count, _ORACLE_FRAMES)).long()
    expected = []
    for chain in _quantizer(problem).children():
        residual = chain.input_proj(_latents(problem))[0].T[frames]
        for stage in chain.layers:
            expected.append(reference.nearest(residual, stage.codebook.embed)[0])
            residual = residual - stage.codebook.embed[expected[-1]]
    exact = torch.stack(expected)
    return lambda codes: (codes[:, 0, frames] != exact).any(0).double().mean().item()


def _work(problem: Problem) -> Work:
    """The codes are half as wide as the latents."""
    search = search_work(problem, problem.k, problem.stages)
    return search._replace(flops=search.flops // 2, bytes=search.bytes // 2)


OPERATION = Operation(
    lambda problem: _encode(accelerate(_quantizer(problem)), problem),
    peers=[
        Contender(
            "transformers", lambda problem: _encode(_quantizer(problem), problem), "transformers"
        )
    ],
    quick=[],
    suites=["mimi"],
    metric="wrong_rows",
    judge=_wrong_frames,
    work=_work,
    batches=False,
    custom_cases=False,
)
