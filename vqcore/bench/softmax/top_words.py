"""Each row's two likeliest words under a trained hierarchical softmax."""

import copy
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from vqcore.bench import timing
from vqcore.bench.cases import gaussian
from vqcore.bench.language import ByClass, checked_rows, trained_layer
from vqcore.bench.operation import Call, Contender, Operation, Problem, Work
from vqcore.nn import HierarchicalSoftmax

_BEST = 2

# The log-probabilities that a peer holds at once.
_CHUNK_SCORES = {"cpu": [1 << 22, 1 << 24], "cuda": [1 << 26, 1 << 28]}

_layers: WeakKeyDictionary[Problem, HierarchicalSoftmax] = WeakKeyDictionary()


def _layer(problem: Problem) -> HierarchicalSoftmax:
    """Trained once for all contenders."""
    if problem not in _layers:
        _layers[problem] = trained_layer(problem.x, problem.k)
    return _layers[problem]


def _ours(problem: Problem) -> Call:
    layer = _layer(problem)
    return Call(lambda: layer.topk(problem.x, min(_BEST, problem.k)).words)


def _all_log_probs(problem: Problem) -> Call:
    """As `log_prob` then `topk`, but faster: the words are kept in the order of their classes."""
    layer = _layer(problem)
    by_class = ByClass(layer)

    def best(rows: Tensor) -> Tensor:
        logits = F.linear(rows, by_class.weight.flatten(0, 1), by_class.bias.flatten())
        scores = logits.unflatten(1, by_class.bias.shape).log_softmax(2)
        scores += F.linear(rows, layer.class_weight, layer.class_bias).log_softmax(1)[..., None]
        return by_class.words.take(scores.flatten(1).topk(min(_BEST, problem.k)).indices)

    def run(chunk: int) -> Tensor:
        return torch.cat([best(rows) for rows in problem.x.split(chunk)])

    chunks = [scores // problem.k + 1 for scores in _CHUNK_SCORES[problem.x.device.type]]
    chunk = timing.fastest(run, chunks, problem.x.device)
    return Call(lambda: run(chunk), f"{chunk} rows")


def _wrong_words(problem: Problem) -> Callable[[Tensor], float]:
    rows = checked_rows(problem.x)
    exact = copy.deepcopy(_layer(problem)).double().log_prob(problem.x[rows])

    def judge(words: Tensor) -> float:
        # Words closer than this are tied, as far as float32 can tell.
        is_right = (exact.gather(1, words[rows]) - exact.topk(words.shape[1]).values).abs() < 1e-4
        return 1 - is_right.all(1).double().mean().item()

    return judge


def _work(problem: Problem) -> Work:
    x = problem.x
    return Work(len(x), 2 * x.numel() * problem.k, x.nbytes + problem.k * x[0].nbytes, False)


OPERATION = Operation(
    _ours,
    peers=[Contender("torch", _all_log_probs)],
    quick=[gaussian(640, 10000, 128)],
    suites=["words"],
    metric="wrong_rows",
    judge=_wrong_words,
    work=_work,
    batches=False,
)
