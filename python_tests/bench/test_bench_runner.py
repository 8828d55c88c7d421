"""The rules of a fair run, with made-up contenders on a made-up clock."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from vqcore.bench import machine, runner, timing
from vqcore.bench.cases import gaussian
from vqcore.bench.operation import Call, Contender, Operation, Work
from vqcore.bench.plan import Job
from vqcore.bench.records import Ceiling, Rates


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
            ours, peers, {}, lambda _: float, tolerance=tolerance, work=lambda _: work
        )
        jobs = [Job("op", operation, "suite", gaussian(1, k, 1)) for k in ks]
        settings = machine.choose_settings(torch.device("cpu"), **options)
        return runner.run(lambda: jobs, settings, [], lambda result: None)


@pytest.fixture
def race(monkeypatch):
    race = Race()
    clock = SimpleNamespace(perf_counter=lambda: race.now, sleep=lambda _: race.log.append("pause"))
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(machine, "measure_ceiling", lambda each: Ceiling(each.isa, 400, 100, 10))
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


def test_each_mode_climbs_until_it_matches_the_peers_which_are_timed_once(race):
    def ladder(name, *rungs):
        return [race.contender(name, {1: [seconds]}, score) for seconds, score in rungs]

    ours = {
        "reaches": ladder("reaches", (0.5, 30), (1, 20), (2, 10), (2.5, 5)),
        "stalls": ladder("stalls", (0.25, 20), (0.5, 11)),
    }
    peers = [
        Contender("a", race.contender("a", {1: [2]}, score=10), setting="thorough"),
        Contender("a", race.contender("a", {1: [2]}, score=25), setting="rough"),
    ]
    report = race.run(ours, peers, tolerance=0, repeats=1)
    reaches, stalls = report.results
    assert [entry.score for entry in reaches.contenders] == [30, 20, 10, 10, 25]
    assert [entry.ratio for entry in reaches.contenders[3:]] == [1, 2]
    assert (reaches.mode, reaches.ratio, reaches.passed) == ("reaches", 1, True)
    # The peer that it beats must not stand in for the one that it never matched.
    assert [entry.ratio for entry in stalls.contenders[2:]] == [None, 8]
    assert (stalls.mode, stalls.ratio, stalls.passed) == ("stalls", None, False)
    assert [(each.mode, each.against, each.worst_ratio) for each in report.summaries] == [
        ("reaches", "fastest", 1),
        ("reaches", "a", 1),
    ]
    assert race.log.count("a") == 2 * 2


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
    monkeypatch.setattr(os, "environ", os.environ | {"OPENBLAS_CORETYPE": "Nehalem"})
    monkeypatch.setattr(timing, "BLAS_OVERRIDES", ["OPENBLAS_CORETYPE"])
    processes = []
    monkeypatch.setattr(runner, "in_new_process", lambda run: processes.append(run) or run())
    monkeypatch.setattr(timing, "BEST_OPENBLAS_CORE", "SkylakeX")
    threads_before = torch.get_num_threads()
    seen = set()

    def prepare(problem):
        seen.update(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        seen.update([torch.get_num_threads(), os.environ.get("OPENBLAS_CORETYPE")])
        return race.contender("ours", {1: [1]})(problem)

    report = race.run(prepare, [], threads=2)
    assert seen == {2, "SkylakeX"}
    assert report.machine["blas_overrides"] == ["OPENBLAS_CORETYPE"] and len(processes) == 1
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
