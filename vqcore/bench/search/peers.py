"""The peers' nearest-code searches, tuned to a problem, and the judges of their results."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from vqcore import reference
from vqcore.bench.operation import Call, Problem, as_numpy
from vqcore.bench.timing import fastest
from vqcore.ops import nearest

Search = Callable[[Tensor, Tensor], Tensor]  # rows and codes to indices

# Scores held at once: from within a core's L2 cache to what fills a GPU.
_CHUNK_SCORES = {"cpu": (1 << 17, 1 << 19, 1 << 21, 1 << 23), "cuda": (1 << 23, 1 << 26, 1 << 29)}
# However many codes there are, fewer rows leave a matrix product bound by reading them.
_ROWS_TO_FILL_A_PRODUCT = 128
# Which of these is faster depends on the device and on the version of torch.
REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "min": lambda scores: scores.min(-1).indices,
    "argmin": lambda scores: scores.argmin(-1),
}
_ORACLE_ROWS = 2048
_ORACLE_TERMS = 1 << 29  # rows * K * d: a second or two of the float64 oracle


def expanded_scores(codes: Tensor) -> Callable[[Tensor], Tensor]:
    """|c|^2 - 2 x.c as one matrix product."""
    multiply = torch.addmm if codes.ndim == 2 else torch.baddbmm
    norms = codes.square().sum(-1).unsqueeze(-2)
    return lambda x: multiply(norms, x, codes.mT, alpha=-2)


def cdist_scores(codes: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.cdist(x, codes)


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
    total, count = x.shape[:-1].numel(), codes.shape[-2]
    sizes = {min(max(scores // count, 32), total) for scores in _CHUNK_SCORES[x.device.type]}
    sizes.add(max(*sizes, min(_ROWS_TO_FILL_A_PRODUCT, total)))
    reductions = REDUCTIONS if k is None else {"topk": lambda s: s.topk(k, largest=False).indices}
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
        norms, reduce = codes.square().sum(-1), REDUCTIONS[name]
        columns = codes.T.contiguous() if transposes else codes.T

        def search(x: Tensor) -> Tensor:
            return reduce(torch.addmm(norms, x, columns, alpha=-2))

        return search if rows >= len(x) else lambda x: torch.cat(list(map(search, x.split(rows))))

    sizes = {min(max(n // len(codes), 32), len(x)) for n in _CHUNK_SCORES[x.device.type]}
    searches = {s: make(s, codes) for s in product((False, True), REDUCTIONS, sorted(sizes))}
    best = fastest(lambda setting: searches[setting](x), list(searches), x.device)
    return partial(make, best), f"{best[2]} rows a chunk, {best[1]}{', transposed' * best[0]}"


@contextmanager
def _faiss_block(rows: int) -> Iterator[None]:
    import faiss

    before = faiss.cvar.distance_compute_blas_query_bs
    faiss.cvar.distance_compute_blas_query_bs = rows
    try:
        yield
    finally:
        faiss.cvar.distance_compute_blas_query_bs = before


def tuned_faiss(x: Tensor, codes: Tensor) -> tuple[Callable[[], AbstractContextManager], str]:
    """A context in which faiss has its best block size, and that setting in words."""
    import faiss

    queries, database = (as_numpy(t if t.ndim == 2 else t[0]) for t in (x, codes))

    def search(rows: int) -> None:
        with _faiss_block(rows):
            faiss.knn(queries, database, 1)

    rows = fastest(search, (4096, 1024, 256), x.device)
    return partial(_faiss_block, rows), f"{rows} rows a block"


def tuned_faiss_call(search: Callable[[], Any], rows: int) -> Call:
    """`search` under faiss's best block size or, for few rows, with or without its BLAS."""
    import faiss

    values: tuple[int, ...]
    if rows > 256:
        name, values, words = "query_bs", (4096, 1024, 256), "{} rows a block"
    else:
        name, values, words = "threshold", (0, 2**30), "BLAS from size {}"
    name, variables = f"distance_compute_blas_{name}", faiss.cvar
    before = getattr(variables, name)

    def run(value: int) -> Any:
        setattr(variables, name, value)
        try:
            return search()
        finally:
            setattr(variables, name, before)

    best = fastest(run, values, torch.device("cpu"))
    return Call(partial(run, best), words.format(best))


def _oracle_rows(problem: Problem) -> Tensor:
    """The rows of each problem in the batch that are checked: evenly spread, the last included."""
    batch, n = problem.x.shape[:-2].numel(), problem.x.shape[-2]
    count = min(_ORACLE_ROWS // batch, _ORACLE_TERMS // problem.codebook.numel())
    return torch.linspace(n - 1, 0, min(max(count, 32), n), dtype=torch.float64).round().long()


def wrong_rows(problem: Problem, **question: Any) -> Callable[[Any], float]:
    """Scores indices by the share of sampled rows that differ from the float64 oracle's."""
    rows = _oracle_rows(problem)
    expected = reference.nearest(problem.x[..., rows, :], problem.codebook, **question)[0].cpu()
    expected = expected.view(*problem.x.shape[:-2], len(rows), -1)

    def judge(indices: Any) -> float:
        actual = torch.as_tensor(indices).cpu().reshape(*problem.x.shape[:-1], -1)
        return (actual[..., rows, :] != expected).any(-1).double().mean().item()

    return judge


def inertia(problem: Problem, centroids: Any) -> float:
    """Measured here, since each library reports it for another moment and in its own precision."""
    centroids = torch.as_tensor(centroids).to(problem.x.device)
    return nearest(problem.x, centroids).distances.sum(dtype=torch.float64).item()
