"""What the models' plots have in common."""

from collections.abc import Sequence
from io import BytesIO

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vqcore.training.loop import Record


def panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((2 + 4 * count, 4), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def png(figure: Figure) -> bytes:
    figure.savefig(buffer := BytesIO(), format="png")
    return buffer.getvalue()


def by_epoch(axes: Axes, records: Sequence[Record], key: str, **style: str) -> None:
    """A curve through the records that have `key`."""
    points = [(record["epoch"], record[key]) for record in records if key in record]
    axes.plot(*zip(*points, strict=True), "o-", **style)  # type: ignore[arg-type, unused-ignore]
    count_epochs(axes)


def count_epochs(axes: Axes) -> None:
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
