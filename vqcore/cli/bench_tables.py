"""The tables that `vqcore bench` prints."""

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from vqcore.bench.records import Entry, Report, Result
from vqcore.cli.output import printable


def _plain(text: str, style: str = "") -> Text:
    """So that a file's name or a peer's error is never read as markup."""
    return Text(printable(text), style=style)


def _table(*columns: str | Column) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )


def _number(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def _duration(seconds: float) -> str:
    for unit, size in ("us", 1e-6), ("ms", 1e-3):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.2f} s"


def _cells(entry: Entry, metric: str) -> list[str]:
    assert entry.seconds is not None
    return [
        entry.name + " (approx.)" * entry.approximate,
        _duration(entry.seconds),
        f"{entry.spread:.0%}" if len(entry.samples) > 1 else "",
        f"{entry.ratio:.2f}x" if entry.ratio else "",
        ""
        if entry.score is None
        else format(entry.score, ".2%" if metric == "wrong_rows" else ".6g"),
        "" if entry.peak_bytes is None else f"{entry.peak_bytes / 2**20:.0f} MiB",
        entry.setting or "",
    ]


def _rates_line(result: Result) -> str:
    rates = result.rates
    assert rates is not None
    parts = [
        f"{rates.rows_per_second / 1e6:.3g}M rows/s",
        f"{rates.gflops:.0f} GFLOP/s ({rates.gflops_share:.0%})",
        f"{rates.gigabytes_per_second:.1f} GB/s ({rates.bandwidth_share:.0%})",
    ]
    if result.settled_share is not None:
        parts.append(f"{result.settled_share:.1%} of rows ambiguous")
    return ", ".join(parts)


def result_table(result: Result) -> Group:
    title = f"{result.op}: {result.case}"
    if result.shape is not None:
        title += " (" + ", ".join(f"{name} {size}" for name, size in result.shape.items()) + ")"
        title += f", {result.isa}"
    if result.skipped is not None:
        return Group(_plain(title, "bold"), _plain(f"skipped: {result.skipped}"), "")

    numbers = ["time", "spread", "ratio", result.metric.replace("_", " "), "memory"]
    table = _table(Column("", no_wrap=True), *map(_number, numbers), "tuned to")
    notes = [_plain(_rates_line(result))]
    for entry in result.contenders:
        if entry.skipped is None:
            table.add_row(*map(_plain, _cells(entry, result.metric)))
        else:
            notes.append(_plain(f"{entry.name}: {entry.skipped}", "dim"))
    if result.passed is False:
        notes.append(_plain(f"vqcore fails the check of {numbers[-2]}", "bold red"))
    return Group(_plain(title, "bold"), table, *notes, "")


def summary_table(report: Report) -> Group:
    names = ["op", "suite", "isa", "against"]
    table = _table(*names, *map(_number, ["cases", "mean", "worst"]), "on")
    for summary in report.summaries:
        numbers = [
            str(summary.cases),
            f"{summary.geometric_mean:.2f}x",
            f"{summary.worst_ratio:.2f}x",
        ]
        cells = [*(getattr(summary, name) for name in names), *numbers, summary.worst_case]
        table.add_row(*map(_plain, cells), style="bold" if summary.against == "fastest" else "")

    machine = report.machine
    lines = [
        "A ratio is a peer's time over vqcore's; means are geometric; shares are of the ceilings.",
        f"{machine['gpu'] or machine['cpu']}, threads {machine['threads']}, "
        f"{machine['dtype']}, torch {machine['torch']}",
    ]
    lines += [
        f"Ceilings of {ceiling.isa}: screen {ceiling.screen_gflops:.0f} GFLOP/s, "
        f"float32 {ceiling.float32_gflops:.0f} GFLOP/s, {ceiling.gigabytes_per_second:.0f} GB/s"
        for ceiling in report.ceilings
    ]
    lines += [
        f"Peers beside {ceiling.isa}, in GFLOP/s: "
        + ", ".join(f"{name} {rate:.0f}" for name, rate in ceiling.peer_gflops.items())
        for ceiling in report.ceilings
        if ceiling.peer_gflops
    ]
    lines += [
        f"{name} is set and may slow NumPy's BLAS: unset it for a fair run."
        for name in machine["blas_overrides"]
    ]
    footer = Group(*map(_plain, lines))
    return Group(table, "", footer) if report.summaries else footer
