"""Writes best.pt, last.pt and run.json as a run trains."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foveal.train import distributed
from foveal.train.checkpoints.checkpoint import BEST, LAST, Checkpoint
from foveal.train.checkpoints.state import TrainState
from foveal.train.runs.directory import write_summary
from foveal.train.runs.plan import RunPlan


class CheckpointSaver:
    """Saves checkpoints. Every rank calls its methods, and only rank 0 writes."""

    def __init__(self, folder: Path, plan: RunPlan, interval_seconds: float) -> None:
        self.folder, self._plan, self._interval = folder, plan, interval_seconds
        self._photos = plan.trained_on(), plan.cleared()
        self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        """Whether it is time for last.pt. Every rank gets the same answer."""
        return distributed.on_any_rank(time.monotonic() - self._saved_at >= self._interval)

    def save_best(self, state: TrainState, scores: list[float]) -> None:
        """Write best.pt. `scores` are the predictions for the validation photos."""
        self._save(BEST, state, scores, None)

    def save_last(
        self, state: TrainState, scores: list[float], optimizer: dict[str, Any] | None
    ) -> None:
        """Write run.json, and last.pt with all that a resume needs."""
        if distributed.is_rank_zero():
            write_summary(self.folder, self._plan.card, state)
        # After the summary, since this is what marks a run as finished.
        self._save(LAST, state, scores, optimizer)
        self._saved_at = time.monotonic()

    def _save(
        self, name: str, state: TrainState, scores: list[float], optimizer: dict[str, Any] | None
    ) -> None:
        if distributed.is_rank_zero():
            card, weights = self._plan.card, self._plan.model.weights()
            resume = {"progress": asdict(state), "optimizer": optimizer}
            Checkpoint(card, weights, *self._photos, scores, resume).save(self.folder / name)
