"""The three networks, which differ only in where the decoder's first state comes from.

    lv   [h_x, z], with z from Q(z | x, y) in training and from N(0, I) when replying
    mle  h_x
    lm   nothing: a language model of replies, for MMI

B is the batch, S and T the prompt's and the reply's length, E the embedding size, D the width of
the decoder and Z the size of z.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqcore.dialogue.gru import GRU
from vqcore.dialogue.pairs import Batch
from vqcore.dialogue.settings import Settings
from vqcore.text.batching import length_mask
from vqcore.training.precision import AutocastSoftmax

_PADDING = -100


class Encoder(nn.Module):
    """The last states of a GRU in each direction, through one tanh layer.

    Two GRUs on padded batches, since packed sequences are several times slower on a CPU.
    """

    def __init__(self, settings: Settings, output_size: int) -> None:
        super().__init__()
        self.rightward = GRU(settings.embedding_size, settings.encoder_size)
        self.leftward = GRU(settings.embedding_size, settings.encoder_size)
        self.output = nn.Linear(2 * settings.encoder_size, output_size)

    def forward(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        """(S, B, E), (B,) -> (B, output_size)"""
        last, rows = lengths - 1, torch.arange(len(lengths), device=lengths.device)
        steps = torch.arange(len(vectors), device=lengths.device)[:, None]
        mirrored = (last - steps) % len(vectors)  # (S, B): the padding stays at the end
        backwards = vectors.gather(0, mirrored[..., None].expand_as(vectors))
        states = self.rightward(vectors)[0][last, rows], self.leftward(backwards)[0][last, rows]
        return self.output(torch.cat(states, dim=1)).tanh()


class DecoderState(NamedTuple):
    hidden: Tensor  # (B, D)
    context: Tensor  # (B, E), added to every input

    def select(self, rows: Tensor) -> "DecoderState":
        return DecoderState(self.hidden[rows], self.context[rows])


class Decoder(nn.Module):
    """A GRU under a two-level softmax. It also owns the embeddings, which the encoders share."""

    def __init__(self, settings: Settings, counts: Tensor, conditional: bool) -> None:
        super().__init__()
        size, self.width = settings.embedding_size, settings.hidden_size + settings.latent_size
        self.word_dropout = settings.word_dropout
        tied = settings.tie_embeddings
        self.gru = GRU(size, self.width)
        self.feed = nn.Linear(self.width, size) if settings.feed_context and conditional else None
        self.project = nn.Linear(self.width, size) if tied else nn.Identity()
        self.softmax = AutocastSoftmax(
            size if tied else self.width,
            len(counts),
            counts=counts if settings.classes == "frequency" else None,
            seed=settings.seed,
        )
        self.embedding = None if tied else nn.Parameter(torch.randn(len(counts), size))
        if tied:
            nn.init.normal_(self.softmax.word_weight, std=size**-0.5)

    def embed(self, words: Tensor) -> Tensor:
        if self.embedding is not None:
            return F.embedding(words, self.embedding)
        # A softmax wants vectors of length 1, and a GRU inputs with elements of about that size.
        weight = self.softmax.word_weight
        return F.embedding(words, weight) * (0.5 * math.sqrt(weight.shape[1]))

    def start(self, first: Tensor) -> DecoderState:
        """From the first hidden state, (B, D)."""
        return DecoderState(
            first, self.feed(first) if self.feed else first.new_zeros(len(first), 1)
        )

    def forward(self, first: Tensor, vectors: Tensor, replies: Tensor, lengths: Tensor) -> Tensor:
        """-log p of each reply, (B,). `vectors` (T, B, E) embed `replies` (B, T)."""
        # The padding is <eos>, so turning each reply by one puts an <eos> before its first word.
        inputs = vectors.roll(1, dims=0)
        if self.training and self.word_dropout:
            inputs = inputs * (torch.rand_like(inputs[..., :1]) >= self.word_dropout)
        state = self.start(first)
        outputs, _ = self.gru(inputs + state.context, state.hidden[None].to(inputs.dtype))
        targets = replies.masked_fill(~length_mask(lengths, replies.shape[1]), _PADDING).T
        nats = self.softmax(self.project(outputs), targets, reduction="none", ignore_index=_PADDING)
        return nats.sum(0)

    def step(self, state: DecoderState, words: Tensor) -> tuple[DecoderState, Tensor]:
        """Read one word (B,), <eos> at first. Gives the next state and the softmax's input."""
        _, hidden = self.gru((self.embed(words) + state.context)[None], state.hidden[None])
        return state._replace(hidden=hidden[0]), self.project(hidden[0])


class LanguageModel(nn.Module):
    def __init__(self, settings: Settings, counts: Tensor) -> None:
        super().__init__()
        self.decoder = Decoder(settings, counts, conditional=False)

    def first_state(self, prompts: Tensor) -> Tensor:
        return self.decoder.softmax.word_weight.new_zeros(len(prompts), self.decoder.width)

    def forward(self, batch: Batch) -> Tensor:
        """-log p(y), (B,)"""
        vectors = self.decoder.embed(batch.replies.T)
        first = self.first_state(batch.prompts)
        return self.decoder(first, vectors, batch.replies, batch.reply_lengths)


class EncoderDecoder(nn.Module):
    """DIAL-MLE. Its h_x is as wide as [h_x, z], so that the two decoders are alike."""

    def __init__(self, settings: Settings, counts: Tensor) -> None:
        super().__init__()
        self.decoder = Decoder(settings, counts, conditional=True)
        self.prompt_encoder = Encoder(settings, self.decoder.width)

    def first_state(self, prompts: Tensor, lengths: Tensor) -> Tensor:
        return self.prompt_encoder(self.decoder.embed(prompts.T), lengths)

    def forward(self, batch: Batch) -> Tensor:
        """-log p(y | x), (B,)"""
        prompts, replies = _embed_both(self.decoder, batch)
        first = self.prompt_encoder(prompts, batch.prompt_lengths)
        return self.decoder(first, replies, batch.replies, batch.reply_lengths)


class Draws(NamedTuple):
    """For N draws of z from Q(z | x, y)."""

    reconstruction: Tensor  # (N, B): -log p(y | z, x)
    log_ratio: Tensor  # (N, B): log Q(z | x, y) - log p(z)
    kl: Tensor  # (B,), in closed form
    mean: Tensor  # (B, Z), of Q


class LatentVariableModel(nn.Module):
    """DIAL-LV."""

    def __init__(self, settings: Settings, counts: Tensor) -> None:
        super().__init__()
        self.latent_size = settings.latent_size
        self.decoder = Decoder(settings, counts, conditional=True)
        self.prompt_encoder = Encoder(settings, settings.hidden_size)
        self.reply_encoder = Encoder(settings, settings.hidden_size)
        self.posterior = nn.Linear(2 * settings.hidden_size, 2 * settings.latent_size)

    def first_state(self, prompts: Tensor, lengths: Tensor, z: Tensor) -> Tensor:
        return torch.cat([self.prompt_encoder(self.decoder.embed(prompts.T), lengths), z], dim=1)

    def forward(self, batch: Batch, noise: Tensor) -> Draws:
        """`noise` (N, B, Z) is standard normal."""
        prompts, replies = _embed_both(self.decoder, batch)
        h_x = self.prompt_encoder(prompts, batch.prompt_lengths).float()
        h_y = self.reply_encoder(replies, batch.reply_lengths).float()
        mean, log_variance = self.posterior(torch.cat([h_x, h_y], dim=1)).float().chunk(2, dim=1)
        z = mean + (log_variance / 2).exp() * noise  # (N, B, Z)

        draws = len(noise)
        first = torch.cat([h_x.expand(draws, -1, -1), z], dim=2).flatten(0, 1)  # (N * B, D)
        reconstruction = self.decoder(
            first,
            replies.repeat(1, draws, 1),
            batch.replies.repeat(draws, 1),
            batch.reply_lengths.repeat(draws),
        )
        return Draws(
            reconstruction.view(draws, -1),
            (z.square() - noise.square() - log_variance).sum(2) / 2,
            (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2,
            mean,
        )


class Models(nn.Module):
    """What a run holds. `counts` (V,) set the softmax's classes, which loading then replaces."""

    def __init__(self, settings: Settings, counts: Tensor) -> None:
        super().__init__()
        self.settings = settings
        self.lv = LatentVariableModel(settings, counts) if "lv" in settings.models else None
        self.mle = EncoderDecoder(settings, counts) if "mle" in settings.models else None
        self.lm = LanguageModel(settings, counts) if "lm" in settings.models else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def _embed_both(decoder: Decoder, batch: Batch) -> tuple[Tensor, ...]:
    """(S, B, E) and (T, B, E) from one lookup, as each makes a gradient of the whole table."""
    vectors = decoder.embed(torch.cat([batch.prompts.T, batch.replies.T]))
    return vectors.split([batch.prompts.shape[1], batch.replies.shape[1]])
