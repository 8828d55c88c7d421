"""A torch.profiler trace of our ops."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch.profiler import ProfilerActivity, profile, record_function

from vqcore.bench import timing
from vqcore.bench.machine import Settings
from vqcore.bench.plan import Job
from vqcore.bench.records import Report


def write_trace(path: Path, jobs: Sequence[Job], settings: Settings, report: Report) -> None:
    """One call for each job that ran. It is a pass of its own, since tracing slows small calls."""
    device = settings.device
    ran = {(result.op, result.case) for result in report.results if not result.skipped}
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with (
        replace(settings, isa=report.ceilings[0].isa).applied(),
        profile(activities=activities) as profiler,
    ):
        for job in (job for job in jobs if (job.op, job.case.name) in ran):
            profiler.toggle_collection_dynamic(False, activities)
            _, rungs = job.operation.ladders()[0]
            run = rungs[0](job.operation.problem(job.case, device, settings.dtype)).run
            timing.time_once(run, device)
            profiler.toggle_collection_dynamic(True, activities)
            with record_function(f"{job.op}: {job.case.name}"):
                timing.time_once(run, device)
    profiler.export_chrome_trace(str(path))
