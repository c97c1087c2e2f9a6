"""How far a run has come, its results so far, and which epoch is the best."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any, Self

from foveal.train.metrics import Metrics


@dataclass(frozen=True)
class Epoch:
    """One epoch's results. `number` counts from 1 in its phase, and `step` over the whole run."""

    phase: str
    number: int
    step: int
    train_loss: float
    val_loss: float | None
    val: Metrics
    # False while the learning rate is still falling. On a small validation set, such an epoch
    # often wins by luck, and is then worse on new photos.
    settled: bool = True
    cross_val: Metrics | None = None  # Of a ridge head, over the training photos.

    def merit(self, metric: str) -> tuple[float, float]:
        """The metric and the negated loss on validation, so that higher is better in both."""
        value = self.val[metric]
        return -math.inf if value is None else value, -(self.val_loss or 0)


@dataclass
class TrainState:
    """The next step to take, and the results so far."""

    phase: int = 0
    phase_step: int = 0
    step: int = 0
    epoch_loss: float = 0.0  # Summed over the photos that this epoch has seen.
    epochs: list[Epoch] = field(default_factory=list)
    best: int | None = None  # An index into `epochs`.
    finished: bool = False
    # The metrics of a constant answer on the validation photos or, with none, the training ones.
    constant: Metrics | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "epochs": [Epoch(**epoch) for epoch in fields["epochs"]]})

    def reopen(self, steps_per_epoch: int) -> None:
        """Go back from the end of the run to the end of its last epoch, so that more can follow."""
        self.phase, self.finished = self.phase - 1, False
        self.phase_step = self.epochs[-1].number * steps_per_epoch

    def add_epoch(self, epoch: Epoch, metric: str | None, *, needs_both: bool = False) -> bool:
        """Record an epoch, and say whether it is the best by `metric`. With none, the last is.

        The loss breaks ties. With `needs_both`, the metric and the loss must each be better.
        """
        best = None if self.best is None else self.epochs[self.best]
        if not (best and best.settled):
            is_best = True
        elif epoch.settled and metric:
            new, old = epoch.merit(metric), best.merit(metric)
            is_best = all(map(operator.gt, new, old)) if needs_both else new > old
        else:
            is_best = epoch.settled
        if is_best:
            self.best = len(self.epochs)
        self.epochs.append(epoch)
        self.epoch_loss = 0.0
        return is_best
