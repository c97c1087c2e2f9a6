"""Fits a ridge head: a solver predicts the mean rating, and a calibration spreads it into votes."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, special
from torch import Tensor

from foveal.shards.pairs import Pairs
from foveal.train.models.base import HeadData
from foveal.train.models.ridge.bradley_terry import fit_bradley_terry
from foveal.train.models.ridge.regression import Floats, Ridge


def fit_head(
    data: HeadData, widths: Sequence[int], priors: Floats | None, solver: Callable[..., Ridge]
) -> tuple[dict[str, Tensor], NDArray[np.float64]]:
    """As `Model.fit_head`. `widths` and `priors` are those of `fit_ridge`."""
    targets, seen = data.targets, data.seen
    count, variants = len(targets), len(data.features) // len(targets)
    # A photo's variants share its group, so that they never validate each other.
    groups = np.tile(data.labels.draw_keys, variants)
    scored, pairs = data.labels.has_score, data.labels.pairs
    levels = np.where(scored, mean_level(targets), np.nan)
    if pairs:
        rows = np.concatenate([pairs.rows + n * count for n in range(variants)])
        solver = partial(fit_bradley_terry, Pairs(rows, np.tile(pairs.votes, (variants, 1))))
    fit = partial(solver, data.features, np.tile(levels, variants), widths, groups)
    ridge = fit(priors)
    held_out = ridge.out_of_fold[:count]
    if seen.any():  # Only a fit without the priors can hold those photos out.
        held_out = np.where(seen, fit().out_of_fold[:count], held_out)
    # If all the photos are copies of one, none can be held out.
    predictions = np.nan_to_num(held_out, nan=ridge.bias)
    if scored.any():
        slopes, offsets = calibrate(predictions[scored], targets[scored])
        if data.is_classifier:  # Both classes count the same, as in every classifier here.
            offsets = offsets - np.log(targets[scored].mean(axis=0))
    else:  # A strength is already the logit of beating a typical photo.
        slopes, offsets = np.array([-0.5, 0.5]), np.zeros(2)
    weights = {
        "whiten.mean": ridge.mean,
        "whiten.std": ridge.scale,
        "head.0.weight": ridge.weight[None],
        "head.0.bias": np.array([ridge.bias]),
        "head.1.weight": slopes[:, None],
        "head.1.bias": offsets,
    }
    probabilities = special.softmax(np.outer(predictions, slopes) + offsets, axis=1)
    return {name: torch.tensor(array).float() for name, array in weights.items()}, probabilities


def mean_level(distributions: Floats) -> Floats:
    """Map (N, K) distributions to their (N,) means on the levels 0 to K - 1."""
    return distributions @ np.arange(distributions.shape[1], dtype=np.float64)


def calibrate(predictions: Floats, distributions: Floats) -> tuple[Floats, Floats]:
    """Return (K,) slopes and offsets, for `softmax(prediction * slopes + offsets)`.

    The (N,) predictions are held-out estimates of `mean_level(distributions)`. The slopes rise
    with the level, so the softmax's mean rises with the prediction.
    """
    count, size = distributions.shape
    center = mean_level(distributions).mean()
    levels = np.arange(size) - center
    shifted = predictions - center
    # Half a vote, spread over all levels, keeps the logit of an unused level finite.
    votes = (distributions + 0.5 / (count * size)) / (1 + 0.5 / count)
    # This gain would reproduce the predictions. It is the default when a few rows say little.
    default = -np.log(np.mean(np.sum(votes * (levels - shifted[:, None]) ** 2, axis=1)))

    def loss(parameters: Floats) -> tuple[float, Floats]:
        log_gain, offsets = parameters[0], parameters[1:]
        tilts = np.exp(log_gain) * np.outer(shifted, levels)
        log_probabilities = special.log_softmax(tilts + offsets, axis=1)
        errors = np.exp(log_probabilities) - votes
        value = (log_gain - default) ** 2 - np.sum(votes * log_probabilities)
        gradient = np.r_[2 * (log_gain - default) + np.sum(errors * tilts), errors.sum(0)]
        return value / count, gradient / count

    start = np.r_[default, np.log(votes.mean(0))]
    best = optimize.minimize(loss, start, jac=True, method="L-BFGS-B").x
    slopes = np.exp(best[0]) * levels
    return slopes, best[1:] - slopes * center
