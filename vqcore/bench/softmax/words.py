"""Words for the softmax's benchmarks. A problem's K is the vocabulary, and a word's id its rank."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vqcore.bench.cases import gaussian
from vqcore.nn import HierarchicalSoftmax

SUITES = {
    "quick": [gaussian(640, 10000, 128)],
    "words": [gaussian(rows, 30000, 576) for rows in (640, 4096)],
}

_CHECKED_ROWS = 128

_TOPICS = 32
_TRAINING_STEPS, _TRAINING_ROWS = 60, 2048


def zipf_words(count: int, vocabulary: int, generator: torch.Generator) -> Tensor:
    shares = 1 / torch.arange(1, vocabulary + 1, dtype=torch.float64)
    return torch.multinomial(shares, count, replacement=True, generator=generator)


def new_layer(x: Tensor, vocabulary: int) -> HierarchicalSoftmax:
    """The same weights on every call, on `x`'s device and in its dtype."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return HierarchicalSoftmax(x.shape[-1], vocabulary).to(x)


def trained_layer(x: Tensor, vocabulary: int) -> HierarchicalSoftmax:
    """Trained on other rows than `x`, in a made-up language.

    A Gaussian row's topic is the largest of its first features. Words follow Zipf's law: half of
    them from the start of the vocabulary, and half from the topic's own place in it.
    """
    layer = new_layer(x.float(), vocabulary)
    generator = torch.Generator().manual_seed(1)
    optimizer = torch.optim.Adam(
        [
            {"params": [layer.class_weight, layer.word_weight], "lr": 0.03},
            {"params": [layer.class_bias, layer.word_bias], "lr": 0.3},
        ],
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _TRAINING_STEPS)
    for _ in range(_TRAINING_STEPS):
        rows = torch.randn(_TRAINING_ROWS, x.shape[-1], generator=generator)
        starts = rows[:, :_TOPICS].argmax(1) * vocabulary // _TOPICS
        starts[::2] = 0
        words = (starts + zipf_words(len(rows), vocabulary, generator)) % vocabulary
        layer(rows.to(x.device), words.to(x.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return layer.to(x).requires_grad_(False)


class ByClass:
    """A layer's words as plain torch wants them: a block for each class, padded to one size."""

    def __init__(self, layer: HierarchicalSoftmax, multiple: int = 1) -> None:
        order = layer.word_class.argsort(stable=True)
        sizes = layer.word_class.bincount()
        self.place = torch.empty_like(order)  # (V), within the class
        self.place[order] = torch.cat([torch.arange(size) for size in sizes.tolist()]).to(order)

        width = -(-int(sizes.max()) // multiple) * multiple
        self.words = order.new_full((layer.num_classes, width), layer.num_words)
        self.words[layer.word_class[order], self.place[order]] = order
        self.weight = F.pad(layer.word_weight.detach(), (0, 0, 0, 1))[self.words]
        self.bias = F.pad(layer.word_bias.detach(), (0, 1), value=-torch.inf)[self.words]


def checked_rows(x: Tensor) -> slice:
    return slice(None, None, -(-len(x) // _CHECKED_ROWS))
