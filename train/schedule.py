"""What each step of a run sees and how it learns. It follows from the seed, so a run can resume."""

from dataclasses import replace

import numpy as np
import torch

from foveal.shards.labels import Rows
from foveal.shards.reader import Reader
from foveal.train.feed import Step, split_rows
from foveal.train.models.base import Columns, Model, Phase
from foveal.train.settings import Settings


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


def start_phase(model: Model, phase: Phase, momentum: float) -> torch.optim.Optimizer:
    """Freeze all but what this phase trains, and make its optimizer."""
    model.requires_grad_(False)
    for module in model.head, *phase.unfrozen:
        module.requires_grad_(True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if phase.optimizer == "sgd":
        return torch.optim.SGD(trained, phase.lr, momentum, weight_decay=phase.weight_decay)
    return torch.optim.AdamW(trained, phase.lr, weight_decay=phase.weight_decay, fused=True)


def epoch_steps(
    reader: Reader, rows: Rows, columns: Columns, settings: Settings, phase: int, epoch: int
) -> list[Step]:
    """Every row once, in a new order and with new draws for each epoch."""
    rng = np.random.default_rng([settings.seed, phase, epoch])
    return [
        Step(batch, np.stack([rng.integers(len(column), size=len(batch)) for column in columns]))
        for batch in split_rows(reader.shuffled(rows, rng), settings.batch_size)
    ]
