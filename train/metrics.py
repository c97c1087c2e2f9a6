"""The metrics, under any weights of the photos. A metric that does not apply is None.

To add one, give it a title in TITLES and a line in `PhotoResults.measure`. Its intervals,
comparisons and reports follow from those, and from HIGHER_IS_BETTER.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from foveal.runtime.terminal import warn
from foveal.shards.labels import Floats, Labels, Rows
from foveal.train.data.task import Mask, Task

Metrics = dict[str, float | None]
Figures = dict[str, Floats]  # A value for each column of weights, NaN where there is none.

TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "lcc": "LCC",
    "srcc": "SRCC",
    "mae": "MAE",
    "rmse": "RMSE",
    "emd": "EMD (r=2)",
    "emd_r1": "EMD (r=1)",
    "pair_accuracy": "Pair accuracy",
}
ACCURACIES, CORRELATIONS = ("accuracy", "balanced_accuracy"), ("lcc", "srcc")
HIGHER_IS_BETTER = (*ACCURACIES, *CORRELATIONS, "pair_accuracy")
COLLAPSED_SPREAD = 0.002  # As a share of the range that predictions can take.
MIN_PHOTOS_FOR_COLLAPSE = 3


def srcc(first: Floats, second: Floats) -> float | None:
    """Spearman's rank correlation coefficient, or None if either side is constant."""
    weights = np.ones((len(first), 1))
    return as_metrics(correlations(Ranked(first), Ranked(second), weights))["srcc"]


class Ranked:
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


def correlations(first: Ranked, second: Ranked, weights: Floats) -> Figures:
    """LCC and SRCC under each column of `weights`. They are NaN where a side is constant."""
    a, b = first.ranks(weights), second.ranks(weights)
    ab, aa, bb = (np.einsum("nr,nr,nr->r", weights, *pair) for pair in ((a, b), (a, a), (b, b)))
    x, y = first.centred, second.centred
    with np.errstate(invalid="ignore", divide="ignore"):
        mx, my, xy, xx, yy = np.stack([x, y, x * y, x * x, y * y]) @ weights / weights.sum(axis=0)
        linear = (xy - mx * my) / np.sqrt((xx - mx**2) * (yy - my**2))
        values = np.where(aa * bb > 0, [linear, ab / np.sqrt(aa * bb)], np.nan)
    return dict(zip(CORRELATIONS, values.clip(-1, 1), strict=True))


def auc(is_good: Floats, scores: Ranked, weights: Floats) -> Figures:
    """The share of pairs of a good and a bad photo in which the good one scores higher."""
    pairs = (is_good @ weights) * ((1 - is_good) @ weights)
    with np.errstate(invalid="ignore"):
        return {"auc": (pairs + is_good @ (weights * scores.ranks(weights))) / (2 * pairs)}


def pair_accuracy(labels: Labels, scores: Floats, weights: Floats) -> Figures:
    """The share of pairs with a winner in which it scores higher. Equal scores count half.

    A pair is drawn with its photos: once if they are drawn together, else for each meeting of them.
    """
    winners, losers = labels.pairs.decided.T
    right = (np.sign(scores[winners] - scores[losers]) + 1) / 2
    together = (labels.draw_units[winners] == labels.draw_units[losers])[:, None]
    times = weights[winners] * np.where(together, 1, weights[losers])
    return {"pair_accuracy": _known_mean(right, times)}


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
    labels: Labels
    is_high: Mask
    predicted_high: Mask
    predicted: Floats
    probabilities: Floats  # (N, outputs), with no columns if only scores were predicted.
    emd_r2: Floats
    emd_r1: Floats

    @classmethod
    def of(
        cls, task: Task | None, labels: Labels, probabilities: Floats, scores: Floats | None = None
    ) -> Self:
        """With no `task`, the `scores` are on another scale, and only their order counts."""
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
        return cls(names, labels, is_high, predicted_high, scores, probabilities, r2, r1)

    @property
    def actual(self) -> Floats:
        return self.labels.scores

    def take(self, rows: Rows) -> Self:
        arrays = (field.name for field in fields(self) if field.name not in ("names", "labels"))
        taken = {name: getattr(self, name)[rows] for name in arrays}
        return replace(self, labels=self.labels.take(rows), **taken)

    def with_correlations(self) -> Self:
        """Rank a classifier too, by its probability of high."""
        return replace(self, names=self.names + CORRELATIONS)

    def metrics(self) -> Metrics:
        return as_metrics(self.measure(np.ones((len(self.actual), 1))))

    def measure(self, weights: Floats) -> Figures:
        """Every metric in TITLES, under each column of the (N, resamples) weights."""
        right, high, low, mae, mse, r2, r1 = _known_mean(self._terms, weights)
        values = {
            "accuracy": right,
            "balanced_accuracy": (high + low) / 2,
            "mae": mae,
            "rmse": np.sqrt(mse),
            "emd": r2,
            "emd_r1": r1,
        }
        if (scored := self.labels.has_score).any():
            values |= correlations(*self._ranked, weights if scored.all() else weights[scored])
        values = {name: value for name, value in values.items() if name in self.names}
        if self.labels.pairs:
            values |= pair_accuracy(self.labels, self.predicted, weights)
        return {name: values.get(name, np.full_like(right, np.nan)) for name in TITLES}

    @cached_property
    def _terms(self) -> Floats:
        """(terms, N) values, whose means give every metric but the correlations."""
        right, error = self.is_high == self.predicted_high, self.predicted - self.actual
        recalls = (np.where(side, right, np.nan) for side in (self.is_high, ~self.is_high))
        terms = np.stack([right, *recalls, abs(error), error**2, self.emd_r2, self.emd_r1])
        return np.where(self.labels.has_score, terms, np.nan)

    @cached_property
    def _ranked(self) -> tuple[Ranked, Ranked]:
        scored = self.labels.has_score
        return Ranked(self.actual[scored]), Ranked(self.predicted[scored])


def as_metrics(figures: Figures) -> Metrics:
    """Figures that were measured under one column of weights, as plain numbers."""
    return {name: one.item() if np.isfinite(one) else None for name, one in figures.items()}


def constant_baseline(task: Task, labels: Labels, distribution: Floats) -> Metrics:
    """The metrics of predicting `distribution`, and the commoner class, for every photo."""
    results = PhotoResults.of(task, labels, np.tile(distribution, (len(labels), 1)))
    is_high = results.is_high[labels.has_score]
    accuracy = float(max(is_high.mean(), 1 - is_high.mean())) if len(is_high) else None
    return results.metrics() | {"accuracy": accuracy, "lcc": None, "srcc": None}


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
