"""Writes best.pt, last.pt and run.json as a run trains."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from foveal.runtime.run_files import LAST
from foveal.train import distributed
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.checkpoint import Checkpoint, write_summary
from foveal.train.checkpoints.state import TrainState
from foveal.train.models.base import Model


@dataclass
class CheckpointSaver:
    """Saves checkpoints. Every rank calls its methods, and only rank 0 writes."""

    folder: Path
    card: Card
    model: Model
    trained_on: dict[str, bytes]
    cleared: list[str]
    interval_seconds: float
    _saved_at: float = field(default_factory=time.monotonic)

    def is_due(self) -> bool:
        """Whether it is time for last.pt. Every rank gets the same answer."""
        return distributed.on_any_rank(time.monotonic() - self._saved_at >= self.interval_seconds)

    def save(
        self, name: str, state: TrainState, scores: list[float], optimizer: dict[str, Any] | None
    ) -> None:
        """Write best.pt, or run.json and last.pt. `scores` are for the validation photos."""
        if distributed.is_rank_zero():
            if name == LAST:  # The summary comes first, since last.pt marks a run as finished.
                write_summary(self.folder, self.card, state)
            resume = {"progress": asdict(state), "optimizer": optimizer}
            photos = self.trained_on, self.cleared
            checkpoint = Checkpoint(self.card, self.model.weights(), *photos, scores, resume)
            checkpoint.save(self.folder / name)
        if name == LAST:
            self._saved_at = time.monotonic()
