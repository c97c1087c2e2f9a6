import numpy as np
import pytest

from foveal.shards.labels import Labels, Scale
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
