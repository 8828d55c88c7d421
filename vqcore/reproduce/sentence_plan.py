"""Which sentence models each table and figure needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

METHODS = ("vq", "dvq-ema", "kmeans")
SMALL_CODEBOOKS = (16, 36, 64)
LANGUAGE_MODEL = "language-model"

# The softmax stays the preset's: a full one would triple the cost on a CPU.
_PAPERS_NETWORKS = {"tie_embeddings": False, "use_length": False}
_CODES_ONLY = {"frozen_epochs": 0, "prior_epochs": 1}
_SAMPLES = 32


@dataclass(frozen=True)
class Experiment:
    name: str  # of its run folder
    part: str
    overrides: dict[str, Any]
    samples: int = 0


def experiments(preset: str) -> Iterator[Experiment]:
    on_a_cpu = preset != "paper"
    for method in METHODS:
        yield Experiment(f"{method}-256", "table1", {**_PAPERS_NETWORKS, "method": method})
    fewer_codes = {**_PAPERS_NETWORKS, "compression": 4}
    yield Experiment("kmeans-256-c4", "compression", fewer_codes, _SAMPLES)

    yield Experiment("kmeans", "bounds", {}, _SAMPLES)
    yield Experiment("stochastic", "bounds", {"method": "stochastic"}, _SAMPLES)
    # With no codes, nothing has paid for the length.
    yield Experiment(LANGUAGE_MODEL, "bounds", {"use_length": False})

    for part, sizes, budget in (
        ("figure1", SMALL_CODEBOOKS, {"epochs": 4, "max_sentences": 6000}),
        ("figure3", (1000,), {"epochs": 1}),
    ):
        shared = _PAPERS_NETWORKS | _CODES_ONLY | (budget if on_a_cpu else {})
        for size in sizes:
            for method in METHODS:
                overrides = {**shared, "method": method, "codebook_size": size}
                yield Experiment(f"{method}-{size}", part, overrides)
