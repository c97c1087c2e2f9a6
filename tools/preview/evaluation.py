"""The part of a page about a run on shards: its metrics, a scatter plot and telling photos."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.ticker import MaxNLocator

from foveal.pipeline.photos.photo import Photo
from foveal.runtime.errors import FovealError
from foveal.shards.labels import Floats, Rows
from foveal.shards.store import Store
from foveal.tools.preview.tiles import read_photo_views
from foveal.train.data.task import Task
from foveal.train.evaluation.predictions import Predictions
from foveal.train.evaluation.statistics import evaluate
from foveal.train.metrics import TITLES

EXAMPLES = 6
MAX_POINTS = 2000
MARGIN = 0.05  # Around the points, as a share of their range.
MIN_RANGE = 0.1  # So that rounding noise does not fill an axis.


@dataclass(frozen=True)
class Example:
    """A photo with its predicted and real scores and votes. The real votes may be unknown."""

    name: str
    photo: Photo
    predicted: float
    predicted_votes: Sequence[float]
    actual: float
    actual_votes: Sequence[float] | None


@dataclass(frozen=True)
class Axis:
    """A range of scores, on which positions run from 0 to 100."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Floats) -> Self:
        margin = MARGIN * max(np.ptp(values), MIN_RANGE)
        return cls(values.min() - margin, values.max() + margin)

    def position(self, value: float) -> float:
        return round(float(100 * (value - self.low) / (self.high - self.low)), 2)

    def ticks(self) -> list[tuple[str, float]]:
        """The label and position of each tick."""
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
        return [(f"{t:g}", self.position(t)) for t in ticks if self.low <= t <= self.high]


class Scatter:
    """Predicted against real scores. Each axis fits its points."""

    def __init__(
        self, names: list[str], actual: Floats, predicted: Floats, one_scale: bool
    ) -> None:
        # A store's order is random, so its first photos are a fair sample.
        self.names, self.one_scale = names[:MAX_POINTS], one_scale
        self.actual, self.predicted = actual[:MAX_POINTS], predicted[:MAX_POINTS]
        self.x, self.y = Axis.around(self.actual), Axis.around(self.predicted)

    def diagonal(self) -> list[tuple[float, float]]:
        """The ends of the line where predicted equals real, if the plot has such a line."""
        low, high = max(self.x.low, self.y.low), min(self.x.high, self.y.high)
        ends = (low, high) if self.one_scale and low < high else ()
        return [(self.x.position(end), self.y.position(end)) for end in ends]

    def points(self) -> Iterator[tuple[str, float, float]]:
        """Each point's label, x and y."""
        for name, x, y in zip(self.names, self.actual, self.predicted, strict=True):
            yield f"{name}: real {x:.2f}, predicted {y:.2f}", self.x.position(x), self.y.position(y)


@dataclass(frozen=True)
class Evaluation:
    """What evaluation.html shows. `result` is that of `train evaluate --json`."""

    task: Task
    result: dict[str, Any]
    scatter: Scatter
    examples: dict[str, list[Example]]

    @classmethod
    def of(cls, predictions: Predictions, store: Store) -> Self:
        if not len(scored := np.flatnonzero(predictions.labels.has_score)):
            raise FovealError("The page needs scores. For pairs alone, use `train evaluate`.")
        result, predictions = evaluate(predictions), predictions.take(scored)
        task, labels, outcomes = predictions.card.task, predictions.labels, predictions.outcomes
        actual, predicted = outcomes.actual, outcomes.predicted
        targets = task.targets(labels) if predictions.same_scale else None
        if targets is None:
            errors = np.abs(predicted.argsort().argsort() - actual.argsort().argsort())
        else:
            errors = np.abs(predicted - task.scores(targets))

        def examples(order: Rows) -> list[Example]:
            rows = order[:EXAMPLES]
            has_votes = labels.has_votes | task.is_classifier
            return [
                Example(
                    item.name,
                    item.photo,
                    predicted[row],
                    predictions.probabilities[row].tolist(),
                    actual[row],
                    targets[row].tolist() if targets is not None and has_votes[row] else None,
                )
                for item, row in zip(
                    read_photo_views(store, labels.take(rows).ids, ()), rows, strict=True
                )
            ]

        one_scale = predictions.same_scale and not task.is_classifier
        orders = {"Best": -predicted, "Worst": predicted, "Largest errors": -errors}
        return cls(
            task,
            result,
            Scatter(labels.ids, actual, predicted, one_scale),
            {title: examples(np.argsort(keys)) for title, keys in orders.items()},
        )

    @property
    def titles(self) -> dict[str, str]:
        """Of the metrics that apply."""
        return {name: title for name, title in TITLES.items() if self.result[name] is not None}
