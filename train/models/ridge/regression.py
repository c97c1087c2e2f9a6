"""Ridge regression that chooses its own penalties by cross-validation.

Features come in blocks, ordered from shallow to deep. A candidate model is a penalty and a tilt,
which favours one end of that order. Few rows are solved in kernel form, where leaving a group out
is exact and cheap. Many rows are read in chunks into Gram matrices.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special
from threadpoolctl import threadpool_limits

from foveal.train.models.base import FeatureRows

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Chunks = Iterator[tuple[slice, Floats]]

TILTS = (-1.0, 1.5)
PENALTIES = np.logspace(-2, 1.5, 8)
# Held-out errors are not independent, so their log likelihood counts for less.
LIKELIHOOD_WEIGHT = 0.5
MAX_KERNEL_ROWS = 2000
CHUNK_ROWS = 4096
# What is assumed of a prior's coefficient, in standard deviations of the score, before any rating.
PRIOR_MEAN = 0.5
PRIOR_SHARED_VARIANCE = 0.2
PRIOR_OWN_VARIANCE = 0.03


@dataclass(frozen=True)
class Ridge:
    """The map `(features - mean) / scale @ weight + bias`, and its cross-validated predictions."""

    mean: Floats
    scale: Floats
    weight: Floats
    bias: float
    out_of_fold: Floats


def fit_ridge(
    features: FeatureRows,
    scores: Floats,
    widths: Sequence[int],
    groups: NDArray[Any] | None = None,
    priors: Floats | None = None,
) -> Ridge:
    """Fit (N,) scores from (N, D) features, whose blocks have `widths`, shallowest first.

    Rows with the same value in `groups` never validate each other. If there is only one group,
    the out-of-fold predictions are NaN. `priors` are (P, D) weights on the raw features, whose
    sum is the best guess before any rating. Their overall scale does not matter.
    """
    count = len(scores)
    if count < 2 or len(features) != count:
        raise ValueError(f"A fit needs 2 or more scored rows: got {len(features)} and {count}.")
    ids = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    priors = np.empty((0, sum(widths))) if priors is None else priors
    mean, scale, guesses = summarize(features, widths, priors)
    if not (np.isfinite(mean).all() and np.isfinite(scores).all()):
        raise ValueError("Features and scores must be finite.")

    # Each prior is regressed like the scores, so any mix of them can be subtracted afterwards.
    unit = guesses.sum(1).std() or 1.0
    targets = np.column_stack([scores, guesses / unit])
    targets -= targets.mean(0)
    solve = _solve_kernel if count <= MAX_KERNEL_ROWS else _solve_gram
    chunks = partial(standardized, features, mean, scale)
    # The kernel form's many small steps stall on several threads, if the machine is busy.
    with threadpool_limits(1 if solve is _solve_kernel else None, "blas"):
        weight, mix, held_out = solve(
            chunks, targets, widths, ids if ids.any() else np.arange(count)
        )

    # A fold's own mean score is low when its held-out rows are high, which would bias their
    # correlation downwards. So every fold shares the overall mean.
    bias = float(np.mean(scores))
    out_of_fold = held_out + bias if ids.any() else np.full(count, np.nan)
    return Ridge(mean, scale, weight + mix @ priors * scale / unit, bias, out_of_fold)


def _chunks(features: FeatureRows) -> Chunks:
    for start in range(0, len(features), CHUNK_ROWS):
        rows = slice(start, min(start + CHUNK_ROWS, len(features)))
        yield rows, np.array(features[rows], dtype=np.float32)


def standardized(features: FeatureRows, mean: Floats, scale: Floats) -> Chunks:
    for rows, chunk in _chunks(features):
        chunk -= mean
        chunk /= scale
        yield rows, chunk


def summarize(
    features: FeatureRows, widths: Sequence[int], priors: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the features' (D,) mean and scale, and the priors' (N, P) predictions."""
    count = len(features)
    origin = np.array(features[0:1], dtype=np.float32)[0]
    total, squares = np.zeros((2, sum(widths)))
    guesses = np.empty((count, len(priors)))
    for rows, chunk in _chunks(features):
        chunk -= origin
        total += chunk.sum(0)
        squares += np.einsum("ij,ij->j", chunk, chunk)
        guesses[rows] = chunk @ priors.T.astype(np.float32)
    variance = np.maximum(squares / count - (total / count) ** 2, 0)
    # A few rows can agree by chance, so each variance is drawn towards its block's median.
    typical = [np.median(block) for block in np.split(variance, np.cumsum(widths)[:-1])]
    variance = (count * variance + 2 * np.repeat(typical, widths)) / (count + 2)
    scale = np.sqrt(np.where(variance > 0, variance, 1))
    return (origin + total / count).astype(np.float32), scale.astype(np.float32), guesses


def feature_shares(widths: Sequence[int], tilt: float) -> Floats:
    """Return (D,) prior variances of the weights, which sum to 1."""
    shares = special.softmax(tilt * np.linspace(-1, 1, len(widths)))
    return np.repeat(shares / widths, widths)


def assign_folds(ids: Ints, folds: int) -> Ints:
    """Deal the groups into folds, largest first, and return each row's fold."""
    sizes = np.bincount(ids)
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    return (np.argsort(order) % folds)[ids]


def _mix_priors(residuals: Floats, spread: float) -> tuple[Floats, float]:
    """Regress the scores' held-out residuals on the priors', given as (N, 1 + P).

    Return the priors' (P,) coefficients and the log likelihood of what is left.
    """
    own, priors = residuals[:, 0] / spread, residuals[:, 1:]
    count, width = priors.shape
    precision = np.linalg.inv(PRIOR_SHARED_VARIANCE + PRIOR_OWN_VARIANCE * np.eye(width))
    surprise = own - PRIOR_MEAN * priors.sum(1)
    noise = (np.sum((own - priors @ np.linalg.lstsq(priors, own)[0]) ** 2) + 2) / (count + 2)
    shift = np.linalg.solve(priors.T @ priors + noise * precision, priors.T @ surprise)
    error = np.sum((surprise - priors @ shift) ** 2) + noise * shift @ precision @ shift
    return (PRIOR_MEAN + shift) * spread, -count / 2 * np.log(error + 1e-9)


def _solve_kernel(
    chunks: Callable[[], Chunks], targets: Floats, widths: Sequence[int], ids: Ints
) -> tuple[Floats, Floats, Floats]:
    """Return (D,) weights, the priors' (P,) coefficients and (N,) nested held-out predictions."""
    features = np.concatenate([chunk for _, chunk in chunks()])
    shares = np.stack([feature_shares(widths, tilt) for tilt in TILTS])
    kernels = np.stack([x @ x.T for x in (features * s for s in np.sqrt(shares, dtype="f"))])

    held_out = np.empty(len(ids))
    # More folds are less pessimistic, which matters most where they cost least.
    folds = assign_folds(ids, 20 if len(ids) <= 200 else 5)
    for fold in np.unique(folds):
        test, train = folds == fold, folds != fold
        duals, mix = _average_candidates(kernels[:, train][:, :, train], targets[train], ids[train])
        held_out[test] = np.einsum("tij,tj->i", kernels[:, test][:, :, train], duals)
        held_out[test] += targets[test, 1:] @ mix
    duals, mix = _average_candidates(kernels, targets, ids)
    return (duals @ features * shares).sum(0), mix, held_out


def _average_candidates(kernels: Floats, targets: Floats, ids: Ints) -> tuple[Floats, Floats]:
    """Average all candidates by how well each predicts the groups that it leaves out.

    Return the (tilts, N) dual weights and the priors' (P,) coefficients.
    """
    targets = targets - targets.mean(0)
    spread = float(targets[:, 0].std()) or 1e-6
    duals, mixes, likelihoods = [], [], []
    for kernel in kernels:
        for dual, residuals in zip(*_leave_groups_out(kernel, targets, ids), strict=True):
            mix, likelihood = _mix_priors(residuals, spread)
            duals.append(dual[:, 0] - dual[:, 1:] @ mix)
            mixes.append(mix)
            likelihoods.append(likelihood)
    trust = special.softmax(LIKELIHOOD_WEIGHT * np.array(likelihoods))
    weighted = (trust[:, None] * duals).reshape(len(kernels), len(PENALTIES), -1)
    return weighted.sum(1), trust @ mixes


def _leave_groups_out(kernel: Floats, targets: Floats, ids: Ints) -> tuple[Floats, Floats]:
    """Return each penalty's dual weights and held-out residuals, both (penalties, N, targets)."""
    count = len(ids)
    centered = kernel - kernel.mean(0) - kernel.mean(1, keepdims=True) + kernel.mean()
    values, vectors = linalg.eigh(centered, driver="evd")
    # Removing the constant from the basis leaves the intercept free of the penalty.
    vectors = vectors - vectors.mean(0, dtype=np.float64)
    inverse = 1 / (values.clip(min=0) + PENALTIES[:, None])
    duals = vectors @ (inverse[:, :, None] * (vectors.T @ targets))

    sizes = np.bincount(ids)
    if sizes.max() == count:
        return duals, np.zeros_like(duals)
    residuals = duals / (inverse @ np.square(vectors).T)[:, :, None]
    for group in np.flatnonzero(sizes > 1):
        rows = ids == group
        block = (vectors[rows] * inverse[:, None]) @ vectors[rows].T
        residuals[:, rows] = np.linalg.solve(block, duals[:, rows])
    return duals, residuals


def _solve_gram(
    chunks: Callable[[], Chunks], targets: Floats, widths: Sequence[int], ids: Ints
) -> tuple[Floats, Floats, Floats]:
    """Return what `_solve_kernel` does, from the candidate that best predicts the first fold."""
    folds = assign_folds(ids, 5)
    width, count = sum(widths), folds.max() + 1
    # BLAS fills only the upper triangle, in place, which halves the work.
    grams = [np.zeros((width, width), np.float32, order="F") for _ in range(count)]
    moments = np.zeros((count, width, targets.shape[1]))
    for rows, chunk in chunks():
        for fold in range(count):
            chosen = folds[rows] == fold
            if chosen.any():
                part = chunk[chosen]
                linalg.blas.ssyrk(1, part.T, beta=1, c=grams[fold], overwrite_c=True)
                moments[fold] += part.T @ targets[rows][chosen].astype(np.float32)

    def solve(penalty: float, tilt: float, without: int | None) -> Floats:
        kept = [fold for fold in range(count) if fold != without]
        system = np.zeros((width, width), order="F")
        for fold in kept:
            system += grams[fold]
        system[np.diag_indices(width)] += penalty / feature_shares(widths, tilt)
        factor = linalg.cho_factor(system, overwrite_a=True, check_finite=False)
        return linalg.cho_solve(factor, moments[kept].sum(0), check_finite=False)

    def error(penalty: float, tilt: float) -> float:
        weight = solve(penalty, tilt, without=0)[:, 0]
        return weight @ (linalg.blas.ssymv(1, grams[0], weight) - 2 * moments[0, :, 0])

    penalty = min(PENALTIES, key=lambda penalty: error(penalty, 0))
    tilt = min(TILTS, key=lambda tilt: error(penalty, tilt))
    fold_weights = np.stack([solve(penalty, tilt, fold) for fold in range(count)], dtype="f")
    residuals = targets.copy()
    for rows, chunk in chunks():
        residuals[rows] -= (chunk @ fold_weights)[folds[rows], np.arange(len(chunk))]
    mix, _ = _mix_priors(residuals, float(targets[:, 0].std()) or 1e-6)
    contrast = np.r_[1, -mix]
    return solve(penalty, tilt, None) @ contrast, mix, targets[:, 0] - residuals @ contrast
