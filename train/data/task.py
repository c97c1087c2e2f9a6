"""What a run predicts, and how labels become its targets."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from foveal.runtime.errors import FovealError, check_choice
from foveal.shards.labels import AVA_SCALE, Floats, Labels, Scale
from foveal.shards.manifest import Manifest
from foveal.train.settings import Settings

PAPERS_THRESHOLD = 5.0
MODE_LOW, MODE_HIGH = 4, 7
# The kinds of scale that have only low and high, and what is high on each.
TWO_SIDED = {"binary": "labelled good", "pairs": "preferred to a typical photo"}

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Task:
    """A classifier predicts low or high. Any other model predicts a distribution of ratings.

    On pairs alone, every model is a classifier of whether a photo beats a typical one.
    """

    scale: Scale
    is_classifier: bool
    label_rule: str
    threshold: float

    @classmethod
    def choose(
        cls, settings: Settings, manifest: Manifest, is_classifier: bool, train: Labels
    ) -> Self:
        """Pick the label rule and threshold from the options, the scale and the `train` labels."""
        scale = manifest.scale
        can_use_mode = is_classifier and scale == AVA_SCALE and not train.pairs
        rule = settings.label_rule or (
            "mode" if can_use_mode and settings.threshold is None else "mean"
        )
        check_choice("label rule", rule, ("mode", "mean"))
        if scale.kind != "pairs" and not train.has_score.any():
            raise FovealError("No training photo has a score. Score more, or use pairs alone.")
        if rule == "mode" and train.pairs:
            raise FovealError("--label-rule mode is not for pairs. Use --label-rule mean.")
        if rule == "mode" and not can_use_mode:
            raise FovealError(
                f"--label-rule mode is for the column models on {AVA_SCALE}, and this is "
                f"{settings.model} on {scale}. Use --label-rule mean."
            )
        if settings.threshold is not None:
            if rule == "mode":
                raise FovealError("--label-rule mode takes no --threshold. Leave one of them out.")
            if not scale.ratings[0] <= settings.threshold < scale.ratings[-1]:
                raise FovealError(f"--threshold {settings.threshold:g} is outside the {scale}.")
            threshold = settings.threshold
        elif scale.kind in TWO_SIDED:
            threshold = 0.5
        elif manifest.dataset in ("ava", "photonet"):
            threshold = PAPERS_THRESHOLD
        else:
            threshold = float(np.median(scores := train.scores[train.has_score]))
            if threshold == scores.max() > scores.min():  # No photo would be above it.
                threshold = float(np.unique(scores)[-2:].mean())
        return cls(scale, is_classifier or scale.kind in TWO_SIDED, rule, threshold)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "scale": Scale.from_dict(fields["scale"])})

    def resolve(self, settings: Settings) -> Settings:
        """`settings` with the label rule and the threshold that this task uses."""
        threshold = self.threshold if self.label_rule == "mean" else None
        return replace(settings, label_rule=self.label_rule, threshold=threshold)

    @property
    def outputs(self) -> int:
        return 2 if self.is_classifier else len(self.scale.ratings)

    @property
    def output_names(self) -> list[str]:
        return ["low", "high"] if self.is_classifier else [f"{r:g}" for r in self.scale.ratings]

    @property
    def score_range(self) -> float:
        return 1 if self.is_classifier else self.scale.ratings[-1] - self.scale.ratings[0]

    @property
    def metric(self) -> str:
        """The metric that chooses the best epoch."""
        if self.scale.kind == "pairs":
            return "pair_accuracy"
        return "balanced_accuracy" if self.is_classifier else "srcc"

    @property
    def rule(self) -> str:
        """Which photos count as high, in words."""
        if self.scale.kind in TWO_SIDED:
            return TWO_SIDED[self.scale.kind]
        if self.label_rule == "mode":
            return f"most voted {MODE_HIGH} or more, against {MODE_LOW} or less"
        return f"a mean above {self.threshold:g}"

    def usable(self, labels: Labels) -> Mask:
        """Which photos the label rule applies to. The mode rule drops the middle ratings."""
        if self.label_rule == "mean":
            return labels.has_label
        modes = most_voted(labels)
        return labels.has_votes & ((modes <= MODE_LOW) | (modes >= MODE_HIGH))

    def is_high(self, labels: Labels) -> Mask:
        if self.label_rule == "mode":
            return most_voted(labels) >= MODE_HIGH
        return labels.scores > self.threshold

    def targets(self, labels: Labels) -> Floats:
        """(N, outputs) probabilities. A score without votes is split between two ratings.

        They are zeros for a photo with no score.
        """
        scored = labels.has_score[:, None]
        if self.is_classifier:
            return np.eye(2)[self.is_high(labels).astype(int)] * scored
        from_scores = self.scale.distributions(labels.scores)
        votes = np.where(labels.has_votes[:, None], labels.votes, from_scores)
        return np.where(scored, votes / votes.sum(axis=1, keepdims=True), 0)

    def mean_target(self, labels: Labels) -> list[float]:
        """The answer of a model that has learnt only the mean."""
        totals = self.targets(labels).sum(axis=0)
        return (totals / totals.sum()).tolist() if totals.any() else [0.5, 0.5]

    def scores(self, probabilities: Floats) -> Floats:
        """The predicted mean rating, or a classifier's probability of high."""
        return probabilities[:, 1] if self.is_classifier else probabilities @ self.scale.ratings

    def predicts_high(self, scores: Floats) -> Mask:
        return scores > (0.5 if self.is_classifier else self.threshold)


def most_voted(labels: Labels) -> NDArray[np.intp]:
    """Each photo's most-voted rating, counted from 1. A tie goes to the lowest."""
    return labels.votes.argmax(axis=1) + 1
