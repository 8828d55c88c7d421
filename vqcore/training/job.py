"""What a call of `train` asks for: a preset's settings, or those of the run that it resumes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from vqcore.errors import UserError, option
from vqcore.ops.arguments import real_argument
from vqcore.progress import Progress
from vqcore.text.sources.lists import Data, is_path, label_of
from vqcore.training.device import uses_bfloat16
from vqcore.training.folder import RunConfig, RunFolder, changed_settings, checksum
from vqcore.training.loop import LoopOptions
from vqcore.training.parallel import join_ranks
from vqcore.training.settings import check_choice

DEFAULT_PRESET = "small"
CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Kind:
    """What tells the runs of one model from another's."""

    name: str  # in config.json
    presets: Mapping[str, Any]  # each is the model's dataclass of settings
    built_in_data: str
    reading: tuple[str, ...]  # the keywords that say how to read its data

    @property
    def settings_type(self) -> type:
        return type(next(iter(self.presets.values())))

    def reading_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are given, which None is not."""
        for name in options.keys() - self.reading:
            raise TypeError(f"unexpected keyword argument {name!r}")
        return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True)
class Job:
    kind: Kind
    data: Data
    preset: str | None
    settings: Any
    reading: dict[str, Any]
    options: LoopOptions
    progress: Progress
    stored: RunConfig | None  # of the run that it goes on with

    def config(self, facts: dict[str, Any], files: dict[str, list[str]]) -> RunConfig:
        """`facts` describe the corpus, and `files` are the run's text files by name."""
        checksums = {name: checksum(lines) for name, lines in files.items()}
        data = {"source": label_of(self.data), **facts}
        return RunConfig(self.kind.name, self.settings, data, checksums, self.preset, self.reading)

    @contextmanager
    def reading_text(self) -> Iterator[None]:
        """An earlier reader may have taken data at which today's stops."""
        try:
            yield
        except UserError as error:
            if not (self.stored and self.stored.is_migrated):
                raise
            raise UserError(
                "an earlier vqcore began this run, and today's reads its text differently or "
                f"not at all: {error}"
            ) from error

    def announce(self, sizes: Mapping[str, int], unit: str, words: int) -> None:
        parts = ", ".join(f"{size:,} {name}" for name, size in sizes.items())
        precision = "bfloat16" if self.options.bfloat16 else "float32"
        self.progress.say(f"{parts} {unit}; {words:,} words; {self.options.device}, {precision}")


def plan_job(
    kind: Kind,
    data: Data,
    folder: RunFolder | None,
    preset: str | None,
    given: Mapping[str, Any],
    device: str = "auto",
    precision: str = "auto",
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: bool = True,
) -> Job:
    """`given` are the settings and options for reading that the user named. It writes nothing."""
    if preset is not None:
        check_choice("preset", preset, tuple(kind.presets))
    if not real_argument(checkpoint_seconds, "checkpoint_seconds") >= 0:
        raise UserError(
            f"{option('checkpoint_seconds')} must be at least 0, got {checkpoint_seconds}"
        )
    fields = asdict(next(iter(kind.presets.values())))
    overrides = {name: value for name, value in given.items() if name in fields}
    reading = kind.reading_options({name: given[name] for name in given.keys() - fields.keys()})

    ranks, target = join_ranks(device)
    with ranks.together():
        if folder and is_path(data) and data != kind.built_in_data:
            folder.check_outside(Path(label_of(data)))
        if folder and (stored := folder.begun(kind.name, kind.settings_type)):
            _check_is_same_run(folder, stored, kind, preset, overrides)
            preset, settings = stored.preset or preset, stored.settings
            reading = stored.reading | reading
        else:
            stored, preset = None, preset or DEFAULT_PRESET
            settings = choose_settings(kind.presets, preset, overrides)
    ranks.require_same({"the settings": settings})

    options = LoopOptions(
        seed=settings.seed,
        patience=settings.patience,
        max_gradient_norm=settings.max_gradient_norm,
        checkpoint_seconds=checkpoint_seconds,
        device=target,
        bfloat16=uses_bfloat16(precision, target),
        ranks=ranks,
    )
    display = Progress(progress and ranks.rank == 0)
    reading = dict(sorted(reading.items()))
    return Job(kind, data, preset, settings, reading, options, display, stored)


def choose_settings(presets: Mapping[str, Any], preset: str, overrides: dict[str, Any]) -> Any:
    """If the preset cannot take `overrides`, the error names those that can."""
    try:
        return replace(presets[preset], **overrides)
    except UserError as error:
        able = []
        for name, other in presets.items():
            with suppress(UserError):
                replace(other, **overrides)
                able.append(name)
        if not able:
            raise
        raise UserError(
            f"{option('preset', preset)} cannot take these settings: {error}. "
            f"Presets that can: {', '.join(able)}"
        ) from None


def _check_is_same_run(
    folder: RunFolder, stored: RunConfig, kind: Kind, preset: str | None, overrides: dict[str, Any]
) -> None:
    """The run's own preset may have changed since, so only another one is compared by value."""
    if changes := changed_settings(stored.settings, overrides):
        raise folder.refusal(changes)
    if preset not in (None, stored.preset):
        wanted = asdict(kind.presets[str(preset)]) | overrides
        if changes := changed_settings(stored.settings, wanted):
            raise folder.refusal(changes, f"leave out {option('preset')} to go on with it, or ")
