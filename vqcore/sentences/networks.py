"""The encoder, generator and prior of the sentence VQ-VAE.

Shapes: B sentences of up to T tokens (with <eos>) and S = ceil(T / C) codes of d dimensions.
Padding is on the right, and no network lets it reach a real position.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vqcore.sentences.settings import Settings
from vqcore.sentences.softmax import TwoLevelSoftmax, WordSoftmax
from vqcore.text.batching import length_mask
from vqcore.text.vocabulary import EOS
from vqcore.training.dropout import Dropout
from vqcore.training.precision import LSTM

# On Penn Treebank these take a fifth of a full softmax's multiplications. Stored runs need them.
ADAPTIVE_CUTOFFS = (1000, 4000)


def _embedding(count: int, size: int) -> nn.Embedding:
    # At torch's scale of 1, a rare word's vector would stay the noise it started as.
    embedding = nn.Embedding(count, size)
    nn.init.normal_(embedding.weight, std=0.1)
    return embedding


def _convolve(convolution: nn.Conv1d, x: Tensor, lengths: Tensor) -> Tensor:
    """(B, T, in) -> (B, T / stride, out). Zeroed padding is what a sentence alone would see."""
    x = x * length_mask(lengths, x.shape[1])[..., None]
    return F.gelu(convolution(x.transpose(1, 2))).transpose(1, 2)


def _reverse(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverse each row of (B, T, H) within its length, so that the padding stays on the right."""
    batch, width, _ = x.shape
    steps = (lengths[:, None] - 1 - torch.arange(width, device=x.device)) % width
    rows = steps + width * torch.arange(batch, device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, rows.flatten()).view_as(x)


def draw_symbols(logits: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """One a row, on the CPU, by a form of the Gumbel-max trick that holds at temperature 0."""
    logits = logits.cpu().double()
    noise = torch.empty_like(logits).exponential_(generator=generator).log()
    return (logits - temperature * noise).argmax(-1)


class EncoderLayer(nn.Module):
    """A bidirectional LSTM, then a strided convolution.

    The directions are separate LSTMs because a packed sequence, the other way to keep padding from
    the backward one, takes torch off its fused CPU kernel.
    """

    def __init__(self, settings: Settings, stride: int) -> None:
        super().__init__()
        size, kernel = settings.encoder_size, settings.kernel_size
        self.stride = stride
        self.dropout = Dropout(settings.dropout)
        self.left_to_right = LSTM(size, size, batch_first=True)
        self.right_to_left = LSTM(size, size, batch_first=True)
        self.convolution = nn.Conv1d(2 * size, size, kernel, stride, padding=kernel // 2)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self.dropout(x)
        forwards, _ = self.left_to_right(x)
        backwards, _ = self.right_to_left(_reverse(x, lengths))
        x = self.dropout(torch.cat([forwards, _reverse(backwards, lengths)], dim=-1))
        return _convolve(self.convolution, x, lengths), -(-lengths // self.stride)


class Encoder(nn.Module):
    """log2(C) layers that each halve the length; at C = 1, one layer that keeps it."""

    def __init__(self, settings: Settings, num_words: int) -> None:
        super().__init__()
        strides = [2] * (settings.compression.bit_length() - 1) or [1]
        self.embedding = _embedding(num_words, settings.encoder_size)
        self.layers = nn.ModuleList(EncoderLayer(settings, stride) for stride in strides)
        self.projection = nn.Linear(settings.encoder_size, settings.latent_size)

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T) tokens -> (B, S, d) vectors, and how many of them each sentence has."""
        x = self.embedding(tokens)
        for layer in self.layers:
            x, lengths = layer(x, lengths)
        return self.projection(x).to(self.projection.weight.dtype), lengths


class Generator(nn.Module):
    """p(x | z): convolutions stretch the codes to one vector a token, which an LSTM reads."""

    def __init__(self, settings: Settings, num_words: int) -> None:
        super().__init__()
        size, hidden, kernel = settings.encoder_size, settings.hidden_size, settings.kernel_size
        self.compression = settings.compression
        self.use_length = settings.use_length
        self.word_dropout = settings.word_dropout
        self.stretch = min(2, settings.compression)
        inputs = [settings.latent_size] + [size] * (settings.compression.bit_length() - 2)
        self.upsampling = nn.ModuleList(
            nn.Conv1d(width, self.stretch * size, kernel, padding=kernel // 2) for width in inputs
        )
        self.embedding = None if settings.tie_embeddings else _embedding(num_words, hidden)
        self.dropout = Dropout(settings.dropout)
        self.lstm = LSTM(hidden + size, hidden, batch_first=True)
        cutoffs = ADAPTIVE_CUTOFFS if settings.softmax == "adaptive" else ()
        self.softmax = (
            TwoLevelSoftmax(hidden, num_words)
            if settings.softmax == "hierarchical"
            else WordSoftmax(hidden, num_words, cutoffs)
        )

    def forward(self, vectors: Tensor, counts: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
        """-log p(x | z) of each sentence, (B,), from (B, S, d) vectors and (B, T) tokens."""
        words = self._previous_words(tokens)
        hidden, _ = self._read(words, self._upsample(vectors, counts)[:, : tokens.shape[1]])
        return self._score(hidden, counts, tokens, lengths)

    def generate(self, vectors: Tensor, counts: Tensor) -> Tensor:
        """Greedy decoding: (B, S * C) tokens, all <eos> from the end of a sentence on."""
        context = self._upsample(vectors, counts)
        batch, width, _ = context.shape
        may_end, _ = self._endings(counts, width)
        tokens = counts.new_full((batch, width), EOS)
        word, state = tokens[:, 0], None
        ended = torch.zeros_like(word, dtype=torch.bool)
        for step in range(width):
            hidden, state = self._read(self._embed(word)[:, None], context[:, step, None], state)
            word = self.softmax.log_prob(hidden[:, 0], may_end[:, step]).argmax(-1)
            ended |= (word == EOS) | (step == counts * self.compression - 1)
            tokens[:, step] = word.masked_fill(ended, EOS)
        return tokens

    def _previous_words(self, tokens: Tensor) -> Tensor:
        words = self._embed(F.pad(tokens[:, :-1], (1, 0), value=EOS))
        if self.training:
            words = words * (torch.rand(*tokens.shape, 1, device=words.device) >= self.word_dropout)
        return words

    def _read(self, words: Tensor, context: Tensor, memory: Any = None) -> tuple[Tensor, Any]:
        """The softmax's (B, T, H) input, and the LSTM's memory after it."""
        return self.lstm(self.dropout(torch.cat([words.to(context), context], dim=-1)), memory)

    def _score(self, hidden: Tensor, counts: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
        width = tokens.shape[1]
        may_end, must_end = self._endings(counts, width)
        rows = (length_mask(lengths, width) & ~must_end).flatten().nonzero()[:, 0]
        hidden = self.dropout(hidden.flatten(0, 1).index_select(0, rows))  # (N, H)
        nats = self.softmax(hidden, tokens.flatten()[rows], may_end.flatten()[rows])
        return nats.new_zeros(tokens.numel()).index_copy(0, rows, nats).view_as(tokens).sum(1)

    def _embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, (self.embedding or self.softmax).weight)

    def _upsample(self, x: Tensor, lengths: Tensor) -> Tensor:
        for convolution in self.upsampling:
            x = _convolve(cast(nn.Conv1d, convolution), x, lengths)
            x = x.reshape(x.shape[0], x.shape[1] * self.stretch, -1)  # (B, S, 2H) -> (B, 2S, H)
            lengths = lengths * self.stretch
        return x

    def _endings(self, counts: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Where <eos> may come, and where it must: within the last code's C tokens."""
        remaining = counts[:, None] * self.compression - torch.arange(width, device=counts.device)
        may_end, must_end = remaining <= self.compression, remaining == 1
        return may_end | (not self.use_length), must_end & self.use_length


class Prior(nn.Module):
    """p(z): a language model of codes. Symbol K starts and ends a sequence: length has a cost."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.end = settings.codebook_size
        self.embedding = _embedding(self.end + 1, settings.hidden_size)
        self.dropout = Dropout(settings.dropout)
        self.lstm = LSTM(settings.hidden_size, settings.hidden_size, batch_first=True)
        self.output = nn.Linear(settings.hidden_size, self.end + 1)

    def forward(self, codes: Tensor, counts: Tensor) -> Tensor:
        """-log p(z) of each sequence with its end symbol, (B,), from (B, S) codes."""
        codes = codes.masked_fill(~length_mask(counts, codes.shape[1]), self.end)
        hidden, _ = self.lstm(self.dropout(self.embedding(F.pad(codes, (1, 0), value=self.end))))
        logits = self.output(self.dropout(hidden)).to(self.output.weight.dtype)  # (B, S + 1, K + 1)
        target = F.pad(codes, (0, 1), value=self.end)
        nats = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none")
        return (nats.view_as(target) * length_mask(counts + 1, target.shape[1])).sum(1)

    def log_probs(self, choices: Tensor) -> Tensor:
        """log p of each next symbol, (B, S + 1, K + 1), after (B, S, K) one-hot `choices`."""
        start = self.embedding.weight[self.end].expand(len(choices), 1, -1)
        embedded = choices @ self.embedding.weight[: self.end]
        hidden, _ = self.lstm(self.dropout(torch.cat([start.to(embedded), embedded], dim=1)))
        return self.output(self.dropout(hidden)).to(self.output.weight.dtype).log_softmax(-1)

    def sample(
        self, count: int, max_codes: int, temperature: float, generator: torch.Generator
    ) -> list[list[int]]:
        """Sequences of 1 to `max_codes` codes. `generator` is a CPU one, whatever the device."""
        device = self.output.weight.device
        codes = torch.full((count, max_codes + 1), self.end)
        code, state = codes[:, 0].clone(), None
        ended = torch.zeros(count, dtype=torch.bool)
        for step in range(max_codes):
            hidden, state = self.lstm(self.embedding(code.to(device))[:, None], state)
            logits = self.output(hidden[:, 0])
            if step == 0:
                logits[:, self.end] = -torch.inf
            codes[:, step] = code = draw_symbols(logits, temperature, generator)
            ended |= code == self.end
            if ended.all():
                break
        return [row[: row.index(self.end)] for row in codes.tolist()]
