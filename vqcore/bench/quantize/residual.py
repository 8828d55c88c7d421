"""What the benchmarks of residual searches share: the stages, the peers and the judges."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vqcore import reference
from vqcore.bench.assignment import cached_torch
from vqcore.bench.operation import Call, Problem, Work, as_numpy, search_work
from vqcore.bench.timing import fastest

_ORACLE_ROWS = 32


def stages_of(problem: Problem) -> Tensor:
    """(Q, K, d) Gaussian codes, each stage as long as best shrinks a Gaussian residual."""
    dim = problem.x.shape[-1]
    share = min(2 * math.log(problem.k + 1) / dim, 0.75)  # of the variance, that a stage removes
    scales = (share * (1 - share) ** torch.arange(problem.stages)).sqrt() * problem.x.std().item()
    codes = torch.randn(problem.stages, problem.k, dim, generator=torch.Generator().manual_seed(1))
    return (codes * scales.nan_to_num(1)[:, None, None]).to(problem.x)


def torch_loop(problem: Problem) -> Call:
    x, codebooks = problem.x, stages_of(problem)
    make_search, setting = cached_torch(x, codebooks[0])
    stages = [(make_search(codebook), codebook) for codebook in codebooks]

    def run() -> Tensor:
        residual, indices = x, []
        for search, codebook in stages:
            indices.append(search(residual))
            residual = residual - codebook.index_select(0, indices[-1])
        return torch.stack(indices, -1)

    return Call(run, setting)


def faiss_quantizer(problem: Problem, beam: int = 1) -> Call:
    """With or without its tables of products between codes, which are made untimed."""
    import faiss

    x, bits = as_numpy(problem.x), (problem.k - 1).bit_length()
    if problem.k != 1 << bits or not 1 <= bits <= 16:
        raise ValueError("faiss needs K to be a power of two, from 2 to 65536")
    quantizer: Any = faiss.ResidualQuantizer(x.shape[-1], problem.stages, bits)
    faiss.copy_array_to_vector(as_numpy(stages_of(problem)).ravel(), quantizer.codebooks)
    quantizer.is_trained, quantizer.max_beam_size = True, beam
    table_bytes = 2 * (problem.stages * problem.k) ** 2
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
    return torch.from_numpy(faiss.unpack_bitstrings(result, problem.stages, bits)).long()


def wrong_paths(problem: Problem) -> Callable[[Any], float]:
    """The share of sampled rows with any index that is not the float64 oracle's."""
    rows = torch.linspace(len(problem.x) - 1, 0, min(_ORACLE_ROWS, len(problem.x))).round().long()
    expected = reference.residual_nearest(problem.x[rows], stages_of(problem))[0].cpu()
    return lambda result: (
        (_indices(problem, result)[rows] != expected).any(-1).double().mean().item()
    )


def squared_error(problem: Problem) -> Callable[[Any], float]:
    """The mean squared norm of what the chosen codes leave of a row."""
    x, codebooks = problem.x.double().cpu(), stages_of(problem).double().cpu()

    def judge(result: Any) -> float:
        pairs = zip(codebooks, _indices(problem, result).T, strict=True)
        return (x - sum(codes[chosen] for codes, chosen in pairs)).square().sum(-1).mean().item()

    return judge


def residual_work(problem: Problem, beam: int = 1) -> Work:
    return search_work(problem, problem.k, 1 + beam * (problem.stages - 1))
