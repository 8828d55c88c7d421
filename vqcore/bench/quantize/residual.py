"""Residual searches: in prepared codebooks, through the layer, and with a beam."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vqcore import reference
from vqcore.bench.cases import Case, gaussian, randn
from vqcore.bench.operation import Call, Contender, Operation, Problem, Work, as_numpy
from vqcore.bench.search.peers import cached_torch
from vqcore.bench.timing import fastest
from vqcore.nn import ResidualQuantizer
from vqcore.ops import prepare, residual_nearest

ORACLE_ROWS = 32
_BEAM = 5


def _case(stages: int, k: int, d: int, n: int) -> Case:
    return replace(gaussian(n, k, d), name=f"{stages}-of-{n}x{k}x{d}", stages=stages)


def _stages(problem: Problem) -> Tensor:
    """(Q, K, d) Gaussian codes, each stage as long as best shrinks a Gaussian residual."""
    stages, dim = problem.case.stages, problem.x.shape[-1]
    share = min(2 * math.log(problem.k + 1) / dim, 0.75)  # of the variance, that a stage removes
    scales = (share * (1 - share) ** torch.arange(stages)).sqrt() * problem.x.std().item()
    codes = randn(stages, problem.k, dim, seed=1)
    return (codes * scales.nan_to_num(1)[:, None, None]).to(problem.x)


def _ours_prepared(problem: Problem) -> Call:
    x, prepared = problem.x, prepare(_stages(problem))
    return Call(lambda: residual_nearest(x, prepared).indices)


def _ours_with_beam(problem: Problem) -> Call:
    x, codebooks = problem.x, _stages(problem)
    return Call(lambda: residual_nearest(x, codebooks, beam=_BEAM).indices)


def _our_layer(problem: Problem) -> Call:
    """Its whole forward in eval mode, which keeps nothing between calls."""
    x = problem.x
    layer = ResidualQuantizer(x.shape[-1], problem.k, problem.case.stages).to(x.device).eval()
    layer.load_state_dict(
        {f"stages.{i}.codebook": codes for i, codes in enumerate(_stages(problem))}, strict=False
    )

    @torch.no_grad()
    def run() -> Tensor:
        return layer(x).indices

    return Call(run)


def _torch_loop(problem: Problem) -> Call:
    x, codebooks = problem.x, _stages(problem)
    make_search, setting = cached_torch(x, codebooks[0])
    stages = [(make_search(codebook), codebook) for codebook in codebooks]

    def run() -> Tensor:
        residual, indices = x, []
        for search, codebook in stages:
            indices.append(search(residual))
            residual = residual - codebook.index_select(0, indices[-1])
        return torch.stack(indices, -1)

    return Call(run, setting)


def _faiss(problem: Problem, beam: int = 1) -> Call:
    """With or without its tables of products between codes, which are made untimed."""
    import faiss

    x, bits = as_numpy(problem.x), (problem.k - 1).bit_length()
    if problem.k != 1 << bits or not 1 <= bits <= 16:
        raise ValueError("faiss needs K to be a power of two, from 2 to 65536")
    quantizer: Any = faiss.ResidualQuantizer(x.shape[-1], problem.case.stages, bits)
    faiss.copy_array_to_vector(as_numpy(_stages(problem)).ravel(), quantizer.codebooks)
    quantizer.is_trained, quantizer.max_beam_size = True, beam
    table_bytes = 2 * (problem.case.stages * problem.k) ** 2
    if can_tabulate := table_bytes < 1 << 30:
        quantizer.compute_codebook_tables()

    def run(tables: int) -> Any:
        quantizer.use_beam_LUT = tables
        return quantizer.compute_codes(x)

    best = fastest(run, [0, 1] if can_tabulate else [0], problem.x.device)
    return Call(lambda: run(best), "with tables" if best else "without tables")


def _indices(problem: Problem, result: Any) -> Tensor:
    """faiss packs each row's indices into bytes."""
    if isinstance(result, Tensor):
        return result.cpu()
    import faiss

    bits = (problem.k - 1).bit_length()
    return torch.from_numpy(faiss.unpack_bitstrings(result, problem.case.stages, bits)).long()


def _wrong_paths(problem: Problem) -> Callable[[Any], float]:
    """The share of sampled rows with any index that is not the float64 oracle's."""
    rows = problem.spread_rows(ORACLE_ROWS)
    expected = reference.residual_nearest(problem.x[rows], _stages(problem))[0].cpu()
    return lambda result: (
        (_indices(problem, result)[rows] != expected).any(-1).double().mean().item()
    )


def _squared_error(problem: Problem) -> Callable[[Any], float]:
    """The mean squared norm of what the chosen codes leave of a row."""
    x, codebooks = problem.x.double().cpu(), _stages(problem).double().cpu()

    def judge(result: Any) -> float:
        pairs = zip(codebooks, _indices(problem, result).T, strict=True)
        return (x - sum(codes[chosen] for codes, chosen in pairs)).square().sum(-1).mean().item()

    return judge


def _work(problem: Problem, beam: int = 1) -> Work:
    return problem.search_work(1 + beam * (problem.case.stages - 1))


_CODECS = (32, 1024, 128), (8, 2048, 256)  # the stages of EnCodec and of Mimi
_SUITES = {
    "quick": [_case(4, 1024, 128, 75)],
    "residual": [_case(*stages, n) for stages in _CODECS for n in (1, 8, 75, 750, 7500)],
}
_TORCH = Contender("torch", _torch_loop)

OPERATIONS = {
    "residual": Operation(
        _ours_prepared,
        [Contender("faiss", _faiss, "faiss", "cpu"), _TORCH],
        _SUITES,
        _wrong_paths,
        work=_work,
    ),
    "residual_layer": Operation(_our_layer, [_TORCH], _SUITES, _wrong_paths, work=_work),
    "beam": Operation(
        _ours_with_beam,
        [Contender("faiss", partial(_faiss, beam=_BEAM), "faiss", "cpu")],
        {"quick": [_case(4, 256, 64, 1000)], "beam": [_case(8, 256, 128, 10000)]},
        _squared_error,
        metric="squared_error",
        tolerance=1e-6,
        work=partial(_work, beam=_BEAM),
    ),
}
