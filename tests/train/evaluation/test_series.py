"""Folds and seeds, on their own data set and on another."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from foveal.runtime.errors import FovealError
from foveal.shards import open_shards
from foveal.shards.labels import Scale
from foveal.train.evaluation.predictions import Predictor, predict
from foveal.train.evaluation.statistics import estimate
from foveal.train.runs import launch_series
from foveal.train.runs.launch import train
from foveal.train.runs.launch_series import train_series
from foveal.train.runs.lookup import load_run
from foveal.train.settings import Settings
from tests.own_code import edit
from tests.samples import times
from tests.train import toy
from tests.train.evaluation.conftest import invoke, json_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("toy_models")]

TOY = Settings("colour", batch_size=4)
NEED_ONE_SCALE = "accuracy", "balanced_accuracy", "mae", "rmse", "emd", "emd_r1"


@pytest.fixture(scope="module")
def folds(scenes, tmp_path_factory, toy_models):
    folder = tmp_path_factory.mktemp("folds")
    train_series(scenes, TOY, folder, folds=2, seeds=[0, 1], device="cpu")
    return folder


def test_folds_are_pooled_by_photo_and_seeds_are_averaged_by_metric(scenes, folds):
    srccs = []
    for seed in 0, 1:
        parts = [predict(run, scenes, ["test"]).outcomes for run in folds.glob(f"seed{seed}-*")]
        pooled = np.hstack([[part.actual, part.predicted] for part in parts])
        srccs.append(stats.spearmanr(*pooled)[0])
    result = json_of(scenes, "evaluate", folds)
    assert (result["n"], result["trained_on"]) == (60, 0)
    assert result["protocol"] == "2 folds, pooled, seed 0"
    assert result["srcc"] == pytest.approx(np.mean(srccs))
    assert result["sd"]["srcc"] == pytest.approx(np.std(srccs, ddof=1)) and srccs[0] != srccs[1]
    assert json_of(scenes, "evaluate", folds, "--split=all") == result
    assert (
        "--split test or all" in invoke(scenes, "evaluate", folds, "--split=val", ok=False).stderr
    )
    with pytest.raises(FovealError, match=r"such as .*seed0-fold1of2"):
        load_run(folds)


def test_another_data_set_keeps_its_splits_and_gets_only_correlations(store, folds):
    run = folds / "seed0-fold1of2"
    result, found = json_of(store, "evaluate", run), predict(run, store, ["test"])
    assert found.labels.ids == [sample["id"] for sample in store.samples([], "test")]
    assert result["lcc"] == pytest.approx(
        stats.pearsonr(found.labels.scores, found.probabilities @ range(1, 8))[0]
    )
    assert not result["same_scale"] and result["srcc"] > 0
    assert {part[name] for part in (result, result["constant"]) for name in NEED_ONE_SCALE} == {
        None
    }
    assert "only LCC and SRCC apply" in invoke(store, "evaluate", run).stdout


def test_each_fold_is_a_repeat_on_another_data_set_without_its_training_photos(
    store, folds, tmp_path
):
    result = json_of(store, "evaluate", folds, "--split=all")
    assert "0.jpg" in [name.split()[0] for name in result["also_in_training"]]
    assert (result["n"], result["trained_on"]) == (20 - len(result["also_in_training"]), 0)
    kept = json_of(store, "evaluate", folds, "--split=all", "--keep-copies")
    each = [predict(run, store, ["all"], keep_copies=True) for run in folds.glob("seed*")]
    assert (kept["n"], len(kept["repeats"])) == (20, 4) and kept["trained_on"]
    written = invoke(store, "evaluate", folds, "--split=all", "--predictions", tmp_path / "p.csv")
    assert written.stderr.count("out of the figures") == 1
    assert json_of(store, "evaluate", tmp_path / "p.csv", "--split=all")["trained_on"] == 0
    assert kept["lcc"] == pytest.approx(np.mean([one.outcomes.metrics()["lcc"] for one in each]))


def test_a_runs_fold_still_applies_to_its_own_photos_with_other_labels(scenes, folds, tmp_path):
    copy, labels = open_shards(shutil.copytree(scenes.folder, tmp_path / "s")), scenes.labels()
    manifest = replace(copy.manifest, scale=Scale("score", (0.0, 50.0, 100.0)))
    relabelled = replace(labels, scores=labels.scores * 10, votes=np.zeros((60, 3)))
    replace(copy, manifest=manifest).save(relabelled)
    own, other = (json_of(store, "evaluate", folds) for store in (scenes, copy))
    assert (other["n"], other["srcc"], other["mae"]) == (60, pytest.approx(own["srcc"]), None)


def test_a_classifier_is_ranked_on_another_scale_and_its_file_reads_back(scenes, store, tmp_path):
    run, file = tmp_path / "run", tmp_path / "p.csv"
    train(scenes, replace(TOY, model="colour-classifier", threshold=3), run, device="cpu")
    own, other = (
        json_of(scenes, "evaluate", run, "--predictions", file),
        json_of(store, "evaluate", run),
    )
    assert own["srcc"] is other["accuracy"] is None and other["srcc"] > 0
    again = json_of(scenes, "evaluate", file)
    assert (again["balanced_accuracy"], again["srcc"]) == (own["balanced_accuracy"], None)


@pytest.mark.parametrize("name", [".", "seed1-fold2of2"])
def test_a_file_of_predictions_gives_the_figures_of_its_run(scenes, folds, name, tmp_path):
    file = tmp_path / "p.csv"
    first = json_of(scenes, "evaluate", folds / name, "--predictions", file)
    second = json_of(scenes, "evaluate", file)
    for key in "n", "srcc", "lcc", "sd", *NEED_ONE_SCALE:
        assert second[key] == pytest.approx(first[key], abs=1e-5)
    with file.open() as rows:
        assert len(list(csv.DictReader(rows))) == first["n"] * max(1, len(first["repeats"]))
    assert json_of(scenes, "compare", folds / name, file)["n"] == first["n"]


def test_a_series_resumes_and_is_never_pooled_half_replaced(scenes, folds, tmp_path, monkeypatch):
    folder, other = shutil.copytree(folds, tmp_path / "cv"), replace(TOY, batch_size=8)
    before = times(folder)

    def launch(settings, **options):
        train_series(scenes, settings, folder, **{"folds": 2, "seeds": [0, 1]} | options)

    launch(TOY)
    with pytest.raises(FovealError, match=r"--batch-size 4.*--overwrite"):
        launch(other, seeds=[2, 0, 1])
    with pytest.raises(FovealError, match="other folds or seeds"):
        launch(TOY, folds=3)
    with pytest.raises(FovealError, match="more than the store's 60 photos"):
        launch(TOY, folds=61)
    assert {n: t for n, t in times(folder).items() if ".lock" not in n}.items() <= before.items()

    def stop_at_second_fold(store, settings, *args, **options):
        if settings.fold == "2/2":
            raise KeyboardInterrupt
        return train(store, settings, *args, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(launch_series, "train", stop_at_second_fold)
        launch(other, seeds=[0], overwrite=True)
    assert "is unfinished" in invoke(scenes, "evaluate", folder, ok=False).stderr
    best = folder / "seed0-fold1of2/best.pt"
    replaced = best.stat().st_mtime_ns
    launch(other, seeds=[0], overwrite=True)
    assert best.stat().st_mtime_ns == replaced
    assert load_run(folder / "seed0-fold2of2").card.settings.batch_size == 8
    assert json_of(scenes, "evaluate", folder)["repeats"] == {}


def test_more_epochs_never_mix_two_schedules_in_a_series(scenes, tmp_path):
    run = "run", "--model", f"{toy.__name__}:TwoPhases", "--out", tmp_path, "--batch-size=32"
    invoke(scenes, *run, "--seeds=0", "--epochs=1")
    more = *run, "--seeds=0,1", "--epochs=2"
    assert "Add --head-epochs 1" in invoke(scenes, *more, ok=False).stderr
    invoke(scenes, *more, "--head-epochs=1")
    for seed in tmp_path.glob("seed*"):
        (phases,) = load_run(seed / "last.pt").card.schedule.values()
        assert [phase.epochs for phase in phases] == [1, 2]


def test_a_collapsed_seed_is_not_left_out_of_the_mean(scenes, folds):
    good = predict(folds / "seed0-fold1of2", scenes, ["test"])
    flat = replace(good.outcomes, predicted=np.full(len(good.labels), 4.0))
    result = estimate(replace(good, repeats={"a": good.outcomes, "b": good.outcomes, "c": flat}))
    assert result["srcc"] is result["sd"]["srcc"] is None
    assert result["repeats"]["a"]["srcc"] > 0 and result["sd"]["mae"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model": "absent:Model"}, "--plugin absent"), ({}, "has not been built")],
)
def test_every_run_is_checked_before_any_predicts(
    scenes, folds, tmp_path, monkeypatch, change, message
):
    checkpoint = load_run(folds / "seed0-fold1of2")
    card = replace(checkpoint.card, settings=replace(checkpoint.card.settings, **change))
    replace(checkpoint, card=replace(card, views=["padded"])).save(tmp_path / "other.pt")
    monkeypatch.delattr(Predictor, "predict")
    error = invoke(scenes, "compare", folds, tmp_path / "other.pt", ok=False).stderr
    assert "other.pt" in error and message in error


def test_another_version_of_one_of_foveals_stages_gets_a_warning(scenes, folds, tmp_path):
    checkpoint = load_run(folds / "seed0-fold1of2")
    card = replace(checkpoint.card, stage_versions={"resize": 2})
    replace(checkpoint, card=card).save(tmp_path / "later.pt")
    done = invoke(scenes, "evaluate", tmp_path / "later.pt")
    assert "version 2 of the stage resize, and this is version 1" in done.stderr


def test_an_unfinished_run_is_evaluated_with_a_warning(scenes, folds, tmp_path):
    run = shutil.copytree(folds / "seed0-fold1of2", tmp_path / "run")
    assert "unfinished" not in invoke(scenes, "compare", run).stderr
    edit(run / "run.json", '"finished": true', '"finished": false')
    assert "run is unfinished" in invoke(scenes, "compare", run).stderr


def test_runs_with_no_test_photo_in_common_are_not_sent_to_their_training_photos(scenes, folds):
    error = invoke(scenes, "compare", *folds.glob("seed0-*"), ok=False).stderr
    assert "same --fold" in error and "--split all" not in error


def test_predictions_are_not_written_as_csv_under_another_formats_name(scenes, folds, tmp_path):
    file = tmp_path / "p.parquet"
    assert "CSV" in invoke(scenes, "evaluate", folds, "--predictions", file, ok=False).stderr
    assert not file.exists()


def test_a_model_that_trains_only_its_head_warns_that_it_ignores_lr(scenes, tmp_path):
    options = "--lr=0.1", "--epochs=2", "--head-epochs=1"
    done = invoke(scenes, "run", "--model=colour", *options, "--out", tmp_path)
    assert "colour ignores --epochs and --lr. Its head takes --head-lr." in done.stderr
