"""The plots in a run folder, as PNG files."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vqcore.training.loop import Record
from vqcore.training.plots import by_epoch, count_epochs, panels, png


def draw_plots(records: list[Record], usage: np.ndarray) -> dict[str, bytes]:
    """By file name. `usage` counts each code in the training set."""
    figures = {
        "loss.png": _loss(records),
        "l2_distance.png": _distance(records),
        "code_usage.png": _usage(usage),
    }
    return {name: png(figure) for name, figure in figures.items()}


def _loss(records: list[Record]) -> Figure:
    figure, (words, codes) = panels(2)
    if joint := [record for record in records if "rate_nats" in record]:
        _curves(words, joint)
        words.set(title="The bound", ylabel="nats a token")
        by_epoch(codes, joint, "rate_nats")
        codes.set(title="Rate, validation set", ylabel="nats a sentence")
    else:
        _curves(words, [record for record in records if record["stage"] != "prior"])
        words.set(title="Reconstruction", ylabel="nats a token")
        _curves(codes, [record for record in records if record["stage"] == "prior"])
        codes.set(title="Prior", ylabel="nats a code")
    return figure


def _curves(axes: Axes, records: list[Record]) -> None:
    """One colour a stage."""
    for index, stage in enumerate(dict.fromkeys(record["stage"] for record in records)):
        own = {epoch: r for epoch, r in enumerate(records, 1) if r["stage"] == stage}
        for part, style in ("train", ".:"), ("valid", "o-"):
            losses = [record[f"{part}_loss"] for record in own.values()]
            axes.plot(list(own), losses, style, color=f"C{index}", label=f"{stage}, {part}")
    axes.legend()
    count_epochs(axes)


def _distance(records: list[Record]) -> Figure:
    figure, (axes,) = panels(1)
    by_epoch(axes, records, "l2_distance")
    axes.set(title="From encoder output to code, validation set", ylabel="mean L2 distance")
    axes.set_ylim(bottom=0)
    return figure


def _usage(counts: np.ndarray) -> Figure:
    figure, (axes,) = panels(1)
    axes.stairs(100 * np.sort(counts)[::-1] / counts.sum(), fill=True)
    axes.axhline(100 / len(counts), color="C1", linestyle=":", label="even use")
    axes.set(
        title=f"{np.count_nonzero(counts)} of {len(counts)} codes used, training set",
        xlabel="codes, most used first",
        ylabel="share (%)",
    )
    axes.legend()
    return figure
