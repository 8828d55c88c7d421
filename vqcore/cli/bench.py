"""`vqcore bench`."""

import json
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from vqcore import _C
from vqcore.bench.records import Result
from vqcore.cli.bench_tables import result_table, summary_table
from vqcore.cli.output import Json, print_lines, printable
from vqcore.errors import UserError
from vqcore.training.device import pick_device


def _names(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or [] for name in value.split(",")]


def bench(
    ops: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[OP]...",
            help="Such as nearest or lloyd; see --list. Default: all of those. "
            "The long ones, such as kmeans, database and knn_graph, run only when named.",
        ),
    ] = None,
    suite: Annotated[
        list[str] | None,
        typer.Option(
            help="quick (the default), all, or one such as grid or real: see --list --suite all."
        ),
    ] = None,
    case: Annotated[list[str] | None, typer.Option(help="Only these cases; see --list.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="Gaussian data of shape NxKxd or BxNxKxd.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Your own rows, as a .npy file.")] = None,
    codes: Annotated[int, typer.Option(min=1, help="K for --data.")] = 256,
    peers: Annotated[list[str] | None, typer.Option(help="Only these peers, or none.")] = None,
    repeats: Annotated[
        int | None,
        typer.Option(min=1, help="Timings of each contender. Default: 5, or 1 for kmeans."),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For every contender. Default: torch's.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    isa: Annotated[
        list[str] | None,
        typer.Option(help=f"{', '.join(_C.available_isas())} or all, for the peers too."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the ratios: .png, .svg or .pdf.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a torch.profiler trace: .json.")] = None,
    fashion_mnist: Annotated[
        Path | None, typer.Option(help="The folder with its *-images-idx3-ubyte.gz files.")
    ] = None,
    sentences: Annotated[
        Path | None, typer.Option(help="A text file whose lines to embed. Default: Penn Treebank.")
    ] = None,
    list_only: Annotated[
        bool, typer.Option("--list", help="Name the chosen cases, and time nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Time the ops beside other libraries, after checking their results."""
    from vqcore.bench.machine import choose_isas, choose_settings
    from vqcore.bench.plan import plan
    from vqcore.bench.plot import write_plot
    from vqcore.bench.runner import run
    from vqcore.bench.trace import write_trace

    _check_output("--plot", plot, (".png", ".svg", ".pdf"))
    _check_output("--trace", trace, (".json",))
    make_jobs = partial(
        plan,
        ops or [],
        suites=_names(suite),
        cases=_names(case),
        shapes=shape or [],
        data=data,
        codes=codes,
        peers=_names(peers),
        fashion_mnist=fashion_mnist,
        sentences=sentences,
    )
    jobs = make_jobs()
    if list_only:
        _print_cases([(job.op, job.suite, job.case.name) for job in jobs], as_json)
        return

    settings = choose_settings(pick_device(device), dtype, threads, repeats)
    isas = choose_isas(_names(isa), settings.device)
    report = run(make_jobs, settings, isas, partial(_print_result, as_json))
    Console(stderr=as_json).print(summary_table(report))
    if as_json:
        print_lines([json.dumps(asdict(report), indent=2)])
    if plot:
        write_plot(plot, report)
    if trace:
        write_trace(trace, jobs, settings, report)
    if report.failed():
        raise typer.Exit(1)


def _print_result(as_json: bool, result: Result) -> None:
    Console(stderr=as_json).print(result_table(result))  # under --json the tables are the progress


def _print_cases(cases: list[tuple[str, str, str]], as_json: bool) -> None:
    rows = [dict(zip(("op", "suite", "case"), case, strict=True)) for case in cases]
    lines = [printable(" ".join(case)) for case in cases]
    print_lines([json.dumps({"cases": rows})] if as_json else lines)


def _check_output(flag: str, path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Before the run, whose results would otherwise be lost."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{flag} must end in {' or '.join(suffixes)}, got {path}")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"{flag}: cannot write {path}")
