"""The quantizer of transformers' Mimi, with its real weights, after `accelerate` and as loaded."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vqcore import reference
from vqcore.acceleration import accelerate
from vqcore.bench.cases import Case
from vqcore.bench.datasets import voice
from vqcore.bench.operation import Call, Contender, Operation, Problem, Work
from vqcore.bench.quantize.residual import ORACLE_ROWS
from vqcore.errors import UserError


@cache
def mimi_quantizer_and_latents() -> tuple[Any, Tensor]:
    """Kyutai's, and what its encoder makes of 10 s of `voice`. The first call downloads 385 MB."""
    try:
        from transformers import MimiModel

        model: Any = MimiModel.from_pretrained("kyutai/mimi")
    except (ImportError, OSError) as error:
        raise UserError(f"cannot load kyutai/mimi: {error}") from error
    latents = []
    projection = model.quantizer.semantic_residual_vector_quantizer.input_proj
    with projection.register_forward_pre_hook(lambda _, x: latents.append(x[0])), torch.no_grad():
        model.encode(voice(10, model.config.sampling_rate)[None, None], num_quantizers=1)
    return model.quantizer, latents[0][0].T


def _last_frames(count: int) -> Tensor:
    latents = mimi_quantizer_and_latents()[1]
    return latents[torch.arange(-count, 0) % len(latents)]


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
    frames = problem.spread_rows(ORACLE_ROWS)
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
    search = problem.search_work(problem.case.stages)
    return search._replace(flops=search.flops // 2, bytes=search.bytes // 2)


def _as_loaded(problem: Problem) -> Call:
    return _encode(_quantizer(problem), problem)


_FRAMES = {"one-frame": 1, "10-seconds": 125, "10-minutes": 7500}
_CASES = [Case(name, 2048, partial(_last_frames, n), stages=32) for name, n in _FRAMES.items()]

OPERATIONS = {
    "mimi": Operation(
        lambda problem: _encode(accelerate(_quantizer(problem)), problem),
        [Contender("transformers", _as_loaded, "transformers")],
        {"mimi": _CASES},
        _wrong_frames,
        work=_work,
        custom_cases=False,
    )
}
