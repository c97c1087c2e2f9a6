"""What a run has been through, and its plot."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from foveal.runtime.files import atomic_write
from foveal.train.metrics import TITLES, Metrics

CURVES = "curves.png"
LOG = "tensorboard"


@dataclass(frozen=True)
class Epoch:
    phase: str
    number: int
    step: int
    train_loss: float
    val_loss: float | None
    val: Metrics
    # False while the learning rate is still falling. On a small validation set, such an epoch
    # often wins by luck, and is then worse on new photos.
    settled: bool = True


@dataclass
class Progress:
    """The next step to take, and the results so far."""

    phase: int = 0
    phase_step: int = 0
    step: int = 0
    epoch_loss: float = 0.0  # Summed over the photos that this epoch has seen.
    epochs: list[Epoch] = field(default_factory=list)
    best: int | None = None  # An index into `epochs`.
    finished: bool = False

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "epochs": [Epoch(**epoch) for epoch in fields["epochs"]]})


def plot_curves(progress: Progress, metric: str, path: Path) -> None:
    from matplotlib.figure import Figure

    epochs = progress.epochs
    steps = [epoch.step for epoch in epochs]
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    losses, quality = figure.subplots(1, 2)
    losses.plot(steps, [epoch.train_loss for epoch in epochs], ".-", label="training")
    losses.plot(steps, [epoch.val_loss for epoch in epochs], ".-", label="validation")
    losses.set(xlabel="step", title="Loss")
    losses.legend()
    quality.plot(steps, [epoch.val[metric] for epoch in epochs], ".-", color="C1")
    quality.set(xlabel="step", title=f"Validation {TITLES[metric]}")
    if progress.best is not None:
        quality.axvline(steps[progress.best], color="grey", linestyle=":", label=" best checkpoint")
        quality.legend()
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)
