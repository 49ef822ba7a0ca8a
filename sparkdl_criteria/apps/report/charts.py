"""The report's charts, as SVG. No text of the user's is drawn in them."""

import io
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: What the first chart imports.
MODULES = "matplotlib.figure", "matplotlib.backends.backend_svg"
FEW_TARGETS, _MAX_POINTS = 30, 400
_BLUE, _ORANGE, _GREY = "#1f6fb2", "#d9730d", "#c9ced6"


def epochs(history: list[dict[str, float]]) -> bytes:
    """The training loss, and the validation loss if there is one."""
    axes, marker = _axes("Epoch"), "o" if len(history) <= 40 else None
    for key, label, colour in (("loss", "Training", _BLUE), ("validation_loss", "Held out", _ORANGE)):
        if key in history[0]:
            axes.plot(*_series(history, "epoch", key), color=colour, marker=marker, label=label)
    axes.set_xlim(0.5, len(history) + 0.5)
    axes.legend(frameon=False)
    return _svg(axes)


def steps(records: list[dict[str, float]]) -> bytes:
    """The loss at each time step, drawn over the number of its targets. Many steps are averaged in groups."""
    numbers, losses, counts = _series(records, "step", "loss", "count")
    starts = np.arange(0, len(records), size := -(-len(records) // _MAX_POINTS))
    with np.errstate(all="ignore"):
        totals = np.add.reduceat(counts, starts)
        losses = np.add.reduceat(losses * counts, starts) / totals
    axes = _axes("Time step" if size == 1 else f"Time step, in runs of {size}")
    (line,) = axes.plot(numbers[starts], losses, color=_BLUE, marker="o" if len(starts) <= 40 else None, label="Loss")
    # A step with a few targets can be far off, and would flatten the rest.
    steady = losses[(totals >= min(FEW_TARGETS, totals.max())) & np.isfinite(losses)]
    if len(steady) and steady.min() >= 0 < steady.max():
        axes.set_ylim(0, min(axes.get_ylim()[1], 2 * steady.max()))
    behind = axes.twinx()
    area = behind.stairs(totals, np.append(numbers[starts], numbers[-1] + 1) - 0.5, fill=True, color=_GREY, alpha=0.6)
    behind.set_ylabel("Targets")
    behind.spines[["top"]].set_visible(False)
    axes.set(zorder=1, facecolor="none")
    axes.figure.legend([line, area], ["Loss", "Targets"], frameon=False, ncols=2, loc="outside upper right")
    return _svg(axes)


def _series(records: list[dict[str, float]], *keys: str) -> list[np.ndarray]:
    return [np.array([record[key] for record in records], float) for key in keys]


def _axes(label: str) -> "Axes":
    from matplotlib.figure import Figure  # It takes half a second, and executors need not have it.

    axes = Figure((8, 3.2), layout="constrained").subplots()
    axes.set(xlabel=label, ylabel="Loss")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: "Axes") -> bytes:
    axes.figure.figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None})
    return data.getvalue()
