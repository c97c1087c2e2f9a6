import numpy as np
import pytest

from foveal.shards.pairs import Pairs
from foveal.train.metrics import srcc
from foveal.train.models.ridge import regression
from foveal.train.models.ridge.bradley_terry import fit_bradley_terry
from tests.train.models.test_ridge import TRUTH, WIDTHS, held_out_srcc, photos


def compared(scores, rows):
    return Pairs.summed(rows, np.eye(2)[scores[rows].argmax(axis=1)])


def at_random(scores, count):
    rows = np.random.default_rng(0).integers(len(scores), size=(count, 2))
    return compared(scores, rows[rows[:, 0] != rows[:, 1]])


def fit(pairs, features, scores=None, priors=None):
    scores = np.full(len(features), np.nan) if scores is None else scores
    return fit_bradley_terry(pairs, features, scores, WIDTHS, np.arange(len(features)), priors)


@pytest.mark.parametrize("sample", [2000, 100])
def test_pairs_teach_nearly_as_much_as_scores(sample, monkeypatch):
    features, scores = photos(250)
    from_scores = held_out_srcc(regression.fit_ridge(features, scores, WIDTHS))
    monkeypatch.setattr(regression, "MAX_KERNEL_ROWS", sample)
    ridge = fit(at_random(scores, 1500), features)
    assert held_out_srcc(ridge) > from_scores - 0.03
    assert srcc(ridge.out_of_fold, scores) == pytest.approx(held_out_srcc(ridge), abs=0.06)


def test_a_few_choices_keep_the_start_and_many_overrule_it():
    features, scores = photos(8)
    pairs = compared(scores, np.arange(8).reshape(4, 2))
    assert held_out_srcc(fit(pairs, features, priors=TRUTH[None])) > 0.85
    features, scores = photos(60)
    assert held_out_srcc(fit(at_random(-scores, 200), features, priors=TRUTH[None]), -1) > 0.85


def test_pairs_improve_on_a_few_scores_and_keep_their_scale():
    features, scores = photos(210)
    few = np.where(np.arange(210) < 15, 50 + 10 * scores, np.nan)
    mixed = fit(at_random(scores, 800), features, few)
    alone = regression.fit_ridge(features[:15], few[:15], WIDTHS)
    assert held_out_srcc(mixed) > held_out_srcc(alone) + 0.2
    assert np.abs(mixed.out_of_fold - (50 + 10 * scores)).mean() < 5


def test_a_photo_is_predicted_without_its_own_pairs():
    features, _ = photos(210)
    noise = np.random.default_rng(5).normal(size=210)
    ridge = fit(at_random(noise, 2000), features)
    fitted = (features - ridge.mean) / ridge.scale @ ridge.weight
    assert abs(srcc(ridge.out_of_fold, noise)) < 0.2 < srcc(fitted, noise) - 0.2
