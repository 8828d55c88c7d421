"""What a run of the benchmarks finds. These records are the JSON that `vqcore bench` prints."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Entry:
    """One contender on one case."""

    name: str
    approximate: bool = False
    version: str | None = None
    setting: str | None = None
    score: float | None = None
    figures: dict[str, float] = field(default_factory=dict)  # what else the judge measured
    seconds: float | None = None
    spread: float | None = None
    samples: list[float] = field(default_factory=list)
    build_seconds: float | None = None
    peak_bytes: int | None = None
    ratio: float | None = None
    skipped: str | None = None

    def matches(self, score: float | None) -> bool:
        return self.score is not None and score is not None and self.score <= score


@dataclass
class Rates:
    """How fast vqcore works, and what share that is of the machine's ceiling."""

    rows_per_second: float
    gflops: float
    gflops_share: float
    gigabytes_per_second: float
    bandwidth_share: float


@dataclass
class Result:
    """One op on one case, on one instruction set."""

    op: str
    suite: str
    case: str
    metric: str
    isa: str
    mode: str | None = None  # which of our ladders, where the op has them
    shape: dict[str, int] | None = None
    contenders: list[Entry] = field(default_factory=list)
    passed: bool | None = None
    ratio: float | None = None
    approximate_ratio: float | None = None
    rates: Rates | None = None
    ambiguous_share: float | None = None
    skipped: str | None = None


@dataclass
class Summary:
    """One op on one suite, against one peer or the fastest of a kind."""

    op: str
    suite: str
    isa: str
    mode: str | None
    against: str
    cases: int
    geometric_mean: float
    worst_ratio: float
    worst_case: str


@dataclass
class Ceiling:
    isa: str
    screen_gflops: float  # in the arithmetic of the search's screen
    float32_gflops: float
    gigabytes_per_second: float
    # A large float32 product in each peer's library. Above float32_gflops, it is not held back.
    peer_gflops: dict[str, float] = field(default_factory=dict)


@dataclass
class Report:
    machine: dict[str, Any]
    ceilings: list[Ceiling]
    results: list[Result]
    summaries: list[Summary]
    format_version: int = 2

    def failed(self) -> bool:
        """Nothing could run, or vqcore got a row wrong. An inertia may miss its mark by chance."""
        return all(result.skipped for result in self.results) or any(
            result.metric == "wrong_rows" and result.passed is False for result in self.results
        )


def op_name(record: Result | Summary) -> str:
    return f"{record.op}, {record.mode}" if record.mode else record.op


def worst_ratio(peers: Sequence[Entry]) -> float | None:
    """None if vqcore never scored as well as one of them."""
    ratios = [peer.ratio for peer in peers if peer.ratio is not None]
    return min(ratios) if ratios and len(ratios) == len(peers) else None


def summarize(results: Sequence[Result]) -> list[Summary]:
    groups: dict[tuple[str, str, str, str | None], dict[str, list[tuple[float, str]]]] = {}
    for result in results:
        ratios = groups.setdefault((result.op, result.suite, result.isa, result.mode), {})
        against = {"fastest": result.ratio, "fastest-approximate": result.approximate_ratio}
        timed = [entry for entry in result.contenders if entry.seconds is not None]
        for name in dict.fromkeys(entry.name for entry in timed):
            against[name] = worst_ratio([entry for entry in timed if entry.name == name])
        for name, ratio in against.items():
            pairs = ratios.setdefault(name, [])
            if ratio is not None:
                pairs.append((ratio, result.case))
    return [
        Summary(
            *group, name, len(pairs), statistics.geometric_mean(r for r, _ in pairs), *min(pairs)
        )
        for group, ratios in groups.items()
        for name, pairs in ratios.items()
        if pairs
    ]
