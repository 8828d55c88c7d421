"""The checks. Each yields trials, which hold what to run and what the reference gives."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vqcore import ops, reference
from vqcore.check.hostile import hard_searches
from vqcore.ops.codebooks import METRICS
from vqcore.ops.softmax import top_words
from vqcore.ops.sums import cluster_sums, moving_averages


class Trial(NamedTuple):
    name: str
    run: Callable[..., Sequence[Any]]
    arguments: Sequence[Any]  # its tensors go to the device
    expected: Sequence[Any]
    tolerance: float  # of a result's largest element; integers must be equal


def _trial(
    name: str, ours: Callable, theirs: Callable, *arguments: Any, tolerance: float = 1e-5
) -> Trial:
    return Trial(name, ours, arguments, theirs(*arguments), tolerance)


def _searches(**question: Any) -> Iterator[Trial]:
    ours = partial(ops.nearest, **question)
    for name, x, codebook in hard_searches():
        indices, distances = reference.nearest(x, codebook, **question)
        real = torch.promote_types(x.dtype, torch.float32)
        yield Trial(name, ours, (x, codebook), (indices, distances.to(real)), 1e-5)


def _prepared() -> Iterator[Trial]:
    for trial in _searches():
        yield trial._replace(run=lambda x, codebook: ops.nearest(x, ops.prepare(codebook)))


def _extended() -> Iterator[Trial]:
    def run(x: Tensor, codebook: Tensor) -> Sequence[Tensor]:
        first, second, third = codebook.tensor_split(3)
        return ops.nearest(x, ops.prepare(first).extend(second).extend(third), k=3)

    x, codebook = torch.randn(20, 24).round(), torch.randn(130, 24).round()
    yield _trial("three segments", run, partial(reference.nearest, k=3), x, codebook)


def _within() -> Iterator[Trial]:
    """The radius is some pair's own distance."""
    for (name, x, codebook), metric in zip(hard_searches(), cycle(METRICS)):
        if x.dim() == 2:
            radius = reference.nearest(x[-3:], codebook, metric=metric)[1].median().item()
            *places, distances = reference.within(x, codebook, radius, metric=metric)
            expected = *places, distances.to(torch.promote_types(x.dtype, torch.float32))
            ours = partial(ops.within, metric=metric)
            yield Trial(f"{name}, {metric}", ours, (x, codebook, radius), expected, 1e-5)


def _among_rows() -> Iterator[Trial]:
    x = torch.randn(30, 24)[torch.randint(30, (300,))] + torch.randn(300, 24).round() / 8
    yield _trial("close pairs", ops.close_pairs, reference.close_pairs, x, 0.75)
    yield _trial("graph", ops.knn_graph, reference.knn_graph, x, 4)
    ours, theirs = (partial(_listed, module.deduplicate) for module in (ops, reference))
    yield _trial("duplicates", ours, theirs, x, 0.75)


def _listed(function: Callable[..., Tensor], *arguments: Any) -> list[Tensor]:
    return [function(*arguments)]


def _residual() -> Iterator[Trial]:
    stages = torch.randn(3, 140, 20) / torch.arange(1, 4)[:, None, None]
    for rows, beam in (2, 1), (400, 1), (30, 3):
        pair = (partial(module.residual_nearest, beam=beam) for module in (ops, reference))
        yield _trial(
            f"{rows} rows, beam {beam}", next(pair), next(pair), torch.randn(rows, 20), stages
        )


def _quantize() -> Iterator[Trial]:
    def run(quantize: Callable, x: Tensor, codebook: Tensor, mask: Tensor) -> list[Tensor]:
        leaves = x.detach().requires_grad_(), codebook.detach().requires_grad_()
        quantized, indices, commitment_loss, codebook_loss = quantize(*leaves, mask=mask)
        loss = quantized.sin().mean() + commitment_loss + 3 * codebook_loss
        return [quantized, indices, loss, *torch.autograd.grad(loss, leaves)]

    x, pair = torch.randn(700, 19), (partial(run, ops.quantize), partial(run, reference.quantize))
    yield _trial("many codes", *pair, x, torch.randn(90, 19), x[:, 0] > -1)
    yield _trial("one crowded code", *pair, x, torch.eye(2, 19) * 50, x[:, 0] > -1)


def _moving_averages() -> Iterator[Trial]:
    def ours(x: Tensor, indices: Tensor, codebook: Tensor) -> list[Tensor]:
        codebook, weights, idle = codebook.clone(), x.new_ones(9), indices.new_zeros(9)
        moving_averages(x, indices, codebook, weights, x.new_zeros(9), idle, 0.75)
        return [codebook, weights, cluster_sums(x, indices, 9)[0]]

    def theirs(x: Tensor, indices: Tensor, codebook: Tensor) -> list[Tensor]:
        sums = torch.zeros(9, 21, dtype=torch.float64).index_add_(0, indices, x.double())
        weights = 0.75 + 0.25 * indices.bincount(minlength=9)
        return [(0.75 * codebook + 0.25 * sums) / weights[:, None], weights, sums]

    rows = torch.randn(600, 21), torch.randint(8, (600,))
    yield _trial("one step", ours, theirs, *rows, torch.randn(9, 21))


def _kmeans() -> Iterator[Trial]:
    x = torch.randn(12, 10).repeat(30, 1) + torch.randn(360, 10) / 4
    start = torch.cat([x[:38], x[:2] + 100])  # two clusters start empty
    for metric in "euclidean", "cosine":
        seeded = reference.seed_centroids(x, 9, seed=1, metric=metric)
        fitted = reference.lloyd(x, start, max_iters=3, metric=metric)
        for form, split in ("whole", lambda x: x), ("in chunks", lambda x: x.split(200)):

            def seed(x: Tensor, split: Callable = split, metric: str = metric) -> list[Tensor]:
                return [ops.seed_centroids(split(x), 9, seed=1, metric=metric)]

            def fit(x: Tensor, start: Tensor, split: Callable = split, metric: str = metric) -> Any:
                return ops.lloyd(split(x), start, max_iters=3, metric=metric)

            yield Trial(f"{metric} seeding, {form}", seed, (x,), [seeded], 1e-5)
            yield Trial(f"{metric} Lloyd, {form}", fit, (x, start), fitted, 1e-5)


def _softmax_layer(dtype: torch.dtype) -> list[Tensor]:
    """The two weights, each word's class, and the two biases."""
    word_class = torch.randint(5, (150,)).clamp(max=3)
    shapes = (4, 24), (150, 24), (4,), (150,)
    *weights, class_bias, word_bias = ((torch.randn(shape) / 3).to(dtype) for shape in shapes)
    return [*weights, word_class, class_bias, word_bias]


def _softmax() -> Iterator[Trial]:
    def run(op: Callable, target: Tensor, *layer: Tensor, wide: bool = False) -> list[Tensor]:
        hidden, class_weight, word_weight, class_bias, word_bias = leaves = [
            (part.double() if wide else part).detach().requires_grad_()
            for part in layer
            if part.is_floating_point()
        ]
        biases = {"class_bias": class_bias, "word_bias": word_bias}
        loss = op(hidden, target, class_weight, word_weight, layer[3], **biases)
        return [loss, *(grad.to_dense() for grad in torch.autograd.grad(loss, leaves))]

    theirs = partial(run, reference.hierarchical_cross_entropy, wide=True)
    # From 1,024 rows on, CUDA splits a class's rows among blocks.
    for dtype, rows, sparse, tolerance in (
        (torch.float32, 1200, False, 1e-5),
        (torch.float32, 2, True, 1e-5),
        (torch.bfloat16, 1200, False, 2**-6),
        (torch.float64, 40, False, 1e-12),
    ):
        ours = partial(run, partial(ops.hierarchical_cross_entropy, sparse=sparse))
        given = torch.randint(150, (rows,)), torch.randn(rows, 24).to(dtype), *_softmax_layer(dtype)
        yield _trial(f"{rows} rows of {dtype}", ours, theirs, *given, tolerance=tolerance)


def _top_words() -> Iterator[Trial]:
    layer, hidden = _softmax_layer(torch.float32), torch.randn(9, 24)
    every_pair = hidden[:, None].expand(9, 150, 24), torch.arange(150).expand(9, 150)
    nats = reference.hierarchical_cross_entropy(
        *every_pair, *layer[:3], class_bias=layer[3], word_bias=layer[4], reduction="none"
    )
    yield Trial("five words", top_words, (hidden, 5, *layer), (-nats).topk(5), 1e-5)


CHECKS: dict[str, Callable[[], Iterator[Trial]]] = {
    "nearest": _searches,
    "cosine": partial(_searches, metric="cosine"),
    "inner product": partial(_searches, metric="inner_product"),
    "top k": partial(_searches, k=7),
    "prepare": _prepared,
    "extend": _extended,
    "within": _within,
    "among rows": _among_rows,
    "residual": _residual,
    "quantize": _quantize,
    "moving averages": _moving_averages,
    "k-means": _kmeans,
    "softmax": _softmax,
    "top words": _top_words,
}
