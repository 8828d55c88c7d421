"""Attention over the prompt's words, which also lets a decoder copy one (Merity et al. 2017).

A summary vector cannot hold a rare word, and those are the ones that a reply most gains from
repeating. Shapes are as in `model.py`, and V is the vocabulary.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vqcore.text.batching import length_mask


class PromptWords(NamedTuple):
    ids: Tensor  # (B, S)
    lengths: Tensor  # (B,)
    keys: Tensor  # (B, S, E)

    def select(self, rows: Tensor) -> "PromptWords":
        return PromptWords(*(part[rows] for part in self))


class Pointer(NamedTuple):
    """Where the next word comes from: a word of the prompt or, in the last place, the softmax."""

    ids: Tensor  # (B, S)
    log_weights: Tensor  # (B, T, S + 1)

    def nats(self, softmax_nats: Tensor, targets: Tensor) -> Tensor:
        """(B, T), from the softmax's own for the same (B, T) targets."""
        copied = self.log_weights[..., :-1].masked_fill(
            targets[..., None] != self.ids[:, None], -math.inf
        )
        generated = self.log_weights[..., -1:] - softmax_nats[..., None]
        return -torch.cat([copied, generated], dim=2).logsumexp(2)

    def log_prob(self, softmax_log_prob: Tensor) -> Tensor:
        """(B, V), from the softmax's own, where T is 1."""
        weights = self.log_weights[:, 0]
        copied = torch.zeros_like(softmax_log_prob).scatter_add_(1, self.ids, weights[:, :-1].exp())
        return torch.logaddexp(copied.log_(), softmax_log_prob + weights[:, -1:])


class Attention(nn.Module):
    def __init__(self, encoded_size: int, size: int, width: int, output_size: int) -> None:
        super().__init__()
        self.key = nn.Linear(encoded_size, size)
        self.query = nn.Linear(width, size + 1)
        self.output = nn.Linear(size, output_size)
        with torch.no_grad():
            self.query.bias[-1] = 4.0  # most words are not copies

    def remember(
        self, ids: Tensor, lengths: Tensor, vectors: Tensor, states: Tensor
    ) -> PromptWords:
        """From the prompt's (S, B, E) embeddings and the encoder's states at each of them."""
        return PromptWords(ids, lengths, (vectors + self.key(states)).transpose(0, 1).contiguous())

    def forward(self, states: Tensor, prompt: PromptWords) -> tuple[Tensor, Pointer]:
        """The decoder's (T, B, D) states -> a term of the softmax's input, and the pointer."""
        size = prompt.keys.shape[2]
        queries, generating = self.query(states).transpose(0, 1).split([size, 1], dim=2)
        scores = (queries @ prompt.keys.mT).float() * size**-0.5  # (B, T, S)
        is_word = length_mask(prompt.lengths, prompt.ids.shape[1])
        scores = scores.masked_fill(~is_word[:, None], -math.inf)
        log_weights = torch.cat([scores, generating.float()], dim=2).log_softmax(2)
        read = self.output(scores.softmax(2) @ prompt.keys)
        return read.transpose(0, 1), Pointer(prompt.ids, log_weights)
