"""The plots in a run folder, as PNG files."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vqcore.training.loop import Record
from vqcore.training.plots import count_epochs, png


def draw_plots(records: list[Record], usage: np.ndarray) -> dict[str, bytes]:
    """By file name. `usage` counts each code in the training set."""
    figures = {
        "loss.png": _loss(records),
        "l2_distance.png": _distance([record for record in records if "l2_distance" in record]),
        "code_usage.png": _usage(usage),
    }
    return {name: png(figure) for name, figure in figures.items()}


def _loss(records: list[Record]) -> Figure:
    if "rate_nats" in records[-1]:
        return _joint_loss([record for record in records if "rate_nats" in record])
    figure = Figure((10, 4), layout="constrained")
    words, codes = figure.add_subplot(121), figure.add_subplot(122)
    _curves(words, [record for record in records if record["stage"] != "prior"])
    words.set(title="Reconstruction", ylabel="nats a token")
    _curves(codes, [record for record in records if record["stage"] == "prior"])
    codes.set(title="Prior", ylabel="nats a code")
    return figure


def _joint_loss(records: list[Record]) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    bound, rate = figure.add_subplot(121), figure.add_subplot(122)
    _curves(bound, records)
    bound.set(title="The bound", ylabel="nats a token")
    rate.plot([r["epoch"] for r in records], [r["rate_nats"] for r in records], "o-")
    rate.set(title="Rate, validation set", ylabel="nats a sentence")
    count_epochs(rate)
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
    figure = Figure((6, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.plot([r["epoch"] for r in records], [r["l2_distance"] for r in records], "o-")
    axes.set(title="From encoder output to code, validation set", ylabel="mean L2 distance")
    axes.set_ylim(bottom=0)
    count_epochs(axes)
    return figure


def _usage(counts: np.ndarray) -> Figure:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.add_subplot()
    axes.stairs(100 * np.sort(counts)[::-1] / counts.sum(), fill=True)
    axes.axhline(100 / len(counts), color="C1", linestyle=":", label="even use")
    axes.set(
        title=f"{np.count_nonzero(counts)} of {len(counts)} codes used, training set",
        xlabel="codes, most used first",
        ylabel="share (%)",
    )
    axes.legend()
    return figure
