"""A run's phases, and what each step sees. It follows from the seed, so a run can resume."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from foveal.shards.labels import Rows
from foveal.shards.reader import Reader
from foveal.train import ranks
from foveal.train.models.base import Columns, Model, Phase
from foveal.train.settings import Settings, option_name


class Step(NamedTuple):
    rows: Rows
    draws: Rows  # (columns, N): which of each column's inputs each photo shows.

    def own_share(self) -> "Step":
        share = ranks.own_share(len(self.rows))
        return Step(self.rows[share], self.draws[:, share])


def phases_of(model: Model, settings: Settings) -> list[Phase]:
    """The model's own phases, with the user's choices laid over them."""
    phases = []
    for phase in model.phases():
        epochs, lr = settings.epochs, settings.lr
        if not phase.unfrozen:
            epochs, lr = settings.head_epochs or epochs, settings.head_lr
        chosen = replace(
            phase,
            epochs=epochs or phase.epochs,
            lr=lr or phase.lr,
            optimizer=settings.optimizer or phase.optimizer,
            weight_decay=phase.weight_decay
            if settings.weight_decay is None
            else settings.weight_decay,
        )
        phases.append(chosen)
    return phases


def unused_options(model: Model, settings: Settings) -> list[str]:
    phases = phases_of(model, settings)
    unused = [] if any(not phase.unfrozen for phase in phases) else ["head_epochs", "head_lr"]
    unused += [] if any(phase.optimizer == "sgd" for phase in phases) else ["momentum"]
    return [option_name(n) for n in unused if getattr(settings, n) != getattr(Settings, n)]


def epoch_steps(
    reader: Reader, rows: Rows, columns: Columns, batch_size: int, rng: np.random.Generator
) -> list[Step]:
    """Every row once, in a random order and with a random input for each column."""
    return [
        Step(batch, np.stack([rng.integers(len(column), size=len(batch)) for column in columns]))
        for batch in split_rows(reader.shuffled(rows, rng), batch_size)
    ]


def split_rows(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
