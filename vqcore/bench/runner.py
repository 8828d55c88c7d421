"""Checks and times each job."""

import importlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import Any

import torch

from vqcore.bench import machine, timing
from vqcore.bench.memory import watch_peak
from vqcore.bench.operation import Contender, Operation, Problem, Work
from vqcore.bench.plan import Job
from vqcore.bench.records import Ceiling, Entry, Rates, Report, Result, summarize
from vqcore.errors import UserError
from vqcore.ops.assignment import ambiguous
from vqcore.ops.codebooks import metric_number

OURS = "vqcore"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# A CPU call this long has no warm-up to speak of, so its checked run is also its first sample.
_LONG_CALL_SECONDS = 3.0


def run(
    jobs: Sequence[Job],
    *,
    device: str = "cpu",
    dtype: str = "float32",
    isas: Sequence[str] = (),
    threads: int | None = None,
    repeats: int = 5,
    on_result: Callable[[Result], None] = lambda result: None,
) -> Report:
    place = machine.parse_device(device)
    isas = machine.choose_isas(isas, place)
    if dtype not in DTYPES:
        raise UserError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
    threads = threads or torch.get_num_threads()
    facts = machine.describe(place) | {"dtype": dtype, "threads": threads, "repeats": repeats}

    results = []
    with timing.fair_environment(threads, place):
        ceilings = machine.measure_ceilings(isas, place)
        for job in jobs:
            for result in _run_job(job, place, DTYPES[dtype], ceilings, repeats):
                results.append(result)
                on_result(result)
    return Report(facts, ceilings, results, summarize(results))


def _why_unfit(operation: Operation, problem: Problem) -> str | None:
    if problem.x.ndim == 3 and not operation.batches:
        return "this op takes no batch of problems"
    if operation.clusters and problem.x.shape[-2] < problem.k:
        return f"{problem.x.shape[-2]} rows are too few for {problem.k} clusters"
    if problem.k < operation.least_codes:
        return f"this op needs at least {operation.least_codes} codes"
    return None


@dataclass
class _Runner:
    """A contender during one job."""

    contender: Contender
    entry: Entry
    isa: str
    run: Callable[[], Any] = lambda: None
    output: Any = None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A peer that fails is listed with the reason. A failure of ours is an error."""
        try:
            with machine.using_isa(self.isa):
                yield
        except Exception as error:
            if self.entry.name == OURS:
                raise
            if isinstance(error, ModuleNotFoundError):
                self.entry.skipped = f"not installed: {error.name}"
            else:
                self.entry.skipped = f"{type(error).__name__}: {error}".splitlines()[0]


def _run_job(
    job: Job, device: torch.device, dtype: torch.dtype, ceilings: list[Ceiling], repeats: int
) -> list[Result]:
    """A result for each instruction set. The peers are timed once for all."""
    operation = job.operation
    blank = Result(job.op, job.suite, job.case.name, operation.metric, ceilings[0].isa)
    try:
        problem = Problem(job.case, device, dtype)
    except UserError as error:  # a missing data set must not cost the other results
        return [replace(blank, skipped=str(error))]
    *batch, n, d = problem.x.shape
    blank.shape = {"batch": math.prod(batch), "n": n, "k": problem.k, "d": d}
    if reason := _why_unfit(operation, problem):
        return [replace(blank, skipped=reason)]

    ours = [_Runner(Contender(OURS, operation.ours, OURS), Entry(OURS), c.isa) for c in ceilings]
    peers = [
        _Runner(peer, Entry(peer.name, peer.approximate), blank.isa)
        for peer in operation.peers
        if peer.device in (None, device.type) and (peer.batches or not batch)
    ]
    _measure(ours + peers, problem, operation.judge(problem), repeats)

    results = []
    for runner, ceiling in zip(ours, ceilings, strict=True):
        entries = [runner.entry, *(replace(peer.entry) for peer in peers)]
        result = replace(blank, isa=runner.isa, contenders=entries)
        _compare(result, operation)
        result.rates = _rates(operation.work(problem), runner.entry, ceiling)
        if operation.codes_searched:
            with runner.turn():
                codes = operation.codes_searched(problem, runner.output)
                flags = ambiguous(problem.x, codes, metric_number(operation.distance))
            result.settled_share = flags.double().mean().item()
        results.append(result)
    return results


def _measure(
    runners: list[_Runner], problem: Problem, judge: Callable[[Any], float], repeats: int
) -> None:
    def fit() -> list[_Runner]:
        return [runner for runner in runners if runner.entry.skipped is None]

    for runner in runners:
        with runner.turn():
            runner.entry.version = _import_version(runner.contender.module)
    with timing.thread_limit(torch.get_num_threads()):
        for runner in fit():
            with runner.turn():
                _tune_and_check(runner, problem, judge)

        # Take turns, so that a drift of the machine reaches all alike.
        for round_ in range(repeats):
            for runner in fit():
                if len(runner.entry.samples) <= round_:
                    with runner.turn():
                        timing.pause()
                        runner.entry.samples.append(timing.sample(runner.run, problem.x.device))

    for entry in (runner.entry for runner in fit()):
        first, *later = entry.samples
        if later and first > max(_LONG_CALL_SECONDS, 2 * max(later)):
            entry.samples = later  # the checked call was long only through a lazy import
        entry.seconds = statistics.median(entry.samples)
        entry.spread = (max(entry.samples) - min(entry.samples)) / entry.seconds


def _tune_and_check(runner: _Runner, problem: Problem, judge: Callable[[Any], float]) -> None:
    entry, device = runner.entry, problem.x.device
    timing.pause()
    runner.run, entry.setting = runner.contender.prepare(problem)
    peak = watch_peak(device)
    seconds, runner.output = timing.time_once(runner.run, device)
    entry.peak_bytes = peak()
    if not runner.contender.baseline:
        score = judge(runner.output)
        if not math.isfinite(score):
            raise ArithmeticError(f"the result scores {score}")
        entry.score = score
    if device.type == "cpu" and seconds > _LONG_CALL_SECONDS:
        entry.samples.append(seconds)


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


def _compare(result: Result, operation: Operation) -> None:
    ours, *peers = result.contenders
    assert ours.seconds is not None and ours.score is not None
    ratios: dict[bool, list[float]] = {False: [], True: []}
    exact_scores = []
    for peer in peers:
        if peer.seconds is None:
            continue
        peer.ratio = peer.seconds / ours.seconds
        if peer.score is not None:
            ratios[peer.approximate].append(peer.ratio)
            if not peer.approximate:
                exact_scores.append(peer.score)
    result.ratio = min(ratios[False], default=None)
    result.approximate_ratio = min(ratios[True], default=None)

    if operation.tolerance is None:
        result.passed = ours.score == 0
    elif exact_scores:
        result.passed = ours.score <= min(exact_scores) * (1 + operation.tolerance)


@cache
def _import_version(module_name: str) -> str | None:
    module = importlib.import_module(module_name)
    if hasattr(module, "__version__"):
        return str(module.__version__)
    return next((found.version for found in metadata.distributions(name=module_name)), None)
