"""`vqcore reproduce ...`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from vqcore.cli.options import Device
from vqcore.cli.output import print_lines
from vqcore.cli.presets import preset_flags, reading_flags, with_flags
from vqcore.dialogue.run import KIND as DIALOGUE
from vqcore.reproduce import PRESET_NAMES
from vqcore.sentences.run import KIND as SENTENCES
from vqcore.training.job import Kind

Preset = Annotated[str, typer.Option(help=f"One of {', '.join(PRESET_NAMES)}.")]
Out = Annotated[
    Path | None,
    typer.Option(help="For the runs, tables and figures; runs/reproduce/MODEL-PRESET if left out."),
]

app = typer.Typer(help="Repeat a paper's experiments.", no_args_is_help=True)


def _flags(kind: Kind) -> dict[str, Any]:
    presets = {name: kind.presets[name] for name in PRESET_NAMES}
    return reading_flags(kind.reading) | preset_flags(presets)


@app.command()
@with_flags(_flags(SENTENCES))
def sentences(
    preset: Preset = "classic",
    out: Out = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="table1, compression, bounds, figure1, figure3, or one run; repeats."),
    ] = None,
    data: Annotated[str, typer.Option(help="ptb, or your own sentences.")] = "ptb",
    device: Device = "auto",
    **options: Any,
) -> None:
    """Repeat the sentence paper's experiments. The same command goes on where it stopped."""
    from vqcore.reproduce.sentences import reproduce  # matplotlib is slow to import

    out = out or Path(f"runs/reproduce/sentences-{preset}")
    print_lines([reproduce(data, out, preset, only or (), device, options)])


@app.command()
@with_flags(_flags(DIALOGUE))
def dialogue(
    data: Annotated[str, typer.Option(help="OpenSubtitles, other conversations, or demo.")],
    preset: Preset = "classic",
    out: Out = None,
    device: Device = "auto",
    **options: Any,
) -> None:
    """Repeat the dialogue paper's Tables 2 and 4. The same command goes on where it stopped."""
    from vqcore.reproduce.dialogue import reproduce

    out = out or Path(f"runs/reproduce/dialogue-{preset}")
    print_lines([reproduce(data, out, preset, device, options)])
