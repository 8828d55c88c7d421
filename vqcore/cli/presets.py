"""A flag for every field of a preset."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

Command = Callable[..., None]


def with_preset_flags(presets: Mapping[str, Any]) -> Callable[[Command], Command]:
    """Turn a command's `**overrides` into one option a field, each None unless it is given."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = [_option(item, presets) for item in fields(next(iter(presets.values())))]
        command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in own + added}
        return command

    return decorate


def given(overrides: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in overrides.items() if value is not None}


def _option(item: Field, presets: Mapping[str, Any]) -> inspect.Parameter:
    values = [str(getattr(preset, item.name)) for preset in presets.values()]
    shown = values[0] if len(set(values)) == 1 else " / ".join(values)
    choices = ", ".join(item.metadata["choices"])
    option = typer.Option(
        help=f"{item.metadata['help']} {choices and f'One of {choices}. '}({shown})",
        show_default=False,
        rich_help_panel=f"Preset fields ({' / '.join(presets)})",
    )
    annotation: Any = Annotated[type(item.default) | None, option]
    return inspect.Parameter(
        item.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
