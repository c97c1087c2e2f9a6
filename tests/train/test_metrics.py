import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from foveal.shards.labels import Labels, Scale
from foveal.train import metrics
from foveal.train.data.task import Task
from foveal.train.engine import losses
from foveal.train.evaluation.bootstrap import bootstrap, interval_of, resamples
from foveal.train.metrics import PhotoResults, Ranked, constant_baseline

SCALE = Scale("votes", (1.0, 2.0, 3.0))
TASK = Task(SCALE, is_classifier=False, label_rule="mean", threshold=2)
VOTES = np.array([[2.0, 0, 0], [0, 4, 0], [1, 1, 2], [0, 0, 0]])
LABELS = Labels(list("abcd"), ["test"] * 4, np.array([1, 2, 2.25, 1.5]), VOTES)
PREDICTED = np.array([[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1], [0.5, 0.5, 0]])


def test_every_metric_on_a_case_worked_by_hand():
    actual, predicted = [1, 2, 2.25, 1.5], [1, 2.5, 3, 1.5]
    assert PhotoResults.of(TASK, LABELS, PREDICTED).metrics() == pytest.approx(
        {
            "accuracy": 3 / 4,  # A mean of exactly 2 is low, and b is called high.
            "balanced_accuracy": (1 + 2 / 3) / 2,
            "lcc": stats.pearsonr(actual, predicted)[0],
            "srcc": 1,
            "mae": (0.5 + 0.75) / 4,
            "rmse": ((0.5**2 + 0.75**2) / 4) ** 0.5,
            # Photo d has no histogram, so it has no EMD.
            "emd": ((0.5**2 / 3) ** 0.5 + ((0.25**2 + 0.5**2) / 3) ** 0.5) / 3,
            "emd_r1": (0.5 / 3 + 0.75 / 3) / 3,
            "pair_accuracy": None,
        }
    )


def test_a_constant_answer_gets_the_commoner_class_and_no_correlation():
    found = constant_baseline(TASK, LABELS, np.array([0, 0, 1.0]))
    assert (found["accuracy"], found["balanced_accuracy"], found["srcc"]) == (0.75, 0.5, None)
    assert found["mae"] == pytest.approx((2 + 1 + 0.75 + 1.5) / 4)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2))
def test_correlations_match_scipy_with_ties(pairs):
    first, second = np.array(pairs, float).T
    weights = np.ones((len(pairs), 1))
    lcc = metrics.as_metrics(metrics.correlations(Ranked(first), Ranked(second), weights))["lcc"]
    if np.ptp(first) and np.ptp(second):
        assert lcc == pytest.approx(stats.pearsonr(first, second)[0], abs=1e-9)
        assert metrics.srcc(first, second) == pytest.approx(
            stats.spearmanr(first, second)[0], abs=1e-9
        )
    else:
        assert lcc is metrics.srcc(first, second) is None


def test_emd_matches_scipy_and_the_loss_matches_the_metric():
    first, second = np.random.default_rng(0).dirichlet(np.ones(10), (2, 5))
    bins = range(10)
    distances = [
        stats.wasserstein_distance(bins, bins, a, b) for a, b in zip(first, second, strict=True)
    ]
    np.testing.assert_allclose(metrics.emd(first, second, r=1) * 10, distances)
    loss = losses.emd(torch.tensor(first).log(), torch.tensor(second))
    np.testing.assert_allclose(loss, metrics.emd(first, second, r=2), atol=1e-6)


def test_the_emd_loss_has_a_finite_gradient_at_zero_distance():
    logits = torch.zeros(1, 4, requires_grad=True)
    losses.emd(logits, torch.full((1, 4), 0.25)).sum().backward()
    assert logits.grad.tolist() == [[0, 0, 0, 0]]


def test_a_rare_class_pulls_as_hard_as_a_common_one():
    bias = torch.zeros(2, requires_grad=True)
    targets = torch.eye(2)[[0, 0, 0, 1]]
    loss = losses.balanced(losses.cross_entropy, targets.mean(dim=0))(
        bias.expand(4, 2), targets
    ).mean()
    loss.backward()
    assert loss.item() == pytest.approx(np.log(2))
    assert bias.grad.abs().max() < 1e-6


def test_auc_counts_weighted_pairs_and_halves_ties():
    weights = np.array([[1.0, 1, 1, 1], [0, 2, 1, 3], [0, 0, 1, 1]]).T
    found = metrics.auc(np.array([0, 0, 1, 1]), Ranked(np.array([1, 3, 3, 4])), weights)
    np.testing.assert_allclose(found["auc"], [3.5 / 4, 7 / 8, np.nan])


def interval_of_mean(errors, groups):
    (draws,) = bootstrap([lambda weights: {"mine": errors @ weights / weights.sum(0)}], groups)
    return interval_of(draws["mine"])


def test_copies_do_not_narrow_an_interval():
    errors = np.random.default_rng(1).exponential(size=20)

    def interval(photos):
        return interval_of_mean(errors[photos], photos)

    assert interval(np.arange(20).repeat(4)) == pytest.approx(interval(np.arange(20)))
    assert interval(np.arange(2).repeat(4)) is None


def test_the_interval_of_any_named_figure_matches_scipys_bootstrap():
    errors = np.random.default_rng(1).exponential(size=200)
    theirs = stats.bootstrap([errors], np.mean, method="percentile", rng=0).confidence_interval
    assert interval_of_mean(errors, np.arange(200)) == pytest.approx(list(theirs), abs=0.02)
    assert interval_of([np.nan] * 3) is None


def test_weighted_resamples_match_scipy_on_the_repeated_rows():
    rng = np.random.default_rng(2)
    actual, predicted = rng.integers(1, 4, (2, 12)).astype(float)
    labels = Labels(list("abcdefghijkl"), ["test"] * 12, actual, np.zeros((12, 3)))
    weights = next(resamples(labels.ids))[:, :20]
    found = PhotoResults.of(TASK, labels, np.zeros((12, 0)), predicted).measure(weights)
    for n, times in enumerate(weights.T.astype(int)):
        a, b = actual.repeat(times), predicted.repeat(times)
        figures = {name: values[n] for name, values in found.items()}
        assert figures["srcc"] == pytest.approx(stats.spearmanr(a, b)[0], abs=1e-9)
        assert figures["lcc"] == pytest.approx(stats.pearsonr(a, b)[0], abs=1e-9)
        assert figures["mae"] == pytest.approx(np.abs(a - b).mean())
