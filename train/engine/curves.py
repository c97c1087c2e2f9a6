"""Draws curves.png: each epoch's losses and validation metric, the phases, and the best epoch."""

from __future__ import annotations

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from foveal.runtime.files import atomic_write
from foveal.train.checkpoints.state import Epoch, TrainState
from foveal.train.metrics import TITLES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TRAINING, VALIDATION, BEST, QUIET = "#3b76b5", "#e08a1e", "#1a7f4b", "#666666"


def plot_curves(state: TrainState, metric: str, path: Path) -> None:
    with atomic_write(path) as file:
        draw_curves(state, metric).savefig(file, format="png", dpi=110)


def draw_curves(state: TrainState, metric: str) -> Figure:
    """The losses beside `metric`, which is the one that chooses the best epoch."""
    from matplotlib.figure import Figure  # Slow to import.

    epochs = state.epochs
    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, quality = figure.subplots(1, 2)
    # Not steps, since a phase of few steps, such as a ridge fit, would have no width.
    x = np.arange(1, len(epochs) + 1)
    train, val, values = np.array(
        [(epoch.train_loss, epoch.val_loss, epoch.val[metric]) for epoch in epochs], float
    ).T
    losses.plot(x, train, ".-", color=TRAINING, label="training")
    if not np.isnan(val).all():
        losses.plot(x, val, ".-", color=VALIDATION, label="validation")
    losses.set_ylabel("Loss")

    quality.set_ylabel(f"Validation {TITLES[metric]}")
    if np.isnan(values).all():
        quality.set_yticks([])
        quality.text(0.5, 0.5, "Not measured", ha="center", transform=quality.transAxes)
    else:
        quality.plot(x, values, "o-", color=VALIDATION, markersize=5)
        if any(unsettled := [not epoch.settled for epoch in epochs]):
            label = "not a candidate: the learning rate is still falling"
            points = x[unsettled], values[unsettled]
            quality.plot(*points, "o", color=VALIDATION, mfc="white", markersize=5, label=label)

    if (best := state.best) is not None:
        for axes, line in (losses, train if np.isnan(val[best]) else val), (quality, values):
            axes.plot(x[best], line[best], "*", color=BEST, markersize=14)
        losses.lines[-1].set_label("best.pt")
        figure.suptitle(_caption(epochs, best, metric), fontsize=10)
    for axes in losses, quality:
        _mark_phases(axes, epochs)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _mark_phases(axes: Axes, epochs: list[Epoch]) -> None:
    """Shade every other phase, and name each above the plot if there are several."""
    axes.set(xlabel="epoch", xlim=(0.5, len(epochs) + 0.5))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.spines[["top", "right"]].set_visible(False)
    phases = [(name, len(list(own))) for name, own in groupby(epoch.phase for epoch in epochs)]
    start = 0.5
    for number, (name, length) in enumerate(phases if len(phases) > 1 else ()):
        if number % 2:
            axes.axvspan(start, start + length, color="#eceef2", zorder=0)
        place = axes.get_xaxis_transform()
        axes.text(start + length / 2, 1.02, name, color=QUIET, ha="center", transform=place)
        start += length


def _caption(epochs: list[Epoch], index: int, metric: str) -> str:
    """Which epoch best.pt holds, and why, since it need not be the peak of the curve."""
    best, title = epochs[index], TITLES[metric]
    which = f"best.pt is epoch {index + 1}"
    if best.number != index + 1:
        which += f" ({best.phase} {best.number})"
    if (value := best.val[metric]) is None:
        return f"{which}. Validation gave no {title} to choose by."
    which += f", with {title} {value:.3f}"
    higher = [epoch for epoch in epochs if (v := epoch.val[metric]) is not None and v > value]
    if not higher:
        return f"{which}, the highest on validation."
    if not any(epoch.settled for epoch in higher):
        return f"{which}. Hollow points can be higher by luck, so they do not count."
    if epochs[0].cross_val:  # Only a ridge head has it.
        return f"{which}. After a ridge fit, an epoch has to improve the loss as well."
    return f"{which}. It is the last, as there are too few validation photos to choose by."
