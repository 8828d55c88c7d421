"""Each row's two likeliest words under a trained hierarchical softmax."""

import copy
from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from vqcore.bench import timing
from vqcore.bench.operation import Call, Contender, Operation, Problem, Work
from vqcore.bench.softmax.words import SUITES, ByClass, checked_rows, trained_layer
from vqcore.nn import HierarchicalSoftmax

_BEST = 2

# The log-probabilities that a peer holds at once.
_CHUNK_SCORES = {"cpu": [1 << 22, 1 << 24], "cuda": [1 << 26, 1 << 28]}


class TrainedProblem(Problem):
    @cached_property
    def layer(self) -> HierarchicalSoftmax:
        return trained_layer(self.x, self.k)


def _ours(problem: TrainedProblem) -> Call:
    layer = problem.layer
    return Call(lambda: layer.topk(problem.x, min(_BEST, problem.k)).words)


def _all_log_probs(problem: TrainedProblem) -> Call:
    """As `log_prob` then `topk`, but faster: the words are kept in the order of their classes."""
    layer = problem.layer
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


def _wrong_words(problem: TrainedProblem) -> Callable[[Tensor], float]:
    rows = checked_rows(problem.x)
    exact = copy.deepcopy(problem.layer).double().log_prob(problem.x[rows])

    def judge(words: Tensor) -> float:
        # Words closer than this are tied, as far as float32 can tell.
        is_right = (exact.gather(1, words[rows]) - exact.topk(words.shape[1]).values).abs() < 1e-4
        return 1 - is_right.all(1).double().mean().item()

    return judge


def _work(problem: TrainedProblem) -> Work:
    x = problem.x
    return Work(len(x), 2 * x.numel() * problem.k, x.nbytes + problem.k * x[0].nbytes, False)


OPERATIONS = {
    "topk": Operation(
        _ours,
        [Contender("torch", _all_log_probs)],
        SUITES,
        _wrong_words,
        work=_work,
        problem=TrainedProblem,
    )
}
