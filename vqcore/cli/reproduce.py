"""`vqcore reproduce ...`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from vqcore.cli.options import Device, Encoding
from vqcore.cli.output import print_lines
from vqcore.cli.presets import given, with_preset_flags
from vqcore.dialogue.settings import PRESETS
from vqcore.reproduce.sentence_plan import PRESETS as SENTENCE_PRESETS

# The presets that have the paper's networks, by the names that this command takes.
_DIALOGUE_NAMES = {"quick": "quick", "small": "classic", "paper": "paper"}

Preset = Annotated[str, typer.Option(help="quick, small or paper.")]
Out = Annotated[
    Path | None,
    typer.Option(help="For the runs, tables and figures; runs/reproduce/MODEL-PRESET if left out."),
]

app = typer.Typer(help="Repeat a paper's experiments.", no_args_is_help=True)


@app.command()
@with_preset_flags(SENTENCE_PRESETS)
def sentences(
    preset: Preset = "small",
    out: Out = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="table1, compression, bounds, figure1, figure3, or one run; repeats."),
    ] = None,
    data: Annotated[str, typer.Option(help="ptb, or your own sentences.")] = "ptb",
    device: Device = "auto",
    **overrides: Any,
) -> None:
    """Repeat the sentence paper's experiments. The same command goes on where it stopped."""
    from vqcore.reproduce.sentences import reproduce  # matplotlib is slow to import

    out = out or Path(f"runs/reproduce/sentences-{preset}")
    print_lines([reproduce(data, out, preset, only or (), device, given(overrides))])


@app.command()
@with_preset_flags({name: PRESETS[own] for name, own in _DIALOGUE_NAMES.items()})
def dialogue(
    data: Annotated[str, typer.Option(help="OpenSubtitles, other conversations, or demo.")],
    preset: Preset = "small",
    out: Out = None,
    encoding: Encoding = "utf-8",
    device: Device = "auto",
    **overrides: Any,
) -> None:
    """Repeat the dialogue paper's Tables 2 and 4. The same command goes on where it stopped."""
    from vqcore.reproduce.dialogue import reproduce

    out = out or Path(f"runs/reproduce/dialogue-{preset}")
    preset = _DIALOGUE_NAMES.get(preset, preset)
    print_lines([reproduce(data, out, preset, device, encoding, given(overrides))])
