"""The tables that `vqcore bench` prints."""

from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from vqcore.bench.records import Entry, Rates, Report, Result, op_name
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


def _cells(entry: Entry, metric: str, figures: list[str], builds: bool) -> list[str]:
    assert entry.seconds is not None
    return [
        entry.name + " (approx.)" * entry.approximate,
        _duration(entry.seconds),
        f"{entry.spread:.0%}" if len(entry.samples) > 1 else "",
        f"{entry.ratio:.2f}x" if entry.ratio else "",
        ""
        if entry.score is None
        else format(entry.score, ".2%" if metric == "wrong_rows" else ".6g"),
        *(f"{round(entry.figures[name], 3)}" for name in figures),
        *[_duration(entry.build_seconds or 0)] * builds,
        "" if entry.peak_bytes is None else f"{entry.peak_bytes / 2**20:.0f} MiB",
        entry.setting or "",
    ]


def _rates_line(rates: Rates, ambiguous_share: float | None) -> str:
    parts = [
        f"{rates.rows_per_second / 1e6:.3g}M rows/s",
        f"{rates.gflops:.0f} GFLOP/s ({rates.gflops_share:.0%})",
        f"{rates.gigabytes_per_second:.1f} GB/s ({rates.bandwidth_share:.0%})",
    ]
    if ambiguous_share is not None:
        parts.append(f"{ambiguous_share:.1%} of rows ambiguous")
    return ", ".join(parts)


def result_table(result: Result) -> Group:
    title = f"{op_name(result)}: {result.case}"
    if result.shape is not None:
        title += " (" + ", ".join(f"{name} {size}" for name, size in result.shape.items()) + ")"
        title += f", {result.isa}"
    if result.skipped is not None:
        return Group(_plain(title, "bold"), _plain(f"skipped: {result.skipped}"), "")

    figures = list(result.contenders[0].figures)
    builds = result.contenders[0].build_seconds is not None
    numbers = ["time", "spread", "ratio", result.metric, *figures, *["build"] * builds, "memory"]
    columns = (_number(name.replace("_", " ")) for name in numbers)
    table = _table(Column("", no_wrap=True), *columns, Column("setting", overflow="fold"))
    notes = [_plain(_rates_line(result.rates, result.ambiguous_share))] if result.rates else []
    for entry in result.contenders:
        if entry.skipped is None:
            table.add_row(*map(_plain, _cells(entry, result.metric, figures, builds)))
        else:
            name = f"{entry.name} ({entry.setting})" if entry.setting else entry.name
            notes.append(_plain(f"{name}: {entry.skipped}", "dim"))
    if result.passed is False:
        metric = result.metric.replace("_", " ")
        notes.append(_plain(f"vqcore fails the check of {metric}", "bold red"))
    return Group(_plain(title, "bold"), table, *notes, "")


def summary_table(report: Report) -> Group:
    table = _table("op", "suite", "isa", "against", *map(_number, ["cases", "mean", "worst"]), "on")
    for summary in report.summaries:
        numbers = [
            str(summary.cases),
            f"{summary.geometric_mean:.2f}x",
            f"{summary.worst_ratio:.2f}x",
        ]
        cells = [
            op_name(summary),
            summary.suite,
            summary.isa,
            summary.against,
            *numbers,
            summary.worst_case,
        ]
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
    footer = Group(*map(_plain, lines))
    return Group(table, "", footer) if report.summaries else footer
