"""The sentence paper's figures, and rate against reconstruction, as PNG files."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vqcore.reproduce.sentence_plan import LANGUAGE_MODEL, METHODS, SMALL_CODEBOOKS
from vqcore.training.plots import by_epoch, png

Results = dict[str, dict[str, Any]]  # by the name of the run

_COLOURS = {"vq": "C0", "dvq-ema": "C1", "kmeans": "C2", "stochastic": "C3"}
# The runs with a whole budget: a label, a colour and a marker for each.
_FULL_RUNS = {
    **{f"{method}-256": (method, _COLOURS[method], "o") for method in METHODS},
    "kmeans-256-c4": ("kmeans, C = 4", _COLOURS["kmeans"], "^"),
    "kmeans": ("kmeans, the preset's networks", _COLOURS["kmeans"], "s"),
    "stochastic": ("stochastic, the preset's networks", _COLOURS["stochastic"], "s"),
}


def draw_figures(results: Results) -> dict[str, bytes]:
    """By file name, without those for which no run is finished."""
    figures = {
        "figure1.png": _distances(results),
        "figure2.png": _usage(results, 256),
        "figure3.png": _usage(results, 1000),
        "rate.png": _rates(results),
    }
    return {name: png(figure) for name, figure in figures.items() if figure}


def _by_method(results: Results, size: int) -> Results:
    return {m: results[f"{m}-{size}"] for m in METHODS if f"{m}-{size}" in results}


def _distances(results: Results) -> Figure | None:
    sizes = [size for size in (*SMALL_CODEBOOKS, 256) if _by_method(results, size)]
    if not sizes:
        return None
    figure = Figure((1 + 2.6 * len(sizes), 3.4), layout="constrained")
    panels = figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0]
    for axes, size in zip(panels, sizes, strict=True):
        for method, result in _by_method(results, size).items():
            by_epoch(axes, result["records"], "l2_distance", color=_COLOURS[method], label=method)
        axes.set_title(f"K = {size}")
    panels[0].set(ylabel="mean L2 distance to the code", ylim=(0, None))
    panels[0].legend()
    return figure


def _usage(results: Results, size: int) -> Figure | None:
    if not (runs := _by_method(results, size)):
        return None
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.add_subplot()
    for method, result in runs.items():
        counts = np.sort([count for count in result["usage"] if count])[::-1]
        label = f"{method}: {len(counts)} used"
        axes.stairs(100 * counts / counts.sum(), color=_COLOURS[method], label=label, linewidth=1.5)
    axes.axhline(100 / size, color="grey", linestyle=":", label="even use")
    axes.set(title=f"K = {size}", xlim=(0, size), yscale="log")
    axes.set(xlabel="codes, most used first", ylabel="share of the test set's codes (%)")
    axes.legend()
    return figure


def _rates(results: Results) -> Figure | None:
    if not _FULL_RUNS.keys() & results.keys():
        return None
    figure = Figure((6, 4.5), layout="constrained")
    axes = figure.add_subplot()
    for name, (label, colour, marker) in _FULL_RUNS.items():
        if result := results.get(name):
            soft = "elbo_nats" in result
            rate = result["rate_nats" if soft else "prior_nats"]
            bound = result["elbo_nats" if soft else "bound_nats"]
            axes.plot(rate, bound - rate, marker, color=colour, label=f"{label} ({bound:.1f})")
    if yardstick := results.get(LANGUAGE_MODEL):
        nats, right = yardstick["nats"], axes.get_xlim()[1] * 1.1
        label = f"language model ({nats:.1f})"
        axes.plot([0, right], [nats, nats - right], color="grey", label=label)
    axes.set(xlabel="rate: nats a sentence in the codes", ylabel="reconstruction, nats a sentence")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(title="The sum is in brackets", fontsize="small")
    return figure
