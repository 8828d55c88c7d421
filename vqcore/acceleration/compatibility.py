"""Checks that a quantizer still computes what its patch stands in for."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from vqcore.acceleration.patch import Part, Patch


def is_instance(module: object, source: str, class_name: str) -> bool:
    """Imports nothing: a library that was never loaded has made no modules."""
    return any((c.__module__, c.__name__) == (source, class_name) for c in type(module).__mro__)


def check_library(kind: type[Patch]) -> None:
    """Runs the installed library's methods and ours on small quantizers, and compares them.

    The user's own weights could hide a difference, as zeros do, or show one that is only rounding.
    """
    try:
        _compare_signatures(kind)
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.no_grad(),
        ):
            torch.default_generator.manual_seed(0)
            for module, x in kind.samples(sys.modules[kind.source]):
                _compare_results(kind(module.double().eval()), x.double())
    except Exception as error:  # a changed library may fail in any way
        library = kind.source.partition(".")[0]
        raise ValueError(
            f"{kind.class_name} of {library} {sys.modules[library].__version__} does not work as "
            f"vqcore expects ({error}). The model was left as it was"
        ) from error


def _compare_signatures(kind: type[Patch]) -> None:
    original = getattr(sys.modules[kind.source], kind.class_name)
    for name in kind.methods:
        theirs, ours = (
            [(p.name, p.default) for p in inspect.signature(getattr(c, name)).parameters.values()]
            for c in (original, kind)
        )
        if theirs != ours:
            raise ValueError(f"{name} takes other arguments")


def _compare_results(patch: Patch, x: Tensor) -> None:
    for table in patch.tables():
        table.normal_()
    expected = patch.exercise(x)
    patch.install().refresh()
    if not _agree(patch.exercise(x), expected):
        raise ValueError(f"{' or '.join(patch.methods)} gives other results")


def _agree(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Tensor):
        return ours.shape == theirs.shape and torch.allclose(ours, theirs)
    if isinstance(ours, (tuple, list)):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    return ours == theirs


def check_module(kind: type[Patch], module: Any, path: str) -> None:
    """Refuses a quantizer that has been given other parts or methods than the library's."""
    patch = kind(module)
    try:
        for part in patch.parts():
            _check_part(part, kind.source)
        for table in patch.tables():
            if not (isinstance(table, Tensor) and table.dim() == 2 and table.is_floating_point()):
                raise ValueError("a codebook is not a floating-point tensor of shape (K, d)")
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not the {kind.class_name} that vqcore knows: {error}. "
            "The model was left as it was"
        ) from error


def _check_part(part: Part, source: str) -> None:
    actual = type(part.module)
    if not is_instance(part.module, source, part.class_name):
        raise ValueError(f"it has a {actual.__name__} in place of a {part.class_name}")
    original = getattr(sys.modules[source], part.class_name)
    for name in part.methods:
        if getattr(actual, name) is not getattr(original, name):
            raise ValueError(f"{actual.__name__} overrides {name}")
        if name in vars(part.module) and Patch.of(part.module) is None:
            raise ValueError(
                f"{name} of a {actual.__name__} has been replaced "
                "(if by offloading, call vqcore.accelerate before that)"
            )
