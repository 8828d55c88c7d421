"""The generator's output layers. Each can rule out <eos>, and lend its weight to an embedding."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqcore.text.vocabulary import EOS
from vqcore.training.precision import AutocastSoftmax

_SKIPPED = -100


class WordSoftmax(nn.Module):
    """An adaptive softmax (Grave et al. 2017) over words ordered by frequency.

    The head scores the words below the first cutoff and one class for each later band; with no
    cutoffs it is a full softmax. Unlike torch's, its weight is one (V, H) matrix.
    """

    def __init__(self, hidden_size: int, num_words: int, cutoffs: tuple[int, ...]) -> None:
        super().__init__()
        edges = [0, *(cutoff for cutoff in cutoffs if cutoff < num_words), num_words]
        self.bands = list(pairwise(edges))
        self.band_sizes = [end - start for start, end in self.bands]
        self.weight = nn.Parameter(0.1 * torch.randn(num_words, hidden_size))
        self.bias = nn.Parameter(torch.zeros(num_words))
        self.class_weight = nn.Parameter(torch.zeros(len(self.bands) - 1, hidden_size))
        self.class_bias = nn.Parameter(torch.zeros(len(self.bands) - 1))

    @torch.no_grad()
    def start_at_unigram(self, counts: Tensor) -> None:
        log_shares = ((counts + 1) / (counts + 1).sum()).log()
        self.bias.copy_(log_shares)
        for index, (start, end) in enumerate(self.bands[1:]):
            self.class_bias[index] = log_shares[start:end].logsumexp(0)

    def forward(self, hidden: Tensor, target: Tensor, may_end: Tensor) -> Tensor:
        """-log p(target), (N,), from hidden (N, H). <eos> has no mass where not `may_end`."""
        weights, biases = self.weight.split(self.band_sizes), self.bias.split(self.band_sizes)
        head_target = target.clone()
        nats = torch.zeros_like(target, dtype=self.bias.dtype)
        for band, (start, end) in enumerate(self.bands[1:], 1):
            rows = ((target >= start) & (target < end)).nonzero()[:, 0]
            head_target[rows] = self.band_sizes[0] + band - 1
            logits = F.linear(hidden.index_select(0, rows), weights[band], biases[band])
            nats[rows] = F.cross_entropy(logits.to(nats), target[rows] - start, reduction="none")
        head = self._head(hidden, weights[0], biases[0], may_end)
        return nats + F.cross_entropy(head, head_target, reduction="none")

    def log_prob(self, hidden: Tensor, may_end: Tensor) -> Tensor:
        """(N, V)"""
        weights, biases = self.weight.split(self.band_sizes), self.bias.split(self.band_sizes)
        head = self._head(hidden, weights[0], biases[0], may_end).log_softmax(-1)
        words, classes = head[:, : self.band_sizes[0]], head[:, self.band_sizes[0] :]
        tails = [
            classes[:, band - 1, None]
            + F.linear(hidden, weights[band], biases[band]).log_softmax(-1)
            for band in range(1, len(self.bands))
        ]
        return torch.cat([words, *tails], dim=-1)

    def _head(self, hidden: Tensor, weight: Tensor, bias: Tensor, may_end: Tensor) -> Tensor:
        weight, bias = torch.cat([weight, self.class_weight]), torch.cat([bias, self.class_bias])
        logits = F.linear(hidden, weight, bias).to(bias.dtype)
        # Off the tape: an in-place edit would copy the gradient, which is zero there anyway.
        logits.detach()[:, EOS].masked_fill_(~may_end, -torch.inf)
        return logits


class TwoLevelSoftmax(nn.Module):
    """The fused hierarchical softmax, with the methods of `WordSoftmax`.

    Word w is in class ceil(sqrt(w)). Under Zipf's law that makes a target's class smallest on
    average, and <eos>, which is word 0, is alone in class 0.
    """

    def __init__(self, hidden_size: int, num_words: int) -> None:
        super().__init__()
        classes = torch.arange(num_words, dtype=torch.float64).sqrt().ceil().long()
        self.layer = AutocastSoftmax(hidden_size, num_words, num_classes=int(classes[-1]) + 1)
        self.layer.word_class.copy_(classes)
        nn.init.normal_(self.layer.word_weight, std=0.1)

    @property
    def weight(self) -> Tensor:
        return self.layer.word_weight

    @torch.no_grad()
    def start_at_unigram(self, counts: Tensor) -> None:
        self.layer.word_bias.copy_((counts + 1).log())
        self.layer.class_bias.copy_(self.layer.word_class.bincount(counts + 1.0).log())

    def forward(self, hidden: Tensor, target: Tensor, may_end: Tensor) -> Tensor:
        """Two calls, each of which skips the rows of the other."""
        nats = self.layer(hidden, target.where(may_end, _SKIPPED), reduction="none")
        class_bias = self.layer.class_bias.clone()
        class_bias[EOS] = -math.inf
        arguments = hidden, target.where(~may_end, _SKIPPED)
        return nats + torch.func.functional_call(
            self.layer, {"class_bias": class_bias}, arguments, {"reduction": "none"}
        )

    def log_prob(self, hidden: Tensor, may_end: Tensor) -> Tensor:
        scores = self.layer.log_prob(hidden).clone()
        scores[:, EOS].masked_fill_(~may_end, -math.inf)
        return scores.log_softmax(1)
