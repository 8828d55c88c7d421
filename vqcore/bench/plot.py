"""The ratios of a run, as one picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from vqcore.bench.records import Report, op_name
from vqcore.errors import naming_file

_MARKERS = "Posd^v"


def write_plot(path: Path, report: Report) -> None:
    """A bar for each case on the first instruction set, and a mark for each other one."""
    results = [result for result in report.results if result.ratio is not None]
    cases = list(dict.fromkeys((op_name(result), result.case) for result in results))
    figure = Figure(figsize=(8, 1.3 + 0.2 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for number, ceiling in enumerate(report.ceilings):
        places = [cases.index((op_name(r), r.case)) for r in results if r.isa == ceiling.isa]
        ratios = [r.ratio for r in results if r.isa == ceiling.isa and r.ratio is not None]
        if number == 0:
            bars = axes.barh(places, [r - 1 for r in ratios], 0.7, left=1, label=ceiling.isa)
            axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=4, fontsize=8)
        else:
            marker = _MARKERS[number % len(_MARKERS)]
            axes.plot(ratios, places, marker, ms=4, c=f"C{number}", label=ceiling.isa)

    labels = [f"{op}: {case}" for op, case in cases]
    axes.set_yticks(range(len(cases)), labels, fontsize=8, parse_math=False)
    axes.set_ylim(len(cases), -1)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.margins(x=0.08)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("speed over the fastest exact peer")
    axes.grid(axis="x", alpha=0.3)
    axes.legend(fontsize=8)
    machine = report.machine
    axes.set_title(f"vqcore on {machine['gpu'] or machine['cpu']}, threads {machine['threads']}")
    with naming_file(path):
        figure.savefig(path, dpi=110)
