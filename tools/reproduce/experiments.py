"""The runs behind the tables. Each has a folder of its own, so only missing ones are trained."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import warn
from foveal.runtime.weights import WeightsUnavailable
from foveal.shards.store import Store
from foveal.train.evaluation.predictions import Predictions, predict
from foveal.train.evaluation.results import Results, as_repeats
from foveal.train.models import get_model
from foveal.train.runs.directory import RunMismatch, RunStatus, inspect_run_dir
from foveal.train.runs.launch import train
from foveal.train.runs.plan import RunPlan
from foveal.train.settings import Settings


@dataclass
class Experiments:
    """Trains and tests each model with each seed, on one store and with `shared` settings."""

    store: Store
    folder: Path
    shared: Settings
    seeds: Sequence[int]
    device: str
    without_weights: set[Settings] = field(default_factory=set)
    _predictions: dict[tuple[Settings, str], Predictions] = field(default_factory=dict)

    def runs_of(self, model: dict[str, Any]) -> list[Settings]:
        """The settings of a model's runs, one for each seed."""
        shared = self.shared
        if not get_model(model["model"]).is_classifier:
            shared = replace(shared, label_rule=None)
        return [replace(shared, **model, seed=seed) for seed in self.seeds]

    def run_dir(self, settings: Settings) -> Path:
        parts = settings.model, settings.backbone, f"tap{settings.tap}" if settings.tap else None
        return self.folder / "runs" / "-".join(filter(None, parts)) / f"seed{settings.seed}"

    def plan(self, models: Iterable[dict[str, Any]]) -> dict[Settings, RunStatus]:
        """The status of each run of these models. Raises if one cannot be trained or tested."""
        statuses = {}
        for run in dict.fromkeys(run for model in models for run in self.runs_of(model)):
            card = RunPlan.create(self.store, run, self.device).card
            try:
                statuses[run] = inspect_run_dir(self.run_dir(run), card, self.store).status
            except RunMismatch as error:
                raise FovealError(f"{error} To start again, give another --out.") from None
            if not card.photos["test"]:
                raise FovealError(f"{self.store.folder} has no test photo for {run.model}.")
        return statuses

    def train(self, settings: Settings) -> None:
        """Train or resume a run. It is left out, with a warning, if its weights are unavailable."""
        names = get_model(settings.model).parents
        parents = {name: self.run_dir(replace(settings, model=name)) for name in names}
        try:
            train(self.store, settings, self.run_dir(settings), device=self.device, parents=parents)
        except WeightsUnavailable as error:
            warn(f"Leaving out {settings.model}. {error}")
            self.without_weights.add(settings)

    def predictions(self, model: dict[str, Any], split: str) -> list[Predictions]:
        """One for each seed, or none if the model's weights are unavailable."""
        runs = [run for run in self.runs_of(model) if run not in self.without_weights]
        for run in runs:
            if (run, split) not in self._predictions:
                folder = self.run_dir(run)
                cache = folder / f"{split}.npz"
                self._predictions[run, split] = predict(
                    folder, self.store, [split], self.device, cache, keep_copies=run.keep_copies
                )
        return [self._predictions[run, split] for run in runs]

    def results(self, model: dict[str, Any], split: str) -> Results | None:
        """The model's seeds as repeats, or None if its weights are unavailable."""
        runs = self.predictions(model, split)
        return as_repeats({str(run.card.settings.seed): run for run in runs}) if runs else None
