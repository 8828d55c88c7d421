"""An encoder that sees one word at a time, which makes its codes easy to predict and to invert."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqcore.sentences.settings import Settings
from vqcore.text.batching import length_mask
from vqcore.text.vocabulary import EOS

# Neighbours that are not among this many commonest words all count as one.
_NEIGHBOURS = 300
_SPREAD = 0.15


class WordEncoder(nn.Module):
    """Each of a vector's C slices stands for one word, and is quantized by itself."""

    def __init__(self, settings: Settings, num_words: int) -> None:
        super().__init__()
        self.compression = settings.compression
        self.embedding = nn.Embedding(num_words, settings.latent_size // settings.compression)

    @torch.no_grad()
    def start_at_neighbours(self, text: Tensor) -> None:
        """Words start close together if the same words stand before and after them in `text`."""
        num_words, size = self.embedding.weight.shape
        common = min(num_words, _NEIGHBOURS)
        counts = torch.zeros(num_words, 2, common)
        for side, shift in enumerate((1, -1)):
            neighbours = text.roll(shift).clamp_max(common - 1)
            counts[:, side].index_put_((text, neighbours), torch.tensor(1.0), accumulate=True)
        profiles = F.normalize(counts.sqrt(), dim=-1).flatten(1)
        profiles -= profiles.mean(0)
        axes = torch.linalg.eigh(profiles.T @ profiles).eigenvectors[:, -size:]
        self.embedding.weight[:, : axes.shape[1]] = F.normalize(profiles @ axes) * size**0.5

    @torch.no_grad()
    def start_apart(self, text: Tensor) -> None:
        """At random, with common words furthest out. Those then get a code each, and the rare words
        that share one have nothing else in common, so their context can tell them apart."""
        lengths = (text.bincount(minlength=self.embedding.num_embeddings) + 1.0) ** _SPREAD
        size = self.embedding.embedding_dim
        scales = lengths / lengths.median() * size**0.5
        self.embedding.weight.copy_(F.normalize(self.embedding.weight) * scales[:, None])

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """As `Encoder`. A sentence's last vector is filled up with <eos>."""
        tokens = tokens.masked_fill(~length_mask(lengths, tokens.shape[1]), EOS)
        x = self.embedding(F.pad(tokens, (0, -tokens.shape[1] % self.compression), value=EOS))
        return x.view(len(x), -1, self.compression * x.shape[2]), -(-lengths // self.compression)
