"""Encoders built on a vector for each word: that alone, or as the words before it change it.

Neither sees past its own C tokens, which keeps a code easy for the prior to predict.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqcore.sentences.settings import Settings
from vqcore.text.batching import length_mask
from vqcore.text.vocabulary import EOS
from vqcore.training.precision import LSTM

# Neighbours that are not among this many commonest words all count as one.
_NEIGHBOURS = 300
_SPREAD = 0.15
_FADING = 4.0  # a word that was fully expected keeps exp(-_FADING) of its vector
_GUESS_WEIGHT = 5.0


def _neighbour_directions(text: Tensor, num_words: int, size: int) -> Tensor:
    """(V, size) unit vectors, close together for words that have the same words around them."""
    common = min(num_words, _NEIGHBOURS)
    counts = torch.zeros(num_words, 2, common)
    for side, shift in enumerate((1, -1)):
        neighbours = text.roll(shift).clamp_max(common - 1)
        counts[:, side].index_put_((text, neighbours), torch.tensor(1.0), accumulate=True)
    profiles = F.normalize(counts.sqrt(), dim=-1).flatten(1)
    profiles -= profiles.mean(0)
    axes = torch.linalg.eigh(profiles.T @ profiles).eigenvectors[:, -size:]
    return F.pad(F.normalize(profiles @ axes), (0, size - axes.shape[1]))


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
        self.embedding.weight.copy_(_neighbour_directions(text, num_words, size) * size**0.5)

    @torch.no_grad()
    def start_apart(self, text: Tensor) -> None:
        """At random, with common words furthest out. Those then get a code each, and the rare words
        that share one have nothing else in common, so their context can tell them apart."""
        lengths = (text.bincount(minlength=self.embedding.num_embeddings) + 1.0) ** _SPREAD
        size = self.embedding.embedding_dim
        scales = lengths / lengths.median() * size**0.5
        self.embedding.weight.copy_(F.normalize(self.embedding.weight) * scales[:, None])

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """As `Encoder`."""
        x = self.embedding(_filled_up(tokens, lengths, self.compression))
        return x.view(len(x), -1, self.compression * x.shape[2]), -(-lengths // self.compression)


class ContextEncoder(nn.Module):
    """Spends a code on what the earlier words do not tell.

    From those an LSTM guesses each word's vector. What the guess leaves over fades as far as the
    guess was right, and a linear layer joins every C such vectors. From the quantizer's gradient
    alone the LSTM would learn next to no use of context, hence the guesses' loss.
    """

    def __init__(self, settings: Settings, num_words: int) -> None:
        super().__init__()
        size, self.compression = settings.encoder_size, settings.compression
        self.embedding = nn.Embedding(num_words, size)
        self.lstm = LSTM(size, size, batch_first=True)
        self.guess = nn.Linear(size, size)
        self.projection = nn.Linear(self.compression * size, settings.latent_size, bias=False)
        nn.init.orthogonal_(self.projection.weight)

    @torch.no_grad()
    def start_from(self, text: Tensor, codebook_size: int) -> None:
        """Common words start in random directions, and k-means gives them codes of their own.

        Words too rare for that start with those that have the same neighbours, and share theirs.
        """
        num_words, size = self.embedding.weight.shape
        counts = text.bincount(minlength=num_words)[:, None] + 1.0
        borderline = counts.flatten().topk(min(codebook_size, num_words)).values[-1]
        own = counts / (counts + borderline)
        shared = _neighbour_directions(text, num_words, size) / 2
        self.embedding.weight.copy_(
            shared.lerp(F.normalize(self.embedding.weight), own) * size**0.5
        )

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """As `Encoder`."""
        return self.with_loss(tokens, lengths)[:2]

    def with_loss(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What `forward` gives, and the guesses' loss a token."""
        x = self.embedding(_filled_up(tokens, lengths, self.compression))  # (B, S * C, E)
        words = x.detach()  # or they would all move to where they are easy to guess
        states, _ = self.lstm(F.pad(words[:, :-1], (0, 0, 1, 0)))
        guess = self.guess(states).to(x.dtype)
        errors = (guess - words).square().mean(-1)[length_mask(lengths, x.shape[1])]
        expected = (guess.detach() * words).sum(-1) / words.square().sum(-1).clamp_min(1e-12)
        x = (x - guess) * (-_FADING * expected.clamp(0, 1)).exp()[..., None]
        x = self.projection(x.view(len(x), -1, self.projection.in_features)).to(words.dtype)
        # At a free length, the vectors would grow away from their codes between two clusterings.
        vectors = F.rms_norm(x, x.shape[2:], eps=1e-6)
        return vectors, -(-lengths // self.compression), _GUESS_WEIGHT * errors.mean()


def _filled_up(tokens: Tensor, lengths: Tensor, compression: int) -> Tensor:
    """(B, S * C), with <eos> after each sentence's end."""
    tokens = tokens.masked_fill(~length_mask(lengths, tokens.shape[1]), EOS)
    return F.pad(tokens, (0, -tokens.shape[1] % compression), value=EOS)
