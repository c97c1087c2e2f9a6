import numpy as np
import pytest

from foveal.shards.labels import PAIRS_SCALE, Labels, Scale
from foveal.shards.pairs import Pairs
from foveal.tools.fit.verdict import in_words, judge
from foveal.train.data.task import Task
from foveal.train.models.ridge.regression import fit_ridge


def judged(actual, scores, baseline=None, seen=0, groups=()):
    count, is_binary = len(actual), set(actual) <= {0, 1}
    ids = list(map(str, range(count)))
    labels = Labels(ids, ["train"] * count, np.array(actual, float), np.zeros((count, 2)), groups)
    task = Task(Scale("binary" if is_binary else "score", (0, 1)), is_binary, "mean", 0.5)
    baseline = scores if baseline is None else baseline
    return {"init": "builtin"} | judge(labels, task, scores, baseline, np.arange(count) < seen)


@pytest.mark.parametrize("levels", [2, 5])
def test_random_ratings_are_rarely_called_learnt(levels):
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(60):
        actual = rng.permutation(np.arange(12.0) % levels)
        scores = fit_ridge(rng.normal(size=(12, 40)), actual, [20, 20]).out_of_fold
        verdicts.append(judged(actual, scores)["verdict"])
    assert verdicts.count("unclear") >= 57


@pytest.mark.parametrize("actual", [np.arange(40.0), np.arange(40.0) // 20])
def test_a_model_is_compared_only_on_photos_that_the_baseline_never_saw(actual):
    report = judged(actual, actual, -actual, seen=10)
    assert (report["verdict"], report["comparison"]) == ("good", "better")
    assert (report["model"]["n"], report["baseline"]["n"]) == (40, 30)
    assert report["model"]["interval"][0] < report["model"]["value"] == pytest.approx(1)
    assert "on the other 30" in "".join(in_words(report))
    assert "Too few photos are left" in "".join(in_words(judged(actual, actual, seen=40)))


def test_copies_and_a_lone_good_photo_are_little_evidence():
    scores = np.arange(40.0)
    assert judged(scores, scores, groups=list("abcde" * 8))["verdict"] == "too few"
    assert judged(scores // 39, scores)["verdict"] == "unclear"


def test_every_kept_photo_against_every_rejected_one_is_judged_as_their_auc():
    is_kept, scores = np.arange(30) < 12, np.random.default_rng(0).normal(size=30)
    scores += is_kept
    rows = [(a, b) for a in range(12) for b in range(12, 30)]
    ids, pairs = list(map(str, range(30))), Pairs.summed(rows, [(1, 0)] * len(rows))
    labels = Labels(ids, ["train"] * 30, np.full(30, np.nan), np.zeros((30, 2)), pairs=pairs)
    task = Task(PAIRS_SCALE, True, "mean", 0.5)
    on_pairs = judge(labels, task, scores, -scores, np.zeros(30, bool))
    on_labels = judged(is_kept, scores, -scores)
    assert on_pairs["model"]["n"] == 12 * 18
    assert on_pairs["model"]["interval"] == pytest.approx(on_labels["model"]["interval"])
    assert on_pairs["comparison"] == on_labels["comparison"]
