"""The rules of a fair run, with made-up contenders on a made-up clock."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from vqcore import _C
from vqcore.bench import machine, timing
from vqcore.bench.cases import gaussian
from vqcore.bench.operation import Call, Contender, Operation, Work
from vqcore.bench.plan import Job
from vqcore.bench.records import Ceiling, Rates
from vqcore.bench.runner import run


class Race:
    """Contenders whose calls advance a clock and return their own score."""

    def __init__(self):
        self.now = 0.0
        self.log = []

    def contender(self, name, seconds, score=0.0):
        """`seconds` maps a case's K to the durations of successive calls; the last repeats."""

        def prepare(problem):
            durations = list(seconds[problem.k])

            def call():
                self.log.append(name)
                self.now += durations.pop(0) if len(durations) > 1 else durations[0]
                return score

            return Call(call)

        return prepare

    def run(self, ours, peers, ks=(1,), tolerance=None, **options):
        work = Work(rows=100, flops=50 * 10**9, bytes=4 * 10**9)
        operation = Operation(
            ours, peers, [], [], "wrong_rows", lambda _: float, lambda _: work, tolerance
        )
        return run([Job("op", operation, "suite", gaussian(1, k, 1)) for k in ks], **options)


@pytest.fixture
def race(monkeypatch):
    race = Race()
    clock = SimpleNamespace(perf_counter=lambda: race.now, sleep=lambda _: race.log.append("pause"))
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(
        machine, "measure_ceilings", lambda isas, _: [Ceiling(isa, 400, 100, 10) for isa in isas]
    )
    return race


def test_contenders_take_turns_with_pauses_and_the_checked_call_is_not_timed(race):
    ours = race.contender("ours", {1: [2, 0.25, 1, 0.5]})
    report = race.run(ours, [Contender("a", race.contender("a", {1: [1]}))], repeats=3)
    assert race.log == ["pause", "ours", "pause", "a"] * 4
    entry = report.results[0].contenders[0]
    assert (entry.samples, entry.seconds, entry.spread) == ([0.25, 1, 0.5], 0.5, 1.5)


def test_rates_are_the_work_over_the_time_and_shares_of_the_ceiling(race):
    result = race.run(race.contender("ours", {1: [0.5]}), []).results[0]
    assert result.rates == Rates(200, 100, 0.25, 8, 0.8)


def test_each_instruction_set_gets_a_result_from_one_timing_of_the_peers(race):
    isas, before = _C.available_isas(), _C.current_isa()

    def ours(problem):
        def call():
            race.now += 1 / 2 ** isas.index(_C.current_isa())
            return 0

        return Call(call)

    peer = Contender("a", race.contender("a", {1: [2]}))
    report = race.run(ours, [peer], isas=["all"], repeats=1)
    expected = [(isa, 2 ** (place + 1)) for place, isa in enumerate(isas)]
    assert [(result.isa, result.contenders[1].ratio) for result in report.results] == expected
    assert [(s.isa, s.worst_ratio) for s in report.summaries if s.against == "a"] == expected
    assert race.log.count("a") == 2 and _C.current_isa() == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_counts_what_a_call_has_freed_again(race):
    def hungry(mebibytes):
        def call():
            race.now += 1
            return torch.ones(mebibytes << 20, dtype=torch.uint8)[0] - 1

        return lambda problem: Call(call)

    entries = race.run(hungry(96), [Contender("a", hungry(16))], repeats=1).results[0].contenders
    assert [entry.peak_bytes / 2**20 for entry in entries] == pytest.approx([96, 16], abs=5)


def test_a_long_checked_call_is_the_first_sample(race):
    report = race.run(race.contender("ours", {1: [10, 20, 30]}), [], repeats=2)
    assert report.results[0].contenders[0].samples == [10, 20]


def test_a_short_call_is_warmed_up_and_averaged(race, monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1)
    call = race.contender("ours", {1: [0.5, 0.125, 0.375, 0.5]})(SimpleNamespace(k=1))
    assert timing.sample(call.run, torch.device("cpu")) == pytest.approx(1 / 3)


def test_tuning_picks_the_fastest_setting(race):
    def work(setting):
        race.now += {"small": 3, "medium": 2, "large": 2.1}[setting]

    assert timing.fastest(work, ["small", "medium", "large"], torch.device("cpu")) == "medium"


def test_ratios_are_against_the_fastest_exact_peer_of_each_case(race):
    peers = [
        Contender("a", race.contender("a", {1: [2], 2: [16]})),
        Contender("b", race.contender("b", {1: [4], 2: [8]})),
        Contender("rough", race.contender("rough", {1: [0.5], 2: [0.5]}), approximate=True),
    ]
    report = race.run(race.contender("ours", {1: [1], 2: [1]}), peers, ks=(1, 2))
    assert [(r.ratio, r.approximate_ratio) for r in report.results] == [(2, 0.5), (8, 0.5)]
    summaries = {summary.against: summary for summary in report.summaries}
    assert summaries["fastest"].geometric_mean == pytest.approx(4)
    assert (summaries["fastest"].worst_ratio, summaries["fastest"].worst_case) == (2, "1x1x1")
    assert summaries["b"].geometric_mean == pytest.approx(32**0.5)


def test_a_missing_or_failing_peer_is_listed_with_its_reason(race):
    quick = race.contender("any", {1: [1]})
    peers = [
        Contender("absent", quick, module="vqcore_no_such_peer"),
        Contender("broken", lambda problem: Call(lambda: 1 / 0)),
        Contender("nan", race.contender("nan", {1: [1]}, score="nan")),
        Contender("gpu only", quick, device="cuda"),
    ]
    result = race.run(quick, peers).results[0]
    assert [peer.skipped for peer in result.contenders[1:]] == [
        "not installed: vqcore_no_such_peer",
        "ZeroDivisionError: division by zero",
        "ArithmeticError: the result scores nan",
    ]
    assert result.ratio is None


def test_a_failure_of_ours_is_not_excused(race):
    with pytest.raises(ZeroDivisionError):
        race.run(lambda problem: Call(lambda: 1 / 0), [])


@pytest.mark.parametrize(
    ("score", "tolerance", "passed"),
    [(0, None, True), (0.001, None, False), (100.4, 0.005, True), (100.6, 0.005, False)],
)
def test_our_score_is_checked(race, score, tolerance, passed):
    peers = [Contender("a", race.contender("a", {1: [1]}, score=100))]
    report = race.run(race.contender("ours", {1: [1]}, score), peers, tolerance=tolerance)
    assert report.results[0].passed is passed
    assert report.failed() is not passed


def test_contenders_get_equal_threads_and_the_best_blas(race, monkeypatch):
    threadpoolctl = pytest.importorskip("threadpoolctl")
    # A copy: the machine may have BLAS settings of its own, and need them.
    others = {
        name: value for name, value in os.environ.items() if name not in timing.BLAS_OVERRIDES
    }
    monkeypatch.setattr(os, "environ", others | {"OPENBLAS_CORETYPE": "Nehalem"})
    monkeypatch.setattr(timing, "BEST_OPENBLAS_CORE", "SkylakeX")
    threads_before = torch.get_num_threads()
    seen = set()

    def prepare(problem):
        seen.update(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        seen.update([torch.get_num_threads(), os.environ.get("OPENBLAS_CORETYPE")])
        return race.contender("ours", {1: [1]})(problem)

    report = race.run(prepare, [], threads=2)
    assert seen == {2, "SkylakeX"}
    assert report.machine["blas_overrides"] == ["OPENBLAS_CORETYPE"]
    assert (torch.get_num_threads(), os.environ["OPENBLAS_CORETYPE"]) == (threads_before, "Nehalem")


def test_cuda_samples_are_event_times_after_a_cache_flush(race, monkeypatch):
    def event(enable_timing):
        self = SimpleNamespace(synchronize=lambda: None)
        self.record = lambda: (race.log.append("record"), setattr(self, "at", race.now))
        self.elapsed_time = lambda end: 1000 * (end.at - self.at)
        return self

    cuda = SimpleNamespace(
        Event=event,
        synchronize=lambda: None,
        get_device_properties=lambda device: SimpleNamespace(L2_cache_size=8),
    )

    def empty(size, **options):
        return SimpleNamespace(zero_=lambda: race.log.append(f"flush {size}"))

    monkeypatch.setattr(timing, "torch", SimpleNamespace(cuda=cuda, empty=empty, uint8=None))
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 3)
    call = race.contender("call", {1: [1, 0.25, 4, 0.5]})(SimpleNamespace(k=1))
    assert timing.sample(call.run, torch.device("cuda")) == 0.5
    assert race.log == ["call"] + ["flush 16", "record", "call", "record"] * 3
