import numpy as np
import pytest

from foveal.train.metrics import srcc
from foveal.train.models.ridge import regression as ridge
from foveal.train.models.ridge.fit import calibrate
from foveal.train.models.ridge.regression import fit_ridge

WIDTHS = [20, 40]
TRUTH = np.random.default_rng(0).normal(size=60) / 60**0.5


def photos(count, seed=1):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, 60))
    return 3 * features + 5, features @ TRUTH + rng.normal(0, 0.3, count)


def held_out_srcc(fit, sign=1):
    features, scores = photos(500, seed=2)
    return srcc((features - fit.mean) / fit.scale @ fit.weight, sign * scores)


@pytest.fixture(params=["kernel", "gram"])
def either_solver(request, monkeypatch):
    if request.param == "gram":
        monkeypatch.setattr(ridge, "MAX_KERNEL_ROWS", 0)
        monkeypatch.setattr(ridge, "CHUNK_ROWS", 64)


@pytest.mark.usefixtures("either_solver")
def test_cross_validation_foretells_the_result_on_new_photos():
    features, scores = photos(400)
    fit = fit_ridge(features, scores, WIDTHS)
    assert held_out_srcc(fit) > 0.9
    assert srcc(fit.out_of_fold, scores) == pytest.approx(held_out_srcc(fit), abs=0.03)


@pytest.mark.usefixtures("either_solver")
def test_copies_with_random_scores_do_not_validate_each_other():
    groups = np.arange(40).repeat(4)
    features, scores = photos(40)[0][groups], np.random.default_rng(3).normal(size=40)[groups]
    assert srcc(fit_ridge(features, scores, WIDTHS).out_of_fold, scores) > 0.9
    assert srcc(fit_ridge(features, scores, WIDTHS, groups).out_of_fold, scores) < 0.4


def test_a_prior_helps_ten_ratings_and_yields_to_a_contrary_taste():
    features, scores = photos(10)
    assert held_out_srcc(fit_ridge(features, scores, WIDTHS)) < 0.6
    assert held_out_srcc(fit_ridge(features, scores, WIDTHS, priors=TRUTH[None])) > 0.85
    assert held_out_srcc(fit_ridge(features, -scores, WIDTHS, priors=TRUTH[None]), -1) > 0.85


def test_calibration_recovers_the_votes():
    means, levels = np.linspace(1, 5, 300), np.arange(7)
    votes = np.exp(-0.5 * (levels - means[:, None]) ** 2)
    votes /= votes.sum(axis=1, keepdims=True)
    slopes, offsets = calibrate(votes @ levels, votes)
    predicted = np.exp(np.outer(votes @ levels, slopes) + offsets)
    assert np.abs(predicted / predicted.sum(axis=1, keepdims=True) - votes).max() < 0.03
