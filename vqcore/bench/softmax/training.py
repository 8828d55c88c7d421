"""The benchmark of an output layer's training step, for targets that follow Zipf's law."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqcore import reference
from vqcore.bench import timing
from vqcore.bench.operation import Call, Contender, Operation, Problem, Work
from vqcore.bench.softmax.words import SUITES, ByClass, checked_rows, new_layer, zipf_words
from vqcore.nn import HierarchicalSoftmax

# The mean loss, from hidden rows and their targets.
Loss = Callable[[Tensor, Tensor], Tensor]

# Where the adaptive softmax's head and tails may end, as shares of the vocabulary.
_CUTOFFS = [(1 / 15, 1 / 3), (1 / 30, 1 / 6), (1 / 60, 1 / 15, 1 / 3), (1 / 150, 1 / 30, 1 / 6)]


class Model(NamedTuple):
    loss: Loss
    parameters: list[Tensor]
    exact: Loss  # the same model in float64
    exact_gradients: Callable[[Tensor, Tensor], Sequence[Tensor]] | None = None  # of the parameters
    setting: str | None = None


class Step(NamedTuple):
    gradients: Sequence[Tensor | None]  # of the hidden rows, and then of the parameters
    model: Model


def _targets(problem: Problem) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return zipf_words(len(problem.x), problem.k, generator).to(problem.x.device)


def _step(model: Model, problem: Problem, updates: bool) -> Call:
    """With `updates`, a step includes plain SGD, at a rate too small to change a result."""
    hidden, target = problem.x.detach(), _targets(problem)
    leaves = [leaf.requires_grad_() for leaf in (hidden, *model.parameters)]
    optimizer = torch.optim.SGD(model.parameters, lr=1e-12)

    def step() -> Step:
        if not updates:
            loss = model.loss(hidden, target)
            return Step(torch.autograd.grad(loss, leaves, allow_unused=True), model)
        optimizer.zero_grad()
        hidden.grad = None
        model.loss(hidden, target).backward()
        optimizer.step()
        return Step([leaf.grad for leaf in leaves], model)

    return Call(step, model.setting)


def _fastest_step(
    models: Callable[[Problem], list[Model]], updates: bool, problem: Problem
) -> Call:
    steps = [_step(model, problem, updates) for model in models(problem)]
    return timing.fastest(lambda step: step.run(), steps, problem.x.device)


def _gradients_in_float64(
    layer: HierarchicalSoftmax, hidden: Tensor, target: Tensor
) -> list[Tensor]:
    """Of the layer's parameters, a class at a time: the reference would score every word."""
    wide, hidden, classes = copy.deepcopy(layer).double(), hidden.double(), layer.word_class[target]
    loss = F.cross_entropy(
        F.linear(hidden, wide.class_weight, wide.class_bias), classes, reduction="sum"
    )
    words = layer.word_class.argsort(stable=True)
    sizes = layer.word_class.bincount().tolist()
    parts = (each.split(sizes) for each in (words, wide.word_weight[words], wide.word_bias[words]))
    for number, (own, weight, bias) in enumerate(zip(*parts, strict=True)):
        answers = torch.searchsorted(own, target[classes == number])
        logits = F.linear(hidden[classes == number], weight, bias)
        loss = loss + F.cross_entropy(logits, answers, reduction="sum")
    return list(torch.autograd.grad(loss / len(hidden), list(wide.parameters())))


def _reference(layer: HierarchicalSoftmax) -> Loss:
    return partial(reference.hierarchical_cross_entropy, **layer.state_dict())


def _ours(sparse: bool, problem: Problem) -> list[Model]:
    layer = new_layer(problem.x, problem.k)
    layer.sparse = sparse
    exact_gradients = partial(_gradients_in_float64, layer)
    return [Model(layer, list(layer.parameters()), _reference(layer), exact_gradients)]


def _in_torch(
    layer: HierarchicalSoftmax,
    by_class: ByClass,
    word_logits: Callable[[Tensor, Tensor], Tensor],
    word_parameters: list[Tensor],
) -> list[Model]:
    """`word_logits` takes the rows in the order of their classes, and those classes."""

    def loss(hidden: Tensor, target: Tensor) -> Tensor:
        classes = layer.word_class[target]
        ordered, order = classes.sort()
        logits = word_logits(hidden.index_select(0, order), ordered)
        word_loss = F.cross_entropy(logits, by_class.place[target[order]])
        class_logits = F.linear(hidden, layer.class_weight, layer.class_bias)
        return F.cross_entropy(class_logits, classes) + word_loss

    parameters = [layer.class_weight, layer.class_bias, *word_parameters]
    return [Model(loss, parameters, _reference(layer))]


def _matmul_per_class(problem: Problem) -> list[Model]:
    """Each class has parameters of its own: none is gathered, and an unused one costs nothing."""
    layer = new_layer(problem.x, problem.k)
    by_class = ByClass(layer)
    weights, biases = ([row.clone() for row in part] for part in (by_class.weight, by_class.bias))

    def logits(hidden: Tensor, classes: Tensor) -> Tensor:
        groups = enumerate(hidden.split(classes.bincount().tolist()))
        return torch.cat([F.linear(rows, weights[i], biases[i]) for i, rows in groups if len(rows)])

    return _in_torch(layer, by_class, logits, [*weights, *biases])


def _grouped_matmul(problem: Problem) -> list[Model]:
    layer = new_layer(problem.x, problem.k)
    by_class = ByClass(layer, multiple=8)
    numbers = torch.arange(layer.num_classes, device=problem.x.device)

    def logits(hidden: Tensor, classes: Tensor) -> Tensor:
        ends = torch.searchsorted(classes, numbers, right=True, out_int32=True)
        products = F.grouped_mm(hidden, by_class.weight.mT, offs=ends)
        return products + by_class.bias.index_select(0, classes)

    return _in_torch(layer, by_class, logits, [by_class.weight, by_class.bias])


def _of_module(module: nn.Module, loss: Callable[..., Tensor], setting: str | None = None) -> Model:
    def exact(hidden: Tensor, target: Tensor) -> Tensor:
        return loss(copy.deepcopy(module).double(), hidden, target)

    return Model(partial(loss, module), list(module.parameters()), exact, setting=setting)


def _adaptive(problem: Problem) -> list[Model]:
    models = []
    for shares in _CUTOFFS:
        cutoffs = sorted({max(1, round(share * problem.k)) for share in shares})
        module = nn.AdaptiveLogSoftmaxWithLoss(problem.x.shape[1], problem.k, cutoffs).to(problem.x)
        models.append(_of_module(module, lambda m, *given: m(*given).loss, f"cutoffs {cutoffs}"))
    return models


def _full(problem: Problem) -> list[Model]:
    module = nn.Linear(problem.x.shape[1], problem.k).to(problem.x)
    return [_of_module(module, lambda m, x, target: F.cross_entropy(m(x), target))]


def _fused_full(problem: Problem) -> list[Model]:
    module = nn.Linear(problem.x.shape[1], problem.k, bias=False).to(problem.x)
    fused = vars(F)["linear_cross_entropy"]
    return [_of_module(module, lambda m, x, target: fused(x, m.weight, target))]


def _wrong_gradients(problem: Problem) -> Callable[[Step], float]:
    rows = checked_rows(problem.x)
    hidden, target = problem.x[rows].double().requires_grad_(), _targets(problem)[rows]
    tolerance = max(2e-3, 4 * torch.finfo(problem.x.dtype).eps)  # TF32 passes

    def share_wrong(actual: Tensor | None, expected: Tensor) -> float:
        assert actual is not None
        expected = expected.view(len(expected), -1)
        errors = (actual.to_dense().double().view_as(expected) - expected).norm(dim=1)
        lengths = expected.norm(dim=1)
        return 1 - (errors <= tolerance * lengths.clamp(min=lengths.mean())).double().mean().item()

    def judge(step: Step) -> float:
        """The share of wrong rows in the worst gradient. Only ours has its parameters' checked."""
        (expected,) = torch.autograd.grad(step.model.exact(hidden, target), hidden)
        of_hidden, *of_parameters = step.gradients
        assert of_hidden is not None
        shares = [share_wrong(of_hidden[rows], expected * len(hidden) / len(problem.x))]
        if step.model.exact_gradients:
            exact = step.model.exact_gradients(problem.x, _targets(problem))
            shares += map(share_wrong, of_parameters, exact)
        return max(shares)

    return judge


def _work(problem: Problem) -> Work:
    """Three products at each of two levels; the weights and the rows, and their gradients."""
    x = problem.x
    flops = 3 * 2 * 2 * x.numel() * math.isqrt(problem.k)
    return Work(len(x), flops, 2 * (x.nbytes + problem.k * x[0].nbytes), screened=False)


def _operation(sparse: bool = False, updates: bool = False) -> Operation:
    layers = {
        "torch": _matmul_per_class,
        "torch-grouped": _grouped_matmul,
        "adaptive-softmax": _adaptive,
        "full-softmax": _full,
    }
    if hasattr(F, "linear_cross_entropy"):
        layers["linear-cross-entropy"] = _fused_full
    peers = [
        Contender(name, partial(_fastest_step, make, updates)) for name, make in layers.items()
    ]
    ours = partial(_fastest_step, partial(_ours, sparse), updates)
    return Operation(ours, peers, SUITES, _wrong_gradients, work=_work)


OPERATIONS = {
    "softmax": _operation(),
    "sparse_softmax": _operation(sparse=True),
    "sparse_softmax_step": _operation(sparse=True, updates=True),
}
