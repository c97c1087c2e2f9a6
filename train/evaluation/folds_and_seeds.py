"""The results of a series: its folds pooled photo by photo, and its seeds kept as repeats."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.shards.labels import Labels
from foveal.shards.pairs import Pairs
from foveal.shards.store import Store
from foveal.train.data.protocols import describe_protocol
from foveal.train.evaluation.predictions import Predictions, Predictor
from foveal.train.evaluation.results import NoPhotos, Results, as_repeats, default_task
from foveal.train.metrics import PhotoResults
from foveal.train.runs.series import Series, read_series


def runs_in(folder: Path) -> list[Path]:
    """The runs of a finished series. Anything else is one run."""
    if not (series := read_series(folder)):
        return [folder]
    if series.pending:
        raise FovealError(
            f"{folder} is unfinished, as {series.pending[0]} is still to be trained. "
            "Repeat its train run command to finish it."
        )
    return series.folders(folder)


def predict_series(folder: Path, predictor: Predictor, splits: Sequence[str]) -> Results:
    """On its own data, a fold predicts the photos that it held out. Otherwise it is a repeat."""
    if not (series := read_series(folder)):
        return predictor.predict(folder, splits)
    runs = series.folders(folder)
    if not (series.folds and predictor.is_own_data(predictor.load(runs[0]))):
        return as_repeats({run.name: predictor.predict(run, splits) for run in runs})
    if not set(splits) <= {"test", "all"}:
        raise FovealError(
            f"The folds in {folder} test on every photo, so give --split test or all. "
            f"For other splits, evaluate one fold, such as {runs[0]}."
        )
    seeds = {}
    for seed in series.seeds:
        folds = []
        for run in series.folders(folder, seed):
            with suppress(NoPhotos):  # A fold of a small data set can be empty.
                folds.append(predictor.predict(run, ["test"], is_own=True))
        seeds[f"seed{seed}"] = _pool(folder, folds, series, predictor.store)
    return as_repeats(seeds)


def _pool(folder: Path, folds: Sequence[Predictions], series: Series, store: Store) -> Results:
    """One prediction for each photo, from the fold that did not train on it."""
    if not folds:
        raise NoPhotos(f"The runs in {folder} trained on every photo in {store.folder}.")
    first, parts = folds[0], [fold.labels for fold in folds]
    # Only the pairs within a fold count, as each fold trained on the others' photos.
    starts = np.cumsum([0, *map(len, parts[:-1])])
    pairs = Pairs(
        np.concatenate([part.pairs.rows + n for part, n in zip(parts, starts, strict=True)]),
        np.concatenate([part.pairs.votes for part in parts]),
    )
    labels = Labels(
        [photo for part in parts for photo in part.ids],
        [split for part in parts for split in part.splits],
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.votes for part in parts]),
        [group for part in parts for group in part.groups],
        pairs,
    )
    if len(set(labels.ids)) < len(labels):
        raise FovealError(f"The folds in {folder} overlap. Train them again, with --overwrite.")
    task = first.task
    # As in `Predictor.predict`, another scale keeps the photos of any variance.
    settings = first.card.settings if task else replace(first.card.settings, max_variance=None)
    if task and any(fold.task != task for fold in folds):  # Each took its own photos' median.
        task, _ = default_task(store, is_classifier=task.is_classifier)
    probabilities = np.concatenate([fold.probabilities for fold in folds])
    scores = first.card.task.scores(probabilities)
    return replace(
        first,
        protocol=describe_protocol(settings, store.manifest, series.folds),
        labels=labels,
        repeats={"": PhotoResults.of(task, labels, probabilities, scores)},
        task=task,
        mean_target=np.mean([fold.mean_target for fold in folds], axis=0).tolist(),
        trained_on=np.concatenate([f.trained_on for f in folds if f.trained_on is not None]),
        leaks=[leak for fold in folds for leak in fold.leaks],
        pairs_touching=len(store.reader([]).labels.pairs),
        folds={photo: number for number, part in enumerate(parts, 1) for photo in part.ids},
    )
