from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from foveal.runtime.errors import FovealError
from foveal.shards.labels import AVA_SCALE, Labels, Scale
from foveal.train.data.protocols import apply_protocol, describe_protocol
from foveal.train.data.task import Task
from foveal.train.settings import Settings

AVA = SimpleNamespace(dataset="ava", scale=AVA_SCALE, protocol="the list")
OWN = SimpleNamespace(dataset="folder", scale=Scale("score", (0.0, 5.0, 10.0)))


def on_ava(*histograms):
    votes = np.array(
        [[votes.get(rating, 0) for rating in range(1, 11)] for votes in histograms], float
    )
    return Labels(
        list(map(str, range(len(votes)))), ["train"] * len(votes), AVA_SCALE.mean(votes), votes
    )


def test_the_mode_rule_is_avas_default_for_classifiers_and_breaks_ties_low():
    labels = on_ava({4: 5, 7: 5}, {7: 3, 1: 2}, {5: 9, 10: 8}, {6: 1, 7: 1})
    task = Task.choose(Settings(), AVA, True, labels)
    assert task.usable(labels).tolist() == [True, True, False, False]
    assert task.targets(labels)[:2].tolist() == [[1, 0], [0, 1]]
    assert Task.choose(Settings(label_rule="mean"), AVA, True, labels).usable(labels).all()


def test_a_mean_of_exactly_five_is_low_from_counts_and_from_proportions():
    counts = [{5 - step: n, 5: 7, 5 + step: n} for step in range(1, 5) for n in range(1, 30)]
    shares = [{rating: n / sum(votes.values()) for rating, n in votes.items()} for votes in counts]
    labels = on_ava(*counts, *shares, {5: 500, 6: 1})
    high = Task.choose(Settings(), AVA, False, labels).is_high(labels)
    assert np.flatnonzero(high).tolist() == [len(labels) - 1]


def test_lone_scores_keep_their_mean_and_split_at_the_median():
    labels = Labels(list("abc"), ["train"] * 3, np.array([0, 6.0, 10]), np.zeros((3, 3)))
    task = Task.choose(Settings(), OWN, False, labels)
    np.testing.assert_allclose(task.targets(labels), [[1, 0, 0], [0, 0.8, 0.2], [0, 0, 1]])
    assert task.threshold == 6
    assert Task.choose(Settings(), OWN, False, labels.take([1, 2, 2])).threshold == 8
    for settings in Settings(label_rule="mode"), Settings(threshold=11):
        with pytest.raises(FovealError, match="scores from 0 to 10"):
            Task.choose(settings, OWN, True, labels)


@pytest.fixture(scope="module")
def many():
    return on_ava({5: 2}, {1: 1, 10: 1}, *[{6: 1, 7: 1}] * 25_505)


@pytest.mark.parametrize(
    ("protocol", "shares"),
    [("ffven", (0.9216, 0.0744, 0.0039)), ("photonet", (0.840, 0.060, 0.100))],
)
def test_protocols_split_in_their_papers_proportions(many, protocol, shares):
    splits = apply_protocol(many, AVA, Settings(protocol=protocol))
    counts = Counter(splits)
    assert [counts[s] / len(many) for s in ("train", "val", "test")] == pytest.approx(
        shares, rel=0.2
    )
    assert counts["left out"] == (splits[0] == "left out") == (protocol == "ffven")


def test_the_stores_splits_are_the_default_and_variance_can_leave_photos_out(many):
    assert apply_protocol(many, AVA, Settings()) == many.splits
    assert describe_protocol(Settings(), AVA) == "the list"
    assert describe_protocol(Settings(fold="1/2"), AVA, 2) == "2 folds, pooled, seed 0"
    settings = Settings(max_variance=0.25)
    splits, phrase = apply_protocol(many, AVA, settings), describe_protocol(settings, AVA)
    assert splits[:3] == ["train", "left out", "train"] and "0.25" in phrase


def test_folds_test_every_photo_once(many):
    folds = np.array([apply_protocol(many, AVA, Settings(fold=f"{n}/3")) for n in (1, 2, 3)])
    assert ((folds == "test").sum(axis=0) == 1).all()
    with pytest.raises(FovealError, match="such as 2/5"):
        apply_protocol(many, AVA, Settings(fold="4/3"))
