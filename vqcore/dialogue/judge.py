"""A dual encoder that scores how well a reply fits a prompt.

It shares no weight with the networks that write replies, so it favours none of them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqcore.dialogue.pairs import Batch
from vqcore.text.batching import length_mask


class _Side(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.Linear(size, size))

    def forward(self, bags: Tensor) -> Tensor:
        return bags + self.layers(bags)


class Judge(nn.Module):
    """Each side is a bag of words from one table, so a shared word counts from the start."""

    def __init__(self, num_words: int, size: int) -> None:
        super().__init__()
        self.words = nn.Parameter(torch.randn(num_words, size) * size**-0.5)
        self.prompt_side, self.reply_side = _Side(size), _Side(size)
        # It would add the same to every prompt's score, so AdamW would move it by rounding alone.
        self.prompt_side.layers[-1].register_parameter("bias", None)

    def forward(self, batch: Batch) -> Tensor:
        """The misfit of each pair, (B,). It compares the prompts of one reply, not replies."""
        return -(self._prompts(batch) * self._replies(batch)).sum(1)

    def nats(self, batch: Batch, rivals: Batch) -> Tensor:
        """Of picking each reply's own prompt from among that and all the prompts of `rivals`."""
        replies = self._replies(batch)
        own = (self._prompts(batch) * replies).sum(1, keepdim=True)
        scores = torch.cat([own, replies @ self._prompts(rivals).T], dim=1).float()
        return -scores.log_softmax(1)[:, 0]

    def _prompts(self, batch: Batch) -> Tensor:
        return self.prompt_side(self._bags(batch.prompts, batch.prompt_lengths))

    def _replies(self, batch: Batch) -> Tensor:
        return self.reply_side(self._bags(batch.replies, batch.reply_lengths))

    def _bags(self, ids: Tensor, lengths: Tensor) -> Tensor:
        words, starts = ids[length_mask(lengths, ids.shape[1])], lengths.cumsum(0) - lengths
        return F.embedding_bag(words, self.words, starts, mode="sum") * lengths[:, None].rsqrt()
