"""The benchmark of an output layer's training step, for targets that follow Zipf's law."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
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


class Step(NamedTuple):
    gradients: Sequence[Tensor | None]  # of the hidden rows, and then of the parameters
    exact: Loss  # the same model in float64
    exact_gradients: Callable[[Tensor, Tensor], Sequence[Tensor]] | None  # of the parameters


@dataclass(frozen=True)
class Training:
    """With `updates`, a step includes plain SGD, at a rate too small to change a result."""

    sparse: bool = False
    updates: bool = False


def _targets(problem: Problem) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return zipf_words(len(problem.x), problem.k, generator).to(problem.x.device)


def _step(
    training: Training,
    problem: Problem,
    loss: Loss,
    parameters: Iterable[Tensor],
    exact: Loss,
    exact_gradients: Callable[[Tensor, Tensor], Sequence[Tensor]] | None = None,
) -> Callable[[], Step]:
    hidden, target = problem.x.detach(), _targets(problem)
    leaves = [leaf.requires_grad_() for leaf in (hidden, *parameters)]
    optimizer = torch.optim.SGD(leaves[1:], lr=1e-12)

    def step() -> Step:
        if not training.updates:
            gradients = torch.autograd.grad(loss(hidden, target), leaves, allow_unused=True)
            return Step(gradients, exact, exact_gradients)
        optimizer.zero_grad()
        hidden.grad = None
        loss(hidden, target).backward()
        optimizer.step()
        return Step([leaf.grad for leaf in leaves], exact, exact_gradients)

    return step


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


def _ours(training: Training, problem: Problem) -> Call:
    layer = new_layer(problem.x, problem.k)
    layer.sparse = training.sparse
    exact = _reference(layer), partial(_gradients_in_float64, layer)
    return Call(_step(training, problem, layer, layer.parameters(), *exact))


def _matmul_per_class(training: Training, problem: Problem) -> Call:
    """Each class has parameters of its own: none is gathered, and an unused one costs nothing."""
    layer = new_layer(problem.x, problem.k)
    by_class = ByClass(layer)
    weights, biases = ([row.clone() for row in part] for part in (by_class.weight, by_class.bias))

    def loss(hidden: Tensor, target: Tensor) -> Tensor:
        classes = layer.word_class[target]
        order = classes.argsort()
        groups = hidden.index_select(0, order).split(classes.bincount().tolist())
        logits = [
            F.linear(rows, weights[i], biases[i]) for i, rows in enumerate(groups) if len(rows)
        ]
        class_logits = F.linear(hidden, layer.class_weight, layer.class_bias)
        return F.cross_entropy(class_logits, classes) + F.cross_entropy(
            torch.cat(logits), by_class.place[target[order]]
        )

    parameters = [layer.class_weight, layer.class_bias, *weights, *biases]
    return Call(_step(training, problem, loss, parameters, _reference(layer)))


def _grouped_matmul(training: Training, problem: Problem) -> Call:
    layer = new_layer(problem.x, problem.k)
    by_class = ByClass(layer, multiple=8)
    numbers = torch.arange(layer.num_classes, device=problem.x.device)

    def loss(hidden: Tensor, target: Tensor) -> Tensor:
        classes = layer.word_class[target]
        ordered, order = classes.sort()
        ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)
        logits = F.grouped_mm(hidden.index_select(0, order), by_class.weight.mT, offs=ends)
        class_logits = F.linear(hidden, layer.class_weight, layer.class_bias)
        return F.cross_entropy(class_logits, classes) + F.cross_entropy(
            logits + by_class.bias.index_select(0, ordered), by_class.place[target[order]]
        )

    parameters = [layer.class_weight, layer.class_bias, by_class.weight, by_class.bias]
    return Call(_step(training, problem, loss, parameters, _reference(layer)))


def _module_step(
    training: Training,
    problem: Problem,
    module: nn.Module,
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor],
) -> Callable[[], Step]:
    def exact(hidden: Tensor, target: Tensor) -> Tensor:
        return loss(copy.deepcopy(module).double(), hidden, target)

    return _step(training, problem, partial(loss, module.to(problem.x)), module.parameters(), exact)


def _adaptive(training: Training, problem: Problem) -> Call:
    steps = {}
    for shares in _CUTOFFS:
        cutoffs = sorted({max(1, round(share * problem.k)) for share in shares})
        module = nn.AdaptiveLogSoftmaxWithLoss(problem.x.shape[1], problem.k, cutoffs)
        steps[f"cutoffs {cutoffs}"] = _module_step(
            training, problem, module, lambda m, *a: m(*a).loss
        )
    setting = timing.fastest(lambda name: steps[name](), list(steps), problem.x.device)
    return Call(steps[setting], setting)


def _full(training: Training, problem: Problem) -> Call:
    module = nn.Linear(problem.x.shape[1], problem.k)
    return Call(
        _module_step(training, problem, module, lambda m, x, target: F.cross_entropy(m(x), target))
    )


def _fused_full(training: Training, problem: Problem) -> Call:
    def loss(module: nn.Module, x: Tensor, target: Tensor) -> Tensor:
        return vars(F)["linear_cross_entropy"](x, module.weight, target)

    module = nn.Linear(problem.x.shape[1], problem.k, bias=False)
    return Call(_module_step(training, problem, module, loss))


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
        (expected,) = torch.autograd.grad(step.exact(hidden, target), hidden)
        of_hidden, *of_parameters = step.gradients
        assert of_hidden is not None
        shares = [share_wrong(of_hidden[rows], expected * len(hidden) / len(problem.x))]
        if step.exact_gradients:
            exact = step.exact_gradients(problem.x, _targets(problem))
            shares += map(share_wrong, of_parameters, exact)
        return max(shares)

    return judge


def _work(problem: Problem) -> Work:
    """Three products at each of two levels; the weights and the rows, and their gradients."""
    x = problem.x
    flops = 3 * 2 * 2 * x.numel() * math.isqrt(problem.k)
    return Work(len(x), flops, 2 * (x.nbytes + problem.k * x[0].nbytes), screened=False)


def _operation(training: Training) -> Operation:
    layers = {
        "torch": _matmul_per_class,
        "torch-grouped": _grouped_matmul,
        "adaptive-softmax": _adaptive,
        "full-softmax": _full,
    }
    if hasattr(F, "linear_cross_entropy"):
        layers["linear-cross-entropy"] = _fused_full
    peers = [Contender(name, partial(make, training)) for name, make in layers.items()]
    return Operation(partial(_ours, training), peers, SUITES, _wrong_gradients, work=_work)


OPERATIONS = {
    "softmax": _operation(Training()),
    "sparse_softmax": _operation(Training(sparse=True)),
    "sparse_softmax_step": _operation(Training(sparse=True, updates=True)),
}
