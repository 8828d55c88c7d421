"""An output layer for large vocabularies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqcore.nn._allocation import SelfInitialising, initialise_
from vqcore.ops.arguments import MAX_CODES, integer_argument, real_argument
from vqcore.ops.extension import without_autocast, working_dtype
from vqcore.ops.softmax import hierarchical_cross_entropy, top_words
from vqcore.ops.tracing import without_tracer_warnings
from vqcore.ops.validation import check_shape
from vqcore.rows import Array, Data, as_rows, as_tensor
from vqcore.rows.arrays import MAX_DIM, check_elements, check_readable

# The most log-probabilities that `sample` holds at once.
_SAMPLE_ELEMENTS = 1 << 24


class TopWords(NamedTuple):
    log_probs: Tensor
    words: Tensor


def _shares(counts: Array | Sequence[float], num_words: int) -> Tensor:
    """The unigram distribution. An unseen word counts half as much as the rarest seen one."""
    counts = as_tensor(list(counts) if isinstance(counts, Sequence) else counts, "counts")
    check_readable(counts, "counts")
    check_shape(counts.shape, "counts", (num_words,))
    counts = counts.detach().to("cpu", torch.float64)
    if not (counts.isfinite().all() and counts.min() >= 0 and counts.max() > 0):
        raise ValueError("counts must be finite, not negative, and not all zero")
    counts = counts.clamp(min=counts[counts > 0].min() / 2)
    return counts / counts.sum()


def _frequency_classes(shares: Tensor, num_classes: int) -> Tensor:
    """Bins of equal total sqrt(share), which minimises the expected size of a target's class."""
    mass, order = shares.sqrt().sort(descending=True, stable=True)
    rank = torch.arange(len(mass), device="cpu")
    bins = ((mass.cumsum(0) - mass / 2) / mass.sum() * num_classes).long()
    # Very frequent words would skip bins, and leave them empty.
    bins = rank + (bins.clamp(max=num_classes - 1) - rank).clamp(max=0).cummin(0).values
    return torch.empty_like(bins).scatter_(0, order, bins)


def _unigram_model(shares: Tensor, num_classes: int) -> dict[str, Tensor]:
    word_class = _frequency_classes(shares, num_classes)
    class_shares = word_class.bincount(shares)
    return {
        "word_class": word_class,
        "class_bias": class_shares.log(),
        "word_bias": (shares / class_shares[word_class]).log(),
    }


def _random_classes(num_words: int, num_classes: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(num_words, generator=generator, device="cpu") % num_classes


class HierarchicalSoftmax(SelfInitialising):
    """A softmax over about sqrt(num_words) classes, then one over the words of a class.

    Classes are random, by `seed`, and equal in size to within one word. Given `counts`, one for
    each word, they are bins of frequency, and the biases start at the unigram distribution.
    `word_weight` is (num_words, in_features) in word order, so it can be an embedding's weight.
    With `sparse`, it and `word_bias` get sparse gradients, as in `torch.nn.Embedding`.
    """

    word_class: Tensor
    sparse = False  # for modules that were pickled without it

    def __init__(
        self,
        in_features: int,
        num_words: int,
        *,
        num_classes: int | None = None,
        counts: Array | Sequence[float] | None = None,
        seed: int = 0,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        in_features = integer_argument(in_features, "in_features", 1, MAX_DIM)
        num_words = integer_argument(num_words, "num_words", 1, MAX_CODES)
        check_elements((num_words, in_features), "a weight of num_words by in_features")
        if num_classes is None:
            num_classes = math.isqrt(num_words - 1) + 1
        num_classes = integer_argument(num_classes, "num_classes", 1, num_words)
        if counts is None:
            seed = integer_argument(seed, "seed", -(2**63), 2**64 - 1)  # what a generator takes
        self.in_features, self.num_words, self.num_classes = in_features, num_words, num_classes

        self.sparse, self._seed = bool(sparse), seed
        self._shares = None if counts is None else _shares(counts, num_words)

        self.class_weight = nn.Parameter(torch.empty(num_classes, in_features))
        self.class_bias = nn.Parameter(torch.empty(num_classes))
        self.word_weight = nn.Parameter(torch.empty(num_words, in_features))
        self.word_bias = nn.Parameter(torch.empty(num_words))
        self.register_buffer("word_class", torch.empty(num_words, dtype=torch.int64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Return to the untrained state, classes included."""
        self._initialise_all()

    def forward(
        self, hidden: Array, target: Array, *, reduction: str = "mean", ignore_index: int = -100
    ) -> Tensor:
        """The cross-entropy of `target` (...) given `hidden` (..., in_features)."""
        return hierarchical_cross_entropy(
            hidden,
            target,
            self.class_weight,
            self.word_weight,
            self.word_class,
            class_bias=self.class_bias,
            word_bias=self.word_bias,
            reduction=reduction,
            ignore_index=ignore_index,
            sparse=self.sparse,
        )

    def log_prob(self, hidden: Data) -> Tensor:
        """Every word's log-probability, (..., num_words). It costs as much as a full softmax."""
        hidden = self._checked(hidden)
        with without_tracer_warnings():
            check_elements((*hidden.shape[:-1], self.num_words), "a result")
            for name in "class_weight", "class_bias", "word_weight", "word_bias", "word_class":
                check_readable(getattr(self, name), name)
        real = working_dtype(hidden, self.class_weight, self.word_weight)
        rows = hidden.reshape(-1, self.in_features).to(real)
        with without_autocast(hidden):
            classes = F.linear(rows, self.class_weight.to(real), self.class_bias.to(real))
            words = F.linear(rows, self.word_weight.to(real), self.word_bias.to(real))
            index = self.word_class.expand_as(words)
            peaks = torch.full_like(classes, -math.inf)
            peaks = peaks.scatter_reduce(1, index, words.detach(), "amax")
            words = words - peaks.gather(1, index)
            sums = torch.zeros_like(classes).scatter_add(1, index, words.exp())
            classes = classes.masked_fill(sums == 0, -math.inf).log_softmax(1)
            words = words + (classes - sums.clamp(min=0.5).log()).gather(1, index)
        return words.view(*hidden.shape[:-1], self.num_words)

    def topk(self, hidden: Data, k: int) -> TopWords:
        """The k likeliest words, best first and ties to the lowest, with no gradient.

        It is exact, and skips each class that is less likely than the k-th word found so far.
        """
        hidden, k = self._rows(hidden), integer_argument(k, "k", 1, self.num_words)
        weights, biases = (self.class_weight, self.word_weight), (self.class_bias, self.word_bias)
        return TopWords(*top_words(hidden, k, *weights, self.word_class, *biases))

    @torch.no_grad()
    def sample(
        self, hidden: Data, temperature: float = 1.0, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """One word for each row, in proportion to p(word) ** (1 / temperature). 0 is greedy."""
        temperature = real_argument(temperature, "temperature")
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
        if temperature == 0:
            return self.topk(hidden, 1).words[..., 0]
        hidden = self._checked(hidden)
        words = []
        for rows in hidden.reshape(-1, self.in_features).split(
            _SAMPLE_ELEMENTS // self.num_words + 1
        ):
            scores = self.log_prob(rows)
            scores -= scores.amax(1, keepdim=True)
            scores /= max(temperature, torch.finfo(scores.dtype).tiny)
            words.append(torch.multinomial(scores.exp_(), 1, generator=generator))
        return torch.cat(words).view(hidden.shape[:-1])

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.num_words}, num_classes={self.num_classes}"
        return sizes + ", sparse=True" * self.sparse

    def _initialise(self, name: str) -> None:
        tensor = getattr(self, name)
        if name in ("class_weight", "word_weight"):
            nn.init.uniform_(tensor, -(self.in_features**-0.5), self.in_features**-0.5)
        elif self._shares is not None:
            initialise_(tensor, _unigram_model(self._shares, self.num_classes)[name])
        elif name == "word_class":
            initialise_(tensor, _random_classes(self.num_words, self.num_classes, self._seed))
        else:
            nn.init.zeros_(tensor)

    def _rows(self, hidden: Data) -> Tensor:
        rows = as_rows(hidden, "hidden")
        return rows if isinstance(hidden, Tensor) else rows.to(self.word_class.device)

    def _checked(self, hidden: Data) -> Tensor:
        hidden = self._rows(hidden)
        with without_tracer_warnings():
            if hidden.shape[-1:] != (self.in_features,):
                raise ValueError(
                    f"hidden must have shape (..., {self.in_features}), got {tuple(hidden.shape)}"
                )
            check_readable(hidden, "hidden")
        return hidden
