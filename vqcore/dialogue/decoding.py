"""From prompts to replies, as ids: beam search, MMI and sampling, on either model."""

import math
from dataclasses import InitVar, dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vqcore.dialogue.model import Decoder, DecoderState, LanguageModel, Models
from vqcore.errors import UserError, option
from vqcore.ops.arguments import any_integer_argument, real_argument
from vqcore.progress import Progress
from vqcore.text.batching import Sequences, batches_by_length
from vqcore.text.vocabulary import EOS, UNK
from vqcore.training.precision import evaluating
from vqcore.training.settings import check_fields, setting

DECODERS = ("lv", "mle", "mmi", "sample")
MAX_COUNT = 1000  # replies to a prompt

_HYPOTHESES_AT_ONCE = 512  # MMI and sampling hold a row of the vocabulary for each


@dataclass
class Decoding:
    """How to reply. The defaults are the paper's."""

    decoder: str = setting("lv", "lv, mle, mmi or sample; or lv+mmi, lv+sample and so on.")
    beam_size: int = setting(2, "Width of the beam.", low=1, high=MAX_COUNT)
    temperature: float = setting(0.35, "Of sample; lower is tamer.", above=0)
    mmi_weight: float = setting(0.45, "Of the language model's log-probability.", high=100)
    mmi_words: int = setting(6, "How many words of a reply mmi acts on.")
    radius: InitVar[float | None] = None  # of a shell to draw z from, instead of the prior

    def __post_init__(self, radius: float | None) -> None:
        check_fields(self)
        self.shell = radius
        if not self.parts <= set(DECODERS) or self.parts >= {"lv", "mle"}:
            raise UserError(
                f"{option('decoder')} must be one of {', '.join(DECODERS)}, or a combination "
                f"such as lv+mmi or lv+sample; got {self.decoder!r}"
            )
        if radius is not None and "lv" not in self.parts:
            raise UserError(
                f"{option('radius')} is for {option('decoder', 'lv')}, not {self.decoder}"
            )
        if radius is not None and not 0 <= real_argument(radius, "radius") <= 1000:
            raise UserError(f"{option('radius')} must be from 0 to 1000, got {radius}")

    @property
    def parts(self) -> set[str]:
        return set(self.decoder.split("+"))

    @property
    def is_random(self) -> bool:
        return bool(self.parts & {"lv", "sample"})

    def missing(self, models: Models) -> list[str]:
        needed = ["lv" if "lv" in self.parts else "mle", *["lm"] * ("mmi" in self.parts)]
        return [name for name in needed if name not in models.settings.models]

    def check(self, models: Models) -> None:
        if missing := self.missing(models):
            raise UserError(
                f"{option('decoder', self.decoder)} needs the {' and '.join(missing)} model, "
                f"and this run was trained with {option('model', models.settings.model)}"
            )


class AntiModel(NamedTuple):
    """MMI takes `weight` times this model's log-probability off the first `words` tokens."""

    model: LanguageModel
    weight: float
    words: int


class Scorer:
    """The objective of the next word, for a batch of partial replies of one length."""

    def __init__(
        self,
        decoder: Decoder,
        state: DecoderState,
        max_length: int,
        anti: AntiModel | None,
        *,
        may_copy: bool,
    ) -> None:
        self._may_copy = may_copy
        self.max_length, self.rows = max_length, len(state.hidden)
        self.device = state.hidden.device
        self._decoder, self._state, self._anti, self._length = decoder, state, anti, -1
        self._anti_state: DecoderState | None = anti and anti.model.start(self.rows)

    def advance(self, rows: Tensor, words: Tensor) -> None:
        """Go on with these rows, each after one more word. The first word is <eos>."""
        self._length += 1
        self._state, self._output = self._decoder.step(self._state.select(rows), words)
        if not self._may_copy:
            self._output = self._output._replace(pointer=None)
        if self._anti and self._anti_state and self._length < self._anti.words:
            state = self._anti_state.select(rows)
            self._anti_state, self._anti_output = self._anti.model.decoder.step(state, words)
        else:
            self._anti = None

    def scores(self) -> Tensor:
        """(N, V), with -inf for the words that may not come next."""
        scores = self._decoder.log_prob(self._output)
        if self._anti:
            scores -= self._anti.weight * self._anti.model.decoder.log_prob(self._anti_output)
        words = torch.arange(scores.shape[1], device=self.device)
        return scores.masked_fill_(self._is_banned(words), -math.inf)

    def best(self, k: int) -> tuple[Tensor, Tensor]:
        """Scores and words, (N, k + 2) at most, that include each row's k best."""
        k = min(k + 2, self._decoder.softmax.num_words)  # two may be banned
        # MMI and copying can prefer a word that the softmax ranks low, so they see them all.
        if self._anti or self._output.pointer or self._length == self.max_length:
            scores, words = self.scores().topk(k)
            return scores, words
        scores, words = self._decoder.softmax.topk(self._output.vectors, k)
        return scores.masked_fill(self._is_banned(words), -math.inf), words

    def _is_banned(self, words: Tensor) -> Tensor:
        if self._length == self.max_length:
            return words != EOS
        return (words == UNK) | ((words == EOS) & (self._length == 0))


def beam_search(scorer: Scorer, width: int) -> list[list[list[int]]]:
    """Each row's beam, best first, with no length normalisation.

    A finished reply keeps its place for as long as its score earns it, and costs no more work.
    """
    size, device = scorer.rows, scorer.device
    totals = torch.full((size, width), -math.inf, device=device)
    totals[:, 0] = 0
    tokens = torch.empty(size * width, 0, dtype=torch.int64, device=device)
    first_slots = torch.arange(size, device=device) * width
    live = first_slots  # the scorer's rows, as places in the flattened beams
    scorer.advance(torch.arange(size, device=device), torch.full_like(live, EOS))
    while True:
        scores, words = scorer.best(width)  # (live, C)
        # A finished reply has one extension, by <eos> and for nothing.
        gains = scores.new_full((size * width, scores.shape[1]), -math.inf)
        gains[:, 0] = 0
        extensions = torch.full_like(gains, EOS, dtype=torch.int64)
        gains[live], extensions[live] = scores, words

        totals, chosen = (totals.view(-1, 1) + gains).view(size, -1).topk(width)  # (size, width)
        parents = (first_slots[:, None] + chosen // gains.shape[1]).flatten()
        words = extensions.view(size, -1).gather(1, chosen).flatten()
        tokens = torch.cat([tokens[parents], words[:, None]], dim=1)

        going_on = ((words != EOS) & totals.flatten().isfinite()).nonzero()[:, 0]
        if not len(going_on):
            break
        scorer.advance(torch.searchsorted(live, parents[going_on]), words[going_on])
        live = going_on
    beams = zip(
        tokens.view(size, width, -1).tolist(), totals.isfinite().sum(1).tolist(), strict=True
    )
    return [[_before_end(row) for row in beam[:found]] for beam, found in beams]


def sample(scorer: Scorer, temperature: float, uniforms: Tensor) -> list[list[int]]:
    """Each word in proportion to p ** (1 / temperature), by `uniforms` (N, max_length + 1)."""
    tokens = torch.full(uniforms.shape, EOS, device=scorer.device)
    live = rows = torch.arange(scorer.rows, device=scorer.device)
    words = torch.full_like(live, EOS)
    for step in range(scorer.max_length):
        scorer.advance(rows, words)
        scores = scorer.scores().double()
        cumulative = ((scores - scores.amax(1, keepdim=True)) / temperature).exp_().cumsum_(1)
        mark = uniforms[live, step, None] * cumulative[:, -1:]
        words = torch.searchsorted(cumulative, mark, right=True)[:, 0]
        tokens[live, step] = words
        rows = (words != EOS).nonzero()[:, 0]
        live, words = live[rows], words[rows]
        if not len(live):
            break
    return [_before_end(row) for row in tokens.tolist()]


@evaluating()
def generate(
    models: Models, prompts: Sequences, how: Decoding, count: int, seed: int, progress: Progress
) -> list[list[list[int]]]:
    """`count` replies to each prompt: separate draws or, with nothing to draw, the beam's best.

    Each reply has its own random numbers, so it does not depend on the prompts around it.
    """
    how.check(models)
    if not 1 <= any_integer_argument(count, "count") <= MAX_COUNT:
        raise UserError(f"{option('count')} must be from 1 to {MAX_COUNT}, got {count}")
    draws = count if how.is_random else 1
    width = 1 if "sample" in how.parts else max(how.beam_size, count // draws)
    replies: dict[int, list[list[int]]] = {}
    batches = batches_by_length(prompts.lengths.repeat(draws), max(1, _HYPOTHESES_AT_ONCE // width))
    for jobs in progress.track(f"replying ({how.decoder})", batches):
        rngs = [np.random.default_rng([seed % 2**64, *divmod(job, draws)]) for job in jobs.tolist()]
        scorer = _start(models, *prompts.padded(jobs // draws, models.device), how, rngs)
        if "sample" in how.parts:
            uniforms = np.stack([rng.random(scorer.max_length + 1) for rng in rngs])
            drawn = sample(scorer, how.temperature, torch.from_numpy(uniforms).to(models.device))
            found = [[reply] for reply in drawn]
        else:
            found = beam_search(scorer, width)
        replies.update(zip(jobs.tolist(), found, strict=True))
    if how.is_random:
        return [[replies[i * draws + n][0] for n in range(draws)] for i in range(len(prompts))]
    # A tiny vocabulary may not have `count` replies.
    return [[replies[i][n % len(replies[i])] for n in range(count)] for i in range(len(prompts))]


def draw_latents(rngs: list[np.random.Generator], size: int, radius: float | None) -> Tensor:
    """(N, size), from the prior or uniform on a shell."""
    z = torch.from_numpy(np.stack([rng.standard_normal(size) for rng in rngs])).float()
    return z if radius is None else z * (radius / z.norm(dim=1, keepdim=True))


def _start(
    models: Models, prompts: Tensor, lengths: Tensor, how: Decoding, rngs: list[np.random.Generator]
) -> Scorer:
    if "lv" in how.parts:
        assert models.lv
        z = draw_latents(rngs, models.lv.latent_size, how.shell).to(models.device)
        decoder, state = models.lv.decoder, models.lv.start(prompts, lengths, z)
    else:
        assert models.mle
        decoder, state = models.mle.decoder, models.mle.start(prompts, lengths)
    anti = None
    if "mmi" in how.parts:
        assert models.lm
        anti = AntiModel(models.lm, how.mmi_weight, how.mmi_words)
    # Nothing tells of a prompt as well as its own words, so MMI with no z to follow would echo it.
    may_copy = "lv" in how.parts or not anti
    return Scorer(decoder, state, models.settings.max_length, anti, may_copy=may_copy)


def _before_end(tokens: list[int]) -> list[int]:
    return tokens[: tokens.index(EOS)]
