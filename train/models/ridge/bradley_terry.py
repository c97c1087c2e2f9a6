"""Fits a ridge head to pairs, and to any scores beside them, with the Bradley-Terry loss.

A photo's strength is in logits: one that leads by 1 wins with odds of e to 1. It is the head's
prediction plus a part of the photo's own, so that many pairs of one photo are not taken for
independent evidence about its features. Candidates are averaged as in `regression`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special
from threadpoolctl import threadpool_limits

from foveal.shards.pairs import Pairs
from foveal.train.models.base import FeatureRows
from foveal.train.models.ridge import regression
from foveal.train.models.ridge.regression import Floats, Ridge

SPREAD = 2.0  # The standard deviation that is assumed of strengths, and given to scores.
OWN_SPREAD, SCORE_NOISE = 1.0, 1.0  # Of a photo's own part, and of a score around its strength.
SIGNALS = (0.2, 1.0, 5.0, 25.0)  # The candidates' variances of what the features explain.
GAINS = np.logspace(-1, 0.7, 18)
MAX_ROWS_ON_ONE_THREAD = 50_000


@dataclass(frozen=True)
class _Evidence:
    """Pairs, and (N,) scores in logits that are NaN for a photo with none."""

    pairs: Pairs
    scores: Floats

    def only(self, photos: NDArray[np.bool_]) -> Self:
        pairs = self.pairs.take(photos[self.pairs.rows].all(axis=1))
        return type(self)(pairs, np.where(photos, self.scores, np.nan))

    def loss(self, strengths: Floats, pair_weight: float = 1) -> tuple[float, Floats]:
        """The negative log likelihood, and its gradient."""
        (first, second), share = self.pairs.rows.T, self.pairs.shares[:, 0]
        lead, count = strengths[first] - strengths[second], len(strengths)
        value = pair_weight * np.sum(np.logaddexp(0, lead) - share * lead)
        slope = pair_weight * (special.expit(lead) - share)
        gradient = np.bincount(first, slope, count) - np.bincount(second, slope, count)
        errors = np.nan_to_num(strengths - self.scores)
        # Pairs fix no level, so neither do scores.
        scored = ~np.isnan(self.scores)
        errors = (errors - scored * errors.sum() / max(scored.sum(), 1)) / SCORE_NOISE
        return value + errors @ errors / 2, gradient + errors / SCORE_NOISE

    def best_gain(self, held_out: Floats) -> tuple[float, float]:
        """The loss of these predictions under the factor that suits them best, and that factor."""
        # Pairs that share photos say no more than their photos do.
        weight = min(1, len(np.unique(self.pairs.rows)) / max(len(self.pairs), 1))
        return min((self.loss(g * held_out, weight)[0] + np.log(g) ** 2, g) for g in GAINS)


def fit_bradley_terry(
    pairs: Pairs,
    features: FeatureRows,
    scores: Floats,
    widths: Sequence[int],
    groups: NDArray[Any],
    priors: Floats | None = None,
) -> Ridge:
    """As `fit_ridge`, with NaN for a missing score. It predicts scores or, with none, strengths."""
    count, ids = len(scores), np.unique(groups, return_inverse=True)[1]
    priors = np.empty((0, sum(widths))) if priors is None else priors
    mean, scale, guesses = regression.summarize(features, widths, priors)
    unit = guesses.sum(1).std() or 1.0
    guesses = ((guesses - guesses.mean(0)) / unit).astype(np.float32)
    scored = ~np.isnan(scores)
    per_logit = (scored.any() and scores[scored].std() / SPREAD) or 1 / SPREAD
    evidence = _Evidence(pairs, scores / per_logit)
    folds = regression.assign_folds(ids, 10 if count <= 200 else 5)
    tests = [folds == fold for fold in np.unique(folds)]

    weights, predictions, held_out = [], [], []
    for tilt in regression.TILTS:
        axes = _principal_axes(features, mean, scale, regression.feature_shares(widths, tilt))
        chunks = regression.standardized(features, mean, scale)
        inputs = np.concatenate([np.c_[chunk @ axes, guesses[rows]] for rows, chunk in chunks])
        for signal in SIGNALS:
            own = np.empty(count)
            for test in tests:
                own[test] = inputs[test] @ _solve(inputs, len(priors), signal, evidence.only(~test))
            best = _solve(inputs, len(priors), signal, evidence)
            along_axes, mix = np.split(best, [axes.shape[1]])
            weights.append(axes @ along_axes + mix @ priors * scale / unit)
            predictions.append(inputs @ best)
            held_out.append(own)

    def trust(evidence: _Evidence) -> Floats:
        losses = np.array([evidence.best_gain(each)[0] for each in held_out])
        return special.softmax(-regression.LIKELIHOOD_WEIGHT * losses)

    # A fold's own labels take no part in choosing the candidates that predict it.
    out_of_fold = np.sum([t * (trust(evidence.only(~t)) @ held_out) for t in tests], axis=0)
    shares, gain, bias = trust(evidence), evidence.best_gain(out_of_fold)[1], 0.0
    if scored.any():
        gain *= per_logit
        bias = float(np.mean((scores - gain * (shares @ predictions))[scored]))
    out_of_fold = gain * out_of_fold + bias if ids.any() else np.full(count, np.nan)
    return Ridge(mean, scale, gain * (shares @ weights), bias, out_of_fold)


def _principal_axes(features: FeatureRows, mean: Floats, scale: Floats, shares: Floats) -> Floats:
    """(D, axes) weights on standardized features. They span all the rows, or a sample of many."""
    step, root = -(-len(features) // regression.MAX_KERNEL_ROWS), np.sqrt(shares, dtype="f")
    sample = (np.array(features[::step], np.float32) - mean) / scale * root
    values, vectors = linalg.eigh(sample @ sample.T, driver="evd")
    kept = values > 1e-5 * values[-1]
    return root[:, None] * (sample.T @ (vectors[:, kept] / np.sqrt(values[kept])))


def _solve(inputs: Floats, priors: int, signal: float, evidence: _Evidence) -> Floats:
    """The likeliest weights on the inputs, whose last `priors` columns are the priors' guesses."""
    count, width = inputs.shape
    axes = width - priors
    shared, own = regression.PRIOR_SHARED_VARIANCE, regression.PRIOR_OWN_VARIANCE
    mix_precision = np.linalg.inv(SPREAD**2 * (shared + own * np.eye(priors)))
    start = np.r_[np.zeros(axes), np.full(priors, SPREAD * regression.PRIOR_MEAN)]
    # In these units the loss curves about equally in all directions, so L-BFGS needs few steps.
    units = (np.einsum("ij,ij->j", inputs, inputs) / 2 + 1 / signal) ** -0.5

    def loss(parameters: Floats) -> tuple[float, Floats]:
        shift, noise = parameters[:width] * units, parameters[width:]
        value, slopes = evidence.loss(inputs @ (start + shift).astype("f") + OWN_SPREAD * noise)
        pull = np.r_[shift[:axes] / signal, mix_precision @ shift[axes:]]
        gradient = np.r_[(slopes.astype("f") @ inputs + pull) * units, OWN_SPREAD * slopes + noise]
        return value + (shift @ pull + noise @ noise) / 2, gradient

    # L-BFGS takes many short steps, which are slower on several threads than on one.
    with threadpool_limits(1 if count <= MAX_ROWS_ON_ONE_THREAD else None, "blas"):
        best = optimize.minimize(
            loss, np.zeros(width + count), jac=True, method="L-BFGS-B", tol=1e-6
        )
    return (start + best.x[:width] * units).astype("f")
