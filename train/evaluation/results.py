"""One method's predictions for some photos, whether from a run, a series of runs or a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from typing import Self

import numpy as np

from foveal.runtime.errors import FovealError, check_choice
from foveal.shards.labels import Floats, Labels, Rows, Scale
from foveal.shards.splits import SPLITS
from foveal.shards.store import Store
from foveal.train.data.protocols import LEFT_OUT
from foveal.train.data.run_data import RunData
from foveal.train.data.task import TWO_SIDED, Mask, Task
from foveal.train.metrics import (
    TITLES,
    Figures,
    Metrics,
    PhotoResults,
    as_metrics,
    constant_baseline,
)
from foveal.train.settings import Settings


class NoPhotos(FovealError):
    """No photo is left to evaluate."""


@dataclass(frozen=True, kw_only=True)
class Results:
    """A method's predictions for the photos in `labels`, which are on `scale`.

    `repeats` holds the predictions of each seed or model, by name. Their metrics are averaged, and
    their predictions never are. `task` is None if they are on another scale than the labels.
    """

    model: str
    protocol: str
    scale: Scale
    labels: Labels
    repeats: dict[str, PhotoResults]
    output_names: list[str]
    task: Task | None
    mean_target: list[float]
    trained_on: Mask | None  # Whether it trained on each photo or a copy. A table may not say.
    leaks: list[str] = field(default_factory=list)  # Copies of training or validation photos.
    missing: list[str] = field(default_factory=list)  # Photos that a table has no prediction for.
    unmatched: list[str] = field(default_factory=list)  # A table's names that fit no photo.
    pairs_touching: int = 0  # The store's pairs with a photo in the chosen splits.
    folds: dict[str, int] = field(default_factory=dict)  # Of each photo, if they were pooled.

    @property
    def same_scale(self) -> bool:
        return self.task is not None

    @property
    def outcomes(self) -> PhotoResults:
        """The predictions of a method that has only one repeat."""
        (only,) = self.repeats.values()
        return only

    def metrics(self) -> Metrics:
        return as_metrics(self.measure(np.ones((len(self.labels), 1))))

    def measure(self, weights: Floats) -> Figures:
        """As `PhotoResults.measure`, averaged over the repeats.

        A metric that one of them lacks is NaN, since skipping a collapsed seed would flatter.
        """
        each = [repeat.measure(weights) for repeat in self.repeats.values()]
        return {name: np.mean([figures[name] for figures in each], axis=0) for name in TITLES}

    def constant(self) -> Metrics:
        """The metrics of always predicting the training set's mean."""
        if not self.task:
            return dict.fromkeys(TITLES)
        return constant_baseline(self.task, self.labels, np.array(self.mean_target))

    def slices(self) -> dict[str, Rows]:
        """The photos in each third of the scale. On AVA these are the FF-VEN paper's slices."""
        if self.scale.kind in TWO_SIDED:
            return {}
        edges = np.linspace(self.scale.ratings[0], self.scale.ratings[-1], 4)
        thirds = np.where(self.labels.has_score, np.digitize(self.labels.scores, edges[1:-1]), -1)
        return {
            f"[{low:.3g}, {high:.3g}{']' if third == 2 else ')'}": np.flatnonzero(thirds == third)
            for third, (low, high) in enumerate(pairwise(edges))
        }

    def take(self, rows: Rows) -> Self:
        return replace(
            self,
            labels=self.labels.take(rows),
            repeats={name: repeat.take(rows) for name, repeat in self.repeats.items()},
            trained_on=None if self.trained_on is None else self.trained_on[rows],
        )

    def take_pairs(self, kept: Mask) -> Self:
        labels = replace(self.labels, pairs=self.labels.pairs.take(kept))
        repeats = {name: replace(repeat, labels=labels) for name, repeat in self.repeats.items()}
        return replace(self, labels=labels, repeats=repeats)


def on_shared_photos(several: Sequence[Results]) -> list[Results]:
    """Each of the results, cut to the photos and pairs that all have, in the first one's order."""
    rows = [{photo: row for row, photo in enumerate(one.labels.ids)} for one in several]
    shared = [photo for photo in rows[0] if all(photo in other for other in rows)]
    if not shared:
        raise NoPhotos(
            "The runs share no photo in this split. Train them with the same --fold or "
            "--protocol, or with --folds, which tests on every photo."
        )
    parts = [
        one.take(np.array([row_of[photo] for photo in shared]))
        for one, row_of in zip(several, rows, strict=True)
    ]
    # One number for each pair, in whichever order it has its photos.
    keys = [np.sort(part.labels.pairs.rows) @ (len(shared), 1) for part in parts]
    common = reduce(np.intersect1d, keys)
    return [part.take_pairs(np.isin(own, common)) for part, own in zip(parts, keys, strict=True)]


def as_repeats(named: dict[str, Results]) -> Results:
    """Repeats of one method, such as its seeds, as one result on the photos that they share."""
    parts = on_shared_photos(list(named.values()))
    known = [part.trained_on for part in parts if part.trained_on is not None]
    return replace(
        parts[0],
        repeats={name: part.outcomes for name, part in zip(named, parts, strict=True)},
        trained_on=reduce(np.logical_or, known) if known else None,
        leaks=list(dict.fromkeys(leak for part in parts for leak in part.leaks)),
        missing=list(dict.fromkeys(photo for part in parts for photo in part.missing)),
    )


def rows_in(data: RunData, splits: Sequence[str], task: Task | None = None) -> Rows:
    """The photos that --split chooses."""
    for split in splits:
        check_choice("split", split, (*SPLITS, "all"))
    rows = data.rows((*SPLITS, LEFT_OUT) if "all" in splits else splits, task)
    if not len(rows):
        what = "pair with both photos" if data.labels.pairs else "photo to evaluate"
        raise NoPhotos(
            f"{data.store.folder} has no {what} in the split {', '.join(splits)}. "
            "Choose another --split, such as all."
        )
    return rows


def default_task(store: Store, *, is_classifier: bool = False) -> tuple[Task, list[float]]:
    """The task of a run with default options on this store, and its mean training target."""
    data = RunData.of(store, [], Settings())
    rows = data.rows(["train"])
    labels = data.labels.take(rows if len(rows) else data.rows(SPLITS))
    task = Task.choose(Settings(label_rule="mean"), store.manifest, is_classifier, labels)
    return task, task.mean_target(labels)
