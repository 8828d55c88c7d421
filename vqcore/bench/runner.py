"""Checks and times each job."""

import importlib
import math
import signal
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from typing import Any

import torch

from vqcore.bench import machine, timing
from vqcore.bench.cases import Case
from vqcore.bench.machine import Settings
from vqcore.bench.operation import OURS, Call, Contender, Judge, Problem, Work
from vqcore.bench.plan import Job
from vqcore.bench.processes import confine, in_new_process
from vqcore.bench.records import Ceiling, Entry, Rates, Report, Result, summarize, worst_ratio
from vqcore.check.hardware import describe
from vqcore.errors import UserError
from vqcore.progress import Progress

# A CPU call this long has no warm-up to speak of, so its checked run is also its first sample.
_LONG_CALL_SECONDS = 3.0
# A later isolated peer is stopped after this many seconds, or half the first one's time if more.
_PATIENCE = 60


def run(
    make_jobs: Callable[[], Sequence[Job]],
    settings: Settings,
    isas: Sequence[str],
    on_result: Callable[[Result], None],
) -> Report:
    """Both functions must pickle: each of `isas` has a process, in which the peers are held to it.

    So has a run under the user's own OpenBLAS settings, which NumPy has read by now.
    """
    run_on = partial(_run_on, make_jobs, settings, on_result)
    if isas:
        parts = [in_new_process(partial(run_on, isa), isa) for isa in isas]
    else:
        parts = [in_new_process(run_on) if timing.blas_overrides() else run_on()]
    facts = describe(settings.device) | {
        "blas_overrides": timing.blas_overrides(),
        "dtype": str(settings.dtype).removeprefix("torch."),
        "threads": settings.threads,
        "repeats": max(repeats for _, _, repeats in parts),
    }
    results = [result for _, some, _ in parts for result in some]
    return Report(facts, [ceiling for ceiling, _, _ in parts], results, summarize(results))


def _run_on(
    make_jobs: Callable[[], Sequence[Job]],
    settings: Settings,
    on_result: Callable[[Result], None],
    isa: str | None = None,
) -> tuple[Ceiling, list[Result], int]:
    jobs, results = make_jobs(), []
    settings = replace(settings, isa=isa or settings.isa)
    with settings.applied():
        ceiling = machine.measure_ceiling(settings)
        for job in jobs:
            for result in _run_job(job, settings, ceiling):
                results.append(result)
                on_result(result)
        if isa:
            modules = {peer.module for job in jobs for peer in job.operation.peers}
            ceiling.peer_gflops = machine.measure_peers(modules, settings.threads)
    return ceiling, results, settings.repeats or max(job.operation.repeats for job in jobs)


def _first_call(contender: Contender, problem: Problem, limit: int = 0) -> tuple[Call, Entry, Any]:
    """Also gives the answers to judge. An alarm ends the process after `limit` seconds."""
    version, device = _import_version(contender.module), problem.x.device
    with timing.thread_limit(torch.get_num_threads()):
        timing.pause()
        call = contender.prepare(problem)
        if limit:
            signal.alarm(limit)
        peak = timing.watch_peak(device)
        seconds, output = timing.time_once(call.run, device)
        entry = Entry(contender.name, contender.approximate, version, samples=[seconds])
        entry.setting, entry.peak_bytes = call.setting or contender.setting, peak()
        entry.build_seconds = call.build_seconds
        return call, entry, call.answers(output)


def _isolated_call(
    contender: Contender, kind: type[Problem], case: Case, settings: Settings, limit: int
) -> tuple[Entry, Any]:
    confine()
    with settings.applied():
        return _first_call(contender, kind(case, settings.device, settings.dtype), limit)[1:]


class _Runner:
    """A contender during one job."""

    def __init__(
        self, job: Job, problem: Problem, settings: Settings, contender: Contender
    ) -> None:
        self._job, self._problem, self._settings = job, problem, settings
        self._contender = contender
        self.entry = Entry(contender.name, contender.approximate, setting=contender.setting)
        self.limit = 0  # seconds for an isolated call, or 0 for any time

    def check(self, judge: Judge) -> None:
        metric, isolated = self._job.operation.metric, self._job.operation.isolated
        with self._turn():
            if isolated:
                self.entry, self.output = self._call_isolated()
            else:
                self._call, self.entry, self.output = _first_call(self._contender, self._problem)
                if (
                    self._settings.device.type != "cpu"
                    or self.entry.samples[0] <= _LONG_CALL_SECONDS
                ):
                    self.entry.samples.clear()
            if not self._contender.baseline:
                score = judge(self.output)
                if isinstance(score, dict):
                    self.entry.figures, score = score, score.pop(metric)
                if not math.isfinite(score):
                    raise ArithmeticError(f"the result scores {score}")
                self.entry.score = score
        if isolated:  # its table may be many minutes away
            entry = self.entry
            said = entry.skipped or f"{entry.samples[0]:.3g} s, {metric} {entry.score:.6g}"
            Progress().say(f"{entry.name}({entry.setting or ''}): {said}")

    def sample(self) -> None:
        with self._turn(), timing.thread_limit(self._settings.threads):
            timing.pause()
            if self._job.operation.isolated:
                self.entry.samples += self._call_isolated()[0].samples
            else:
                self.entry.samples.append(timing.sample(self._call.run, self._settings.device))

    def _call_isolated(self) -> tuple[Entry, Any]:
        given = self._contender, type(self._problem), self._job.case, self._settings, self.limit
        return in_new_process(partial(_isolated_call, *given), limit=self.limit)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A peer that fails is listed with the reason. A failure of ours is an error."""
        try:
            yield
        except Exception as error:
            if self.entry.name == OURS:
                raise
            if isinstance(error, ModuleNotFoundError):
                self.entry.skipped = f"not installed: {error.name}"
            else:
                self.entry.skipped = f"{type(error).__name__}: {error}".splitlines()[0]


def _run_job(job: Job, settings: Settings, ceiling: Ceiling) -> list[Result]:
    """A result for each of our modes. The peers are timed once for all."""
    operation = job.operation
    blank = Result(job.op, job.suite, job.case.name, operation.metric, settings.isa)
    try:
        problem = operation.problem(job.case, settings.device, settings.dtype)
    except UserError as error:  # a missing data set must not cost the other results
        return [replace(blank, skipped=str(error))]
    *batch, n, d = problem.x.shape
    blank.shape = {"batch": math.prod(batch), "n": n, "k": problem.k, "d": d}
    if reason := operation.why_unfit(problem):
        return [replace(blank, skipped=reason)]

    runner = partial(_Runner, job, problem, settings)
    ladders = {
        mode: [runner(Contender(OURS, rung, OURS)) for rung in rungs]
        for mode, rungs in operation.ladders()
    }
    peers = [runner(peer) for peer in operation.peers if peer.takes(problem)]
    _check(list(ladders.values()), peers, operation.judge(problem))
    ours = [rung for rungs in ladders.values() for rung in rungs]
    _time([*ours, *peers], settings.repeats or operation.repeats)

    results = []
    for mode, rungs in ladders.items():
        entries = [replace(each.entry) for each in (*rungs, *peers)]
        result = replace(blank, mode=mode, contenders=entries)
        _compare(result, operation.tolerance)
        if operation.work:
            result.rates = _rates(operation.work(problem), entries[0], ceiling)
        if operation.ambiguous_share:
            result.ambiguous_share = operation.ambiguous_share(problem, rungs[0].output)
        results.append(result)
    return results


def _check(ladders: list[list[_Runner]], peers: list[_Runner], judge: Judge) -> None:
    """Calls and scores each contender once. A ladder loses the rungs that it does not need."""
    for rungs in ladders:
        rungs[0].check(judge)
    for peer in peers:
        if peer is not peers[0]:
            peer.limit = max(round(sum(peers[0].entry.samples) / 2), _PATIENCE)
        peer.check(judge)
    scores = [peer.entry.score for peer in peers if peer.entry.score is not None]
    for rungs in ladders:
        climbed = 1
        while climbed < len(rungs) and not all(map(rungs[climbed - 1].entry.matches, scores)):
            rungs[climbed].check(judge)
            climbed += 1
        del rungs[climbed:]


def _time(runners: list[_Runner], repeats: int) -> None:
    # Take turns, so that a drift of the machine reaches all alike.
    for round_ in range(repeats):
        for runner in runners:
            if not runner.entry.skipped and len(runner.entry.samples) <= round_:
                runner.sample()

    for entry in (runner.entry for runner in runners if not runner.entry.skipped):
        first, *later = entry.samples
        if later and first > max(_LONG_CALL_SECONDS, 2 * max(later)):
            entry.samples = later  # the checked call was long only through a lazy import
        entry.seconds = statistics.median(entry.samples)
        entry.spread = (max(entry.samples) - min(entry.samples)) / entry.seconds


def _compare(result: Result, tolerance: float | None) -> None:
    ours = [entry for entry in result.contenders if entry.name == OURS]
    peers = [entry for entry in result.contenders[len(ours) :] if not entry.skipped]
    for peer in peers:
        equals = [each for each in ours if result.mode is None or each.matches(peer.score)]
        if peer.seconds and equals:
            peer.ratio = peer.seconds / min(each.seconds for each in equals if each.seconds)
    judged = [peer for peer in peers if peer.score is not None]
    exact = [peer for peer in judged if not peer.approximate]
    result.ratio = worst_ratio(exact)
    result.approximate_ratio = worst_ratio([peer for peer in judged if peer.approximate])

    if tolerance is None:
        result.passed = ours[-1].matches(0)
    elif scores := [peer.score for peer in exact if peer.score is not None]:
        result.passed = ours[-1].matches(min(scores) * (1 + tolerance))


def _rates(work: Work, entry: Entry, ceiling: Ceiling) -> Rates:
    assert entry.seconds is not None
    gflops, gigabytes = work.flops / entry.seconds / 1e9, work.bytes / entry.seconds / 1e9
    return Rates(
        work.rows / entry.seconds,
        gflops,
        gflops / (ceiling.screen_gflops if work.screened else ceiling.float32_gflops),
        gigabytes,
        gigabytes / ceiling.gigabytes_per_second,
    )


@cache
def _import_version(module_name: str) -> str | None:
    module = importlib.import_module(module_name)
    if hasattr(module, "__version__"):
        return str(module.__version__)
    return next((found.version for found in metadata.distributions(name=module_name)), None)
