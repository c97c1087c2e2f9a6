"""What each step of a run sees and how it learns. It follows from the seed, so a run can resume."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from foveal.shards.labels import Rows
from foveal.shards.reader import Reader
from foveal.train.feed import Step, split_rows
from foveal.train.models.base import Columns, Model, Phase
from foveal.train.settings import Settings, option_name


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


class Learner:
    """Freezes all but what a phase trains, and takes its steps."""

    def __init__(
        self, model: Model, phase: Phase, momentum: float, steps: int, state: dict[str, Any] | None
    ) -> None:
        model.requires_grad_(False)
        for module in model.head, *phase.unfrozen:
            module.requires_grad_(True)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._phase, self._steps = phase, steps
        self._optimizer: torch.optim.Optimizer
        if phase.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(
                trained, phase.lr, momentum, weight_decay=phase.weight_decay
            )
        else:
            self._optimizer = torch.optim.AdamW(
                trained, phase.lr, weight_decay=phase.weight_decay, fused=True
            )
        if state:
            self._optimizer.load_state_dict(state)

    def learn(self, loss: torch.Tensor, step: int) -> None:
        if self._phase.anneals:
            self._optimizer.param_groups[0]["lr"] = self._phase.lr * (1 - step / self._steps)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()

    def state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()


def epoch_steps(
    reader: Reader, rows: Rows, columns: Columns, batch_size: int, rng: np.random.Generator
) -> list[Step]:
    """Every row once, in a random order and with a random input for each column."""
    return [
        Step(batch, np.stack([rng.integers(len(column), size=len(batch)) for column in columns]))
        for batch in split_rows(reader.shuffled(rows, rng), batch_size)
    ]
