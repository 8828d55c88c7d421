"""The peers' nearest-code searches, each tuned to its problem."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vqcore.bench.operation import Call, Contender, Problem, as_numpy
from vqcore.bench.timing import fastest

Search = Callable[[Tensor, Tensor], Tensor]  # rows and codes to indices

# Scores held at once: from within a core's L2 cache to what fills a GPU.
_CHUNK_SCORES = {"cpu": (1 << 17, 1 << 19, 1 << 21, 1 << 23), "cuda": (1 << 23, 1 << 26, 1 << 29)}
# However many codes there are, fewer rows leave a matrix product bound by reading them.
_ROWS_TO_FILL_A_PRODUCT = 128
# Which of these is faster depends on the device and on the version of torch.
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "min": lambda scores: scores.min(-1).indices,
    "argmin": lambda scores: scores.argmin(-1),
}
_LONGEST_TREE_ROW = 8  # beyond it, a k-d tree visits nearly every code
# A search that takes seconds is tuned on a part of its rows, or of its codes.
_TRIAL_ROWS = {"cpu": 256, "cuda": 8192}
TRIAL_CODES = 2048


def expanded_scores(codes: Tensor) -> Callable[[Tensor], Tensor]:
    """|c|^2 - 2 x.c as one matrix product."""
    multiply = torch.addmm if codes.ndim == 2 else torch.baddbmm
    norms = codes.square().sum(-1).unsqueeze(-2)
    return lambda x: multiply(norms, x, codes.mT, alpha=-2)


def cdist_scores(codes: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.cdist(x, codes)


def _product_scores(codes: Tensor) -> Callable[[Tensor], Tensor]:
    negated = -codes.mT
    return lambda x: x @ negated


# Rows need not be normalized, as their lengths change no index.
_SCORERS: dict[str, dict[str, Callable]] = {
    "euclidean": {"torch": expanded_scores, "torch-cdist": cdist_scores},
    "cosine": {"torch": lambda codes: _product_scores(normalize(codes, dim=-1))},
    "inner_product": {"torch": _product_scores},
}


def trial_rows(x: Tensor) -> Tensor:
    return x[: _TRIAL_ROWS[x.device.type]]


def _chunk_sizes(x: Tensor, codes: Tensor) -> set[int]:
    total, count = x.shape[:-1].numel(), codes.shape[-2]
    return {min(max(scores // count, 32), total) for scores in _CHUNK_SCORES[x.device.type]}


def _search(
    x: Tensor, codes: Tensor, *, scorer: Callable, rows: int, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    if x.ndim == 2:
        score = scorer(codes)
        if rows >= len(x):
            return reduce(score(x))
        return torch.cat([reduce(score(chunk)) for chunk in x.split(rows)])
    if problems := rows // x.shape[1]:
        groups = zip(x.split(problems), codes.split(problems), strict=True)
        return torch.cat([reduce(scorer(some_codes)(some_x)) for some_x, some_codes in groups])
    search = partial(_search, scorer=scorer, rows=rows, reduce=reduce)
    return torch.stack(list(map(search, x, codes)))


def tuned_torch(
    x: Tensor, codes: Tensor, scorer: Callable = expanded_scores, k: int | None = None
) -> tuple[Search, str]:
    """Chunked torch at its best chunk size and reduction, and that setting in words."""
    sizes = _chunk_sizes(x, codes)
    sizes.add(max(*sizes, min(_ROWS_TO_FILL_A_PRODUCT, x.shape[:-1].numel())))
    reductions = _REDUCTIONS if k is None else {"topk": lambda s: s.topk(k, largest=False).indices}
    search = partial(_search, scorer=scorer)
    run, first = partial(search, x, codes), next(iter(reductions.values()))
    rows = fastest(lambda rows: run(rows=rows, reduce=first), sorted(sizes), x.device)
    name = fastest(lambda name: run(rows=rows, reduce=reductions[name]), list(reductions), x.device)
    return partial(search, rows=rows, reduce=reductions[name]), f"{rows} rows a chunk, {name}"


def cached_torch(
    x: Tensor, codes: Tensor
) -> tuple[Callable[[Tensor], Callable[[Tensor], Tensor]], str]:
    """What makes torch's leanest search of a fixed codebook like this one, and its setting."""

    def make(setting: tuple[bool, str, int], codes: Tensor) -> Callable[[Tensor], Tensor]:
        transposes, name, rows = setting
        norms, reduce = codes.square().sum(-1), _REDUCTIONS[name]
        columns = codes.T.contiguous() if transposes else codes.T

        def search(x: Tensor) -> Tensor:
            return reduce(torch.addmm(norms, x, columns, alpha=-2))

        return search if rows >= len(x) else lambda x: torch.cat(list(map(search, x.split(rows))))

    sizes = sorted(_chunk_sizes(x, codes))
    searches = {s: make(s, codes) for s in product((False, True), _REDUCTIONS, sizes)}
    best = fastest(lambda setting: searches[setting](x), list(searches), x.device)
    return partial(make, best), f"{best[2]} rows a chunk, {best[1]}{', transposed' * best[0]}"


def tuned_faiss(
    search: Callable[[], Any], rows: int, call: Callable[[], Any] | None = None
) -> Call:
    """`call`, or else `search` itself, under the setting at which faiss does `search` fastest.

    That is its block size or, for few rows, whether it uses its BLAS.
    """
    import faiss

    values: tuple[int, ...]
    if rows > 256:
        name, values, words = "query_bs", (4096, 1024, 256), "{} rows a block"
    else:
        name, values, words = "threshold", (0, 2**30), "BLAS from size {}"
    name, variables = f"distance_compute_blas_{name}", faiss.cvar
    before = getattr(variables, name)

    def run(work: Callable[[], Any], value: int) -> Any:
        setattr(variables, name, value)
        try:
            return work()
        finally:
            setattr(variables, name, before)

    best = fastest(partial(run, search), values, torch.device("cpu"))
    return Call(partial(run, call or search, best), words.format(best))


def _faiss(metric: str, k: int | None, problem: Problem) -> Call:
    import faiss

    x, codebook = as_numpy(problem.x), as_numpy(problem.codebook)
    kind = faiss.METRIC_L2 if metric == "euclidean" else faiss.METRIC_INNER_PRODUCT

    def search() -> Any:
        codes = codebook
        if metric == "cosine":
            codes = normalize(torch.from_numpy(codebook), dim=-1).numpy()
        return faiss.knn(x, codes, k or 1, kind)[1]

    return tuned_faiss(search, len(x))


def _torch(scorer: Callable, k: int | None, problem: Problem) -> Call:
    search, setting = tuned_torch(problem.x, problem.codebook, scorer, k)
    return Call(partial(search, problem.x, problem.codebook), setting)


def _kd_tree(problem: Problem) -> Call:
    from pykdtree.kdtree import KDTree

    x, codebook = as_numpy(problem.x), as_numpy(problem.codebook)
    if x.shape[1] > _LONGEST_TREE_ROW:
        raise ValueError(f"a k-d tree is tried up to d = {_LONGEST_TREE_ROW}")
    return Call(lambda: KDTree(codebook).query(x, sqr_dists=True)[1].astype("int64"))


def _compiled(problem: Problem) -> Call:
    def search(x: Tensor, codes: Tensor) -> Tensor:
        return expanded_scores(codes)(x).argmin(-1)

    torch.compiler.reset()  # past a few shapes, torch.compile would fall back to eager
    compiled = torch.compile(search, dynamic=False)
    chunks = problem.x.split(max((1 << 30) // problem.k, 1))
    return Call(lambda: torch.cat([compiled(chunk, problem.codebook) for chunk in chunks]))


def _with_batch_axis(problem: Problem) -> tuple[Tensor, Tensor]:
    x, codebook = problem.x, problem.codebook
    return (x, codebook) if x.ndim == 3 else (x[None], codebook[None])


def _flashlib(problem: Problem) -> Call:
    from flashlib.primitives.kmeans import euclid_assign_triton

    return Call(partial(euclid_assign_triton, *_with_batch_axis(problem)))


def _flashlib_cute(problem: Problem) -> Call:
    """Its fastest on Hopper, tuned by itself. It falls back to Triton where it does not apply."""
    from flashlib.primitives.kmeans import cutedsl_assign_euclid

    return Call(partial(cutedsl_assign_euclid, *_with_batch_axis(problem)))


def _flash_kmeans(problem: Problem) -> Call:
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton

    x, codebook = _with_batch_axis(problem)
    norms = x.float().square().sum(-1)  # untimed, in its favour: its Lloyd computes them once
    return Call(partial(euclid_assign_triton, x, codebook, norms))


def _torch_prepared(problem: Problem) -> Call:
    make_search, setting = cached_torch(problem.x, problem.codebook)
    return Call(partial(make_search(problem.codebook), problem.x), setting)


def flat_index(codes: np.ndarray) -> Any:
    import faiss

    index = faiss.IndexFlatL2(codes.shape[1])
    index.add(codes)
    index.sync_l2norms()
    return index


def _faiss_prepared(problem: Problem) -> Call:
    x, index = as_numpy(problem.x), flat_index(as_numpy(problem.codebook))
    return tuned_faiss(lambda: index.search(x, 1)[1], len(x))


def for_question(metric: str, k: int | None) -> list[Contender]:
    peers = [Contender("faiss", partial(_faiss, metric, k), "faiss", "cpu")]
    for name, scorer in _SCORERS[metric].items():
        peers.append(Contender(name, partial(_torch, scorer, k), batches=True))
    if metric == "euclidean" and k is None:
        peers += [
            Contender("pykdtree", _kd_tree, "pykdtree", "cpu"),
            Contender("torch-compile", _compiled, device="cuda"),
            Contender("flashlib", _flashlib, "flashlib", "cuda", batches=True),
            Contender("flashlib-cute", _flashlib_cute, "cutlass.cute", "cuda"),
            Contender("flash-kmeans", _flash_kmeans, "flash_kmeans", "cuda", batches=True),
        ]
    return peers


PREPARED = [
    Contender("faiss", _faiss_prepared, "faiss", "cpu"),
    Contender("torch", _torch_prepared),
]
