"""The plots in a run folder, as PNG files."""

from matplotlib.figure import Figure

from vqcore.training.loop import Record
from vqcore.training.plots import count_epochs, png


def draw_plots(records: list[Record]) -> dict[str, bytes]:
    """By file name."""
    plots = {"loss.png": png(_loss(records))}
    if latent := [record for record in records if record["stage"] == "lv"]:
        plots["kl.png"] = png(_kl(latent))
    return plots


def _loss(records: list[Record]) -> Figure:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.add_subplot()
    for name in dict.fromkeys(r["stage"] for r in records if r["stage"] != "judge"):
        losses = {r["epoch"]: r["valid_loss"] for r in records if r["stage"] == name}
        label = "lv, negative ELBO" if name == "lv" else name
        axes.plot(list(losses), list(losses.values()), "o-", label=label)
    axes.set(title="Validation loss", ylabel="nats a token")
    axes.legend()
    count_epochs(axes)
    return figure


def _kl(records: list[Record]) -> Figure:
    figure = Figure((10, 4), layout="constrained")
    panels = ("kl", "KL", "nats a reply"), ("active_units", "Active units", "dimensions of z")
    for place, (key, title, unit) in enumerate(panels, 1):
        axes = figure.add_subplot(1, 2, place)
        axes.plot([r["epoch"] for r in records], [r[key] for r in records], "o-")
        axes.set(title=f"{title}, validation set", ylabel=unit)
        axes.set_ylim(bottom=0)
        count_epochs(axes)
    return figure
