"""Entropies, in nats, of rows that pick each of d bits by itself. No array is N by 2**d."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from vqcore.nn._gradients import straight_through
from vqcore.ops.extension import without_autocast
from vqcore.ops.ranks import Ranks

# Far too small to show in an entropy, and a product of two stays out of the slow subnormal range.
_LEAST_LOG_PROBABILITY = -30.0
_LEAST_PROBABILITY = 1e-30


def _bit_log_probabilities(log_odds: Tensor) -> Tensor:
    """(N, d) -> (N, d, 2), of a bit being off and on."""
    limit = -_LEAST_LOG_PROBABILITY
    log_odds = log_odds.clamp(-limit, limit)
    return logsigmoid(torch.stack([-log_odds, log_odds], -1))


def row_entropies(log_odds: Tensor) -> Tensor:
    """(N, d) -> (N,). That of independent bits is the sum of theirs."""
    logs = _bit_log_probabilities(log_odds)
    return -(logs.exp() * logs).sum((1, 2))


def _code_probabilities(log_odds: Tensor) -> Tensor:
    """(N, d) -> (N, 2**d)."""
    logs = log_odds.new_zeros(log_odds.shape[0], 1)
    for bit in _bit_log_probabilities(log_odds).unbind(1):
        logs = torch.cat([logs + bit[:, :1], logs + bit[:, 1:]], 1)
    return logs.clamp_min(_LEAST_LOG_PROBABILITY).exp()


def batch_entropy(log_odds: Tensor, kept: Tensor, ranks: Ranks) -> Tensor:
    """That of the mean distribution of the rows where `kept` (N,) is 1, on all ranks.

    A code's probability is the product of those of its two halves. So the sum over the rows is a
    product of two matrices of N by 2**(d / 2).
    """
    first, second = (_code_probabilities(half) for half in log_odds.tensor_split(2, 1))
    with without_autocast(log_odds):
        sums = (first * kept.unsqueeze(1)).T @ second
    count = kept.sum()
    if ranks.size > 1:
        totals = ranks.all_reduce(torch.cat([sums.detach().flatten(), count.view(1)]))
        # Each rank holds its own rows' part of the gradient, and the wrapper will average them.
        sums, count = straight_through(totals[:-1].view_as(sums), sums * ranks.size), totals[-1]
    mean = sums / count.clamp_min(1)
    return -(mean * mean.clamp_min(_LEAST_PROBABILITY).log()).sum()
