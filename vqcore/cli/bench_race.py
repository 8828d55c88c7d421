"""`vqcore bench kmeans`."""

import json
from pathlib import Path
from typing import Any

import torch

from vqcore.bench import datasets, machine
from vqcore.bench.cases import from_file
from vqcore.bench.race.courses import Course, standard_courses
from vqcore.bench.race.entrants import peers
from vqcore.bench.race.running import Row, race
from vqcore.cli.output import print_lines, print_table, printable
from vqcore.errors import UserError
from vqcore.progress import Progress


def choose_courses(
    cases: list[str], data: Path | None, k: int, fashion_mnist: Path | None
) -> list[Course]:
    if data:
        case = from_file(data, k)
        if case.rows().ndim != 2:
            raise UserError(f"{data} must have shape (N, d) for kmeans")
        return [Course(case.name, k, case.rows)]
    courses = standard_courses(fashion_mnist or datasets.FASHION_MNIST_FOLDER)
    _check_known("case", cases, [course.name for course in courses])
    return [course for course in courses if not cases or course.name in cases]


def run_races(courses: list[Course], names: list[str], threads: int | None, as_json: bool) -> None:
    _check_known("peer", names, [*(peer.name for each in courses for peer in peers(each)), "none"])
    threads = threads or torch.get_num_threads()
    progress, results = Progress(), []

    def say(row: Row) -> None:
        outcome = row.get("skipped") or f"{row['seconds']:.3g} s, inertia {row['inertia']:.6g}"
        progress.say(f"{row['name']}({row['setting']}): {outcome}")

    for course in courses:
        results.append(race(course, names, threads, say))
        if not as_json:
            _print_result(results[-1])
    if as_json:
        facts = machine.describe(torch.device("cpu")) | {"threads": threads}
        print_lines([json.dumps({"machine": facts, "races": results}, indent=2)])


def _check_known(kind: str, names: list[str], known: list[str]) -> None:
    if unknown := set(names) - set(known):
        choices = ", ".join(dict.fromkeys(known))
        raise UserError(f"kmeans has no {kind} {min(unknown)!r}; choose from {choices}")


def _print_result(result: Row) -> None:
    shape = ", ".join(f"{name} = {result[name.lower()]}" for name in ("N", "K", "d"))
    print_lines(["", f"{printable(result['case'])}: {shape}"])
    print_table([_cells(row) for row in result["peers"] + result["ours"]])


def _cells(row: Row) -> dict[str, Any]:
    return {
        "name": row["name"],
        "setting": " ".join(filter(None, (row["setting"], row.get("skipped")))) or None,
        "seconds": row.get("seconds"),
        "MB": row.get("peak_bytes") and round(row["peak_bytes"] / 1e6),
        "inertia": row.get("inertia") and f"{row['inertia']:.6g}",
        "recall": row.get("recall"),
        "rows read": row.get("rows_read") and round(row["rows_read"]),
        "over flat": row.get("flat"),
        "over hierarchical": row.get("hierarchical"),
    }
