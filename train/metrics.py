"""Metrics and their bootstrap intervals. A metric that does not apply is None.

A resample is a weight for each photo, the number of times it was drawn. So the predictions are
sorted once, and many resamples are measured in one array operation.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from foveal.runtime.terminal import warn
from foveal.shards.labels import Floats, Labels, Rows
from foveal.train.data.task import Mask, Task

Metrics = dict[str, float | None]
Intervals = dict[str, tuple[float, float] | None]

TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "lcc": "LCC",
    "srcc": "SRCC",
    "mae": "MAE",
    "rmse": "RMSE",
    "emd": "EMD (r=2)",
    "emd_r1": "EMD (r=1)",
}
ACCURACIES, CORRELATIONS = ("accuracy", "balanced_accuracy"), ("lcc", "srcc")
HIGHER_IS_BETTER = ACCURACIES + CORRELATIONS
RESAMPLES = 1000
MIN_BOOTSTRAP_GROUPS = 5
WEIGHTS_AT_ONCE = 2**17  # Small enough to stay in the processor's cache.
COLLAPSED_SPREAD = 0.002  # As a share of the range that predictions can take.
MIN_PHOTOS_FOR_COLLAPSE = 3


def lcc(first: Floats, second: Floats) -> float | None:
    """Pearson's linear correlation coefficient, or None if either side is constant."""
    return _correlation(first, second, "lcc")


def srcc(first: Floats, second: Floats) -> float | None:
    """Spearman's rank correlation coefficient."""
    return _correlation(first, second, "srcc")


def _correlation(first: Floats, second: Floats, name: str) -> float | None:
    weights = np.ones((len(first), 1))
    return _or_none(_correlations(_Sorted(first), _Sorted(second), weights)[name][0])


class _Sorted:
    """Values that are sorted once, and then ranked under any weights."""

    def __init__(self, values: Floats) -> None:
        self.centred, self._order = values - values.mean(dtype=float), np.argsort(values)
        ordered = values[self._order]
        self._first_tie = np.searchsorted(ordered, values, "left")
        self._past_ties = np.searchsorted(ordered, values, "right")

    def ranks(self, weights: Floats) -> Floats:
        """(N, resamples) doubled ranks, with a mean of exactly 0. Ties share their mean rank."""
        below = np.zeros((len(weights) + 1, weights.shape[1]))
        np.cumsum(weights[self._order], axis=0, out=below[1:])
        return below[self._first_tie] + below[self._past_ties] - below[-1]


def _correlations(first: _Sorted, second: _Sorted, weights: Floats) -> dict[str, Floats]:
    """LCC and SRCC under each column of `weights`. They are NaN where a side is constant."""
    a, b = first.ranks(weights), second.ranks(weights)
    ab, aa, bb = (np.einsum("nr,nr,nr->r", weights, *pair) for pair in ((a, b), (a, a), (b, b)))
    x, y = first.centred, second.centred
    mx, my, xy, xx, yy = np.stack([x, y, x * y, x * x, y * y]) @ weights / weights.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        linear = (xy - mx * my) / np.sqrt((xx - mx**2) * (yy - my**2))
        values = np.where(aa * bb > 0, [linear, ab / np.sqrt(aa * bb)], np.nan)
    return dict(zip(CORRELATIONS, values.clip(-1, 1), strict=True))


def emd(first: Floats, second: Floats, r: int) -> Floats:
    """The earth mover's distance between the rows of two (N, ratings) distributions."""
    return (np.abs(np.cumsum(first - second, axis=1)) ** r).mean(axis=1) ** (1 / r)


def _known_mean(values: Floats, weights: Floats) -> Floats:
    """Weighted means along the last axis of `values`, over those that are not NaN."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.where(known, values, 0) @ weights / (known @ weights)


@dataclass(frozen=True)
class PhotoResults:
    """Each photo's label and prediction, and the `names` of the metrics that apply to them.

    The EMDs are NaN for a photo with no histogram, or no predicted distribution.
    """

    names: tuple[str, ...]
    is_high: Mask
    predicted_high: Mask
    actual: Floats
    predicted: Floats
    probabilities: Floats  # (N, outputs), with no columns if only scores were predicted.
    emd_r2: Floats
    emd_r1: Floats

    @classmethod
    def of(
        cls, task: Task | None, labels: Labels, probabilities: Floats, scores: Floats | None = None
    ) -> Self:
        """With no `task`, the `scores` are on another scale, and only correlations apply."""
        if scores is None:
            assert task
            scores = task.scores(probabilities)
        names: tuple[str, ...] = CORRELATIONS
        is_high = predicted_high = np.zeros(len(labels), bool)
        r2 = r1 = np.full(len(labels), np.nan)
        if task:
            names = ACCURACIES if task.is_classifier else tuple(TITLES)
            is_high, predicted_high = task.is_high(labels), task.predicts_high(scores)
        if task and probabilities.size:
            targets = task.targets(labels)
            r2, r1 = (
                np.where(labels.has_votes, emd(probabilities, targets, r), np.nan) for r in (2, 1)
            )
        return cls(names, is_high, predicted_high, labels.scores, scores, probabilities, r2, r1)

    def __len__(self) -> int:
        return len(self.actual)

    def take(self, rows: Rows) -> Self:
        arrays = (field.name for field in fields(self) if field.name != "names")
        return replace(self, **{name: getattr(self, name)[rows] for name in arrays})

    def metrics(self, rows: Rows | None = None) -> Metrics:
        """Every metric in TITLES, over these rows or over all."""
        results = self if rows is None else self.take(rows)
        return as_metrics(results.measure(np.ones((len(results), 1)))[:, 0])

    def measure(self, weights: Floats) -> Floats:
        """(N, resamples) weights -> (metrics, resamples) values, NaN where one does not apply."""
        right, high, low, mae, mse, r2, r1 = _known_mean(self._terms, weights)
        values = {
            "accuracy": right,
            "balanced_accuracy": (high + low) / 2,
            **_correlations(*self._sorted, weights),
            "mae": mae,
            "rmse": np.sqrt(mse),
            "emd": r2,
            "emd_r1": r1,
        }
        return np.array([values[n] if n in self.names else right * np.nan for n in TITLES])

    @cached_property
    def _terms(self) -> Floats:
        """(terms, N) values, whose means give every metric but the correlations."""
        right, error = self.is_high == self.predicted_high, self.predicted - self.actual
        recalls = (np.where(side, right, np.nan) for side in (self.is_high, ~self.is_high))
        return np.stack([right, *recalls, abs(error), error**2, self.emd_r2, self.emd_r1])

    @cached_property
    def _sorted(self) -> tuple[_Sorted, _Sorted]:
        return _Sorted(self.actual), _Sorted(self.predicted)


def _or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def as_metrics(values: Iterable[float]) -> Metrics:
    """Values in the order of TITLES, by name."""
    return dict(zip(TITLES, map(_or_none, values), strict=True))


def constant_baseline(task: Task, labels: Labels, distribution: Floats) -> Metrics:
    """The metrics of predicting `distribution`, and the commoner class, for every photo."""
    results = PhotoResults.of(task, labels, np.tile(distribution, (len(labels), 1)))
    share = float(results.is_high.mean())
    return results.metrics() | {"accuracy": max(share, 1 - share), "lcc": None, "srcc": None}


def resamples(groups: ArrayLike) -> Iterator[Floats]:
    """(N, some resamples) weights of photos drawn with replacement. Too few photos give none.

    Photos that share one of `groups` are drawn together, since copies are not separate evidence.
    """
    names, members = np.unique(groups, return_inverse=True)
    count, rng = len(names), np.random.default_rng(0)
    step = max(1, WEIGHTS_AT_ONCE // max(1, len(members)))
    for start in range(0, RESAMPLES, step) if count >= MIN_BOOTSTRAP_GROUPS else ():
        draws = rng.choice(count, (min(step, RESAMPLES - start), count))
        times = [np.bincount(draw, minlength=count) for draw in draws]
        yield np.stack(times, axis=1, dtype=float)[members]


def intervals_of(draws: Floats) -> Intervals:
    """The 95% percentile interval of each metric, from its (metrics, resamples) values."""
    intervals: Intervals = dict.fromkeys(TITLES)
    for name, values in zip(TITLES, draws, strict=True):
        if len(known := values[np.isfinite(values)]):
            low, high = np.percentile(known, [2.5, 97.5])
            intervals[name] = float(low), float(high)
    return intervals


def bootstrap(
    measure: Callable[[Rows], Metrics], rows: Rows, groups: ArrayLike | None = None
) -> Intervals:
    """Intervals for any function of rows. `PhotoResults.measure` is quicker for its own metrics."""
    draws = [
        measure(rows.repeat(times.astype(int)))
        for weights in resamples(rows if groups is None else groups)
        for times in weights.T
    ]
    return intervals_of(np.array([[draw[name] for draw in draws] for name in TITLES], float))


def warn_of_collapse(task: Task, scores: Floats) -> None:
    """Warn if the model gives nearly the same score to every photo."""
    if (
        len(scores) >= MIN_PHOTOS_FOR_COLLAPSE
        and scores.std() < COLLAPSED_SPREAD * task.score_range
    ):
        warn(
            f"The model has collapsed to a constant, about {scores.mean():.2f} for every photo. "
            "The likely cause is too high a learning rate (--lr), or too few training steps."
        )
