"""The paper's Tables 2 and 4, and the likelihood of held-out pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from vqcore.dialogue import metrics
from vqcore.dialogue.decoding import DECODERS, Decoding, generate
from vqcore.dialogue.judge import Judge
from vqcore.dialogue.likelihood import latent_bounds, reply_nats
from vqcore.dialogue.model import EncoderDecoder, Models
from vqcore.dialogue.pairs import Pairs
from vqcore.progress import Progress
from vqcore.text.batching import Sequences
from vqcore.text.vocabulary import EOS

Figures = dict[str, Any]
Ids = list[list[int]]  # each prompt ends in <eos>; no reply does

# In units of the square root of z's size. The paper's 0, 4, 8, 12 and 16 are these at size 64.
_SHELL_RADII = (0.0, 0.5, 1.0, 1.5, 2.0)
_SHELL_PROMPTS, _SHELL_DRAWS = 200, 5
_RIVAL_PROMPTS = 4  # that each reply is also scored under
_TIE_NATS = 1e-3  # above the rounding, which differs from batch to batch
_LATENT_KEYS = ("lv_ppl", "elbo_ppl", "iw_nats", "elbo_nats", "kl_nats", "active_units")


@dataclass(frozen=True)
class Evaluator:
    models: Models
    seed: int
    progress: Progress

    def likelihoods(self, pairs: Pairs, samples: int) -> Figures:
        """Nats are for a reply and perplexities for a token, <eos> included."""
        tokens = pairs.reply_tokens / len(pairs)
        figures: Figures = {"pairs": len(pairs), "samples": samples}
        for name, model in ("lm", self.models.lm), ("mle", self.models.mle):
            nats = reply_nats(model, pairs, self.progress).mean().item() if model else None
            figures[f"{name}_nats"] = nats
            figures[f"{name}_ppl"] = None if nats is None else math.exp(nats / tokens)
        if not self.models.lv:
            return figures | dict.fromkeys(_LATENT_KEYS)
        bounds = latent_bounds(self.models.lv, pairs, samples, self.seed, self.progress)
        elbo = bounds.reconstruction + bounds.kl
        return figures | {
            "lv_ppl": math.exp(bounds.importance_weighted / tokens),
            "elbo_ppl": math.exp(elbo / tokens),
            "iw_nats": bounds.importance_weighted,
            "elbo_nats": elbo,
            "kl_nats": bounds.kl,
            "active_units": bounds.active_units,
        }

    def decoders(self, prompts: Ids) -> Figures:
        """One reply to each prompt from each decoder; None for one whose model is missing."""
        ways = map(Decoding, (*DECODERS, "lv+mmi"))
        return {
            how.decoder: None if how.missing(self.models) else self._try(prompts, how, 1)
            for how in ways
        }

    def shells(self, prompts: Ids, radii: Sequence[float] | None) -> list[Figures] | None:
        if not self.models.lv:
            return None
        if radii is None:
            radii = [
                round(step * math.sqrt(self.models.lv.latent_size), 2) for step in _SHELL_RADII
            ]
        prompts = prompts[:_SHELL_PROMPTS]
        return [
            {"radius": radius, **self._try(prompts, Decoding("lv", radius=radius), _SHELL_DRAWS)}
            for radius in radii
        ]

    def replies(self, prompts: Ids, how: Decoding, count: int) -> tuple[Ids, Ids]:
        """Each prompt `count` times, and a reply for each."""
        sequences = Sequences.from_lists(prompts)
        groups = generate(self.models, sequences, how, count, self.seed, self.progress)
        repeated = [prompt for prompt in prompts for _ in range(count)]
        return repeated, [reply for group in groups for reply in group]

    def describe(self, prompts: Ids, replies: Ids) -> Figures:
        """NLL and relevance are under mle, whoever wrote the replies."""
        mle = self.models.mle
        nll = self._nats(mle, prompts, replies).mean().item() if mle else None
        return {
            "zipf": metrics.zipf_exponent(replies),
            "nll": nll,
            "unique_percent": metrics.unique_percent(replies),
            "distinct_1": metrics.distinct(replies, 1),
            "distinct_2": metrics.distinct(replies, 2),
            "relevance": self.relevance(mle, prompts, replies),
            "judged_relevance": self.relevance(self.models.judge, prompts, replies),
            "echo_percent": metrics.echo_percent(prompts, replies),
            "mean_length": sum(map(len, replies)) / len(replies),
        }

    def _try(self, prompts: Ids, how: Decoding, count: int) -> Figures:
        return self.describe(*self.replies(prompts, how, count))

    def relevance(
        self, judge: EncoderDecoder | Judge | None, prompts: Ids, replies: Ids
    ) -> float | None:
        """How often a reply is likelier under its own prompt than under another. Chance is 0.5.

        The other prompts are a shuffle of the same ones, so that a prompt under which everything is
        likely helps as often as it hurts. A tie counts half.
        """
        if not judge:
            return None
        own = self._nats(judge, prompts, replies)
        rng, wins = np.random.default_rng(self.seed), []
        for _ in range(_RIVAL_PROMPTS):
            rivals = [prompts[index] for index in rng.permutation(len(prompts))]
            margins = (self._nats(judge, rivals, replies) - own).tolist()
            wins += [
                0.5 if abs(margin) < _TIE_NATS else float(margin > 0)
                for margin, prompt, rival in zip(margins, prompts, rivals, strict=True)
                if rival != prompt
            ]
        return sum(wins) / len(wins) if wins else None

    def _nats(self, judge: EncoderDecoder | Judge, prompts: Ids, replies: Ids) -> Tensor:
        pairs = Pairs.from_lists(zip(prompts, ([*reply, EOS] for reply in replies), strict=True))
        return reply_nats(judge, pairs, self.progress)
