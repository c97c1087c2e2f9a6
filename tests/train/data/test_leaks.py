"""Scenes with random ratings, each in four versions: only a leak could predict them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.runtime.errors import FovealError
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.evaluation.predictions import predict
from foveal.train.runs.launch import train
from foveal.train.runs.plan import RunPlan, inherit_architecture
from foveal.train.settings import Settings
from tests.samples import call
from tests.scenery import landscape, versions

pytestmark = pytest.mark.slow

QUICK = Settings("single-column", backbone="alexnet", max_steps=1, batch_size=2)
SCENES = range(30)


def build(folder, split_of):
    """`split_of(scene, kind)` is a split, "" to have it drawn, or None to leave the photo out."""
    (folder / "photos").mkdir()
    rows = []
    for scene in SCENES:
        for kind, photo in versions(landscape(scene, (400, 300))).items():
            if (split := split_of(scene, kind)) is not None:
                photo.save(folder / f"photos/{scene}-{kind}.jpg")
                rows.append(f"{scene}-{kind}.jpg,{1 + scene * 7 % 5},{split}\n")
    (folder / "photos/scores.csv").write_text("photo,score,split\n" + "".join(rows))
    views = ["resized", "padded", "center"]
    return build_shards(DatasetSpec("folder", folder / "photos"), folder / "shards", views=views)


def scenes_in(plan, *splits):
    return {plan.data.labels.ids[row].partition("-")[0] for row in plan.data.rows(splits)}


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    return build(tmp_path_factory.mktemp("drawn"), lambda *_: "")


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """The first ten scenes are tested, by their shifted versions. The last ten are absent."""

    def split_of(scene, kind):
        if scene < 10 and kind == "shifted":
            return "test"
        return "train" if scene < 20 and kind in ("original", "half") else None

    return build(tmp_path_factory.mktemp("given"), split_of)


@pytest.fixture(scope="module")
def trained_on_given(given, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(given, QUICK, folder)
    return folder


@pytest.mark.parametrize(
    "options", [{}, {"fold": "2/3"}, {"protocol": "photonet", "split_seed": 1}]
)
def test_drawn_splits_and_folds_keep_a_scene_on_one_side(drawn, options):
    plan = RunPlan.create(drawn, replace(QUICK, **options), "cpu")
    assert not plan.copies and sum(plan.card.photos.values()) == 120
    sides = [scenes_in(plan, split) for split in ("train", "val", "test")]
    assert sides[2] and sum(map(len, sides)) == 30


def test_a_given_test_set_stays_whole_and_its_copies_leave_training(given, trained_on_given):
    assert Checkpoint.load(trained_on_given).card.photos == {"train": 20, "val": 0, "test": 10}
    listed = (trained_on_given / "copies-left-out.txt").read_text().splitlines()
    assert len(listed) == 21 and "3-half.jpg (a near copy of 3-shifted.jpg)" in listed
    predictions = predict(trained_on_given, given, ["test"])
    assert (len(predictions.labels), predictions.leaks) == (10, [])


def test_copies_count_only_when_both_commands_ask(given, tmp_path):
    assert train(given, replace(QUICK, keep_copies=True), tmp_path).photos["train"] == 40
    with pytest.raises(FovealError, match="a copy of every photo"):
        predict(tmp_path, given, ["test"])
    done = call("train", "evaluate", tmp_path, "--shards", given.folder, "--keep-copies", "--json")
    result = json.loads(done.stdout)
    assert result["n"] == len(result["also_in_training"]) == 10 and "inflates" in done.stderr


def test_another_store_is_evaluated_without_the_scenes_that_a_run_knows(drawn, trained_on_given):
    labels = drawn.reader([]).labels
    held_out = np.array(labels.ids)[np.array(labels.splits) != "train"]
    known = {name for name in held_out if 10 <= int(name.partition("-")[0]) < 20}
    predictions = predict(trained_on_given, drawn, ["val", "test"])
    assert known and set(predictions.labels.ids) == set(held_out) - known
    assert {name.split()[0] for name in predictions.leaks} == known
    assert predict(trained_on_given, drawn, ["all"]).trained_on.sum() == 40


def test_a_run_validates_on_no_scene_that_its_init_knows(drawn, trained_on_given):
    init = Checkpoint.load(trained_on_given)
    settings = inherit_architecture(init, replace(QUICK, fold="1/2"), ())
    plan = RunPlan.create(drawn, settings, "cpu", init)
    assert plan.seen_by_init and not scenes_in(plan, "val", "test") & set(map(str, range(10, 20)))
    assert plan.trained_on().items() > init.trained_on.items()
