"""Turns a user's choices into the list of things to time."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vqcore.bench import datasets
from vqcore.bench.cases import Case, from_file, gaussian, standard_suites
from vqcore.bench.operation import Operation, all_operations
from vqcore.errors import UserError


class Job(NamedTuple):
    op: str
    operation: Operation  # with only the chosen peers
    suite: str
    case: Case


def plan(
    ops: Sequence[str] = (),
    *,
    suites: Sequence[str] = (),
    cases: Sequence[str] = (),
    shapes: Sequence[str] = (),
    data: Path | None = None,
    codes: int = 256,
    peers: Sequence[str] = (),
    fashion_mnist: Path | None = None,
) -> list[Job]:
    """Every mistake that can be seen before timing starts is raised here."""
    operations = all_operations()
    standard = standard_suites(fashion_mnist or datasets.FASHION_MNIST_FOLDER)
    peer_names = {peer.name for operation in operations.values() for peer in operation.peers}
    _require_known("op", ops, operations)
    _require_known("suite", suites, ["quick", *standard, "all"])
    _require_known("peer", peers, [*sorted(peer_names), "none"])

    custom = [_parse_shape(shape) for shape in shapes]
    if data is not None:
        custom.append(from_file(data, codes))
    if not suites and (cases or not custom):
        suites = [*standard, "quick"] if cases else ["quick"]
    if "all" in suites:
        suites = [*(suite for suite in standard if suite not in ("large", "index")), *suites]

    jobs = []
    for op in dict.fromkeys(ops or operations):
        operation = operations[op]
        if peers:
            operation = replace(operation, peers=[p for p in operation.peers if p.name in peers])
        available = {"quick": operation.quick} | {name: standard[name] for name in operation.suites}
        listed = [
            Job(op, operation, suite, case)
            for suite in dict.fromkeys(suites)
            for case in available.get(suite, [])
        ]
        if cases:  # a case that is in two suites runs once
            named = {job.case.name: job for job in reversed(listed)}
            listed = [named[name] for name in dict.fromkeys(cases) if name in named]
        jobs += listed
        if operation.custom_cases:
            jobs += [Job(op, operation, "custom", case) for case in custom]
        elif custom and op in ops:
            raise UserError(f"{op} runs only on its own suite, {', '.join(operation.suites)}")

    for name in cases:
        if not any(job.case.name == name for job in jobs):
            raise UserError(f"the chosen ops and suites have no case {name!r}; see --list")
    if not jobs:
        raise UserError(f"{', '.join(ops)} has no suite {', '.join(suites)}; see --list")
    return jobs


def _require_known(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise UserError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")


def _parse_shape(text: str) -> Case:
    try:
        sizes = [int(size) for size in text.lower().replace(",", "x").split("x")]
    except ValueError:
        sizes = []
    if len(sizes) not in (3, 4) or min(sizes) < 1:
        raise UserError(f"a shape is NxKxd or BxNxKxd, in positive integers; got {text!r}")
    return gaussian(*sizes)
