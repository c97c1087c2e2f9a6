import json
import shutil
from dataclasses import replace

import pytest
import torch

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.runtime.errors import FovealError
from foveal.shards import open_shards
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.evaluation.predictions import predict
from foveal.train.models.base import Model
from foveal.train.runs.launch import train
from foveal.train.runs.plan import RunPlan, inherit_architecture
from foveal.train.settings import Settings
from tests.samples import SPLITS
from tests.scenery import landscape

pytestmark = pytest.mark.slow

SMALL = Settings("siglip", backbone="vit_small_patch14_dinov2")


def add_photos(root, count, labels=("1", "5")):
    """Every other photo is dark, and has the first label."""
    rows = ["photo,split,score"]
    for n in range(count):
        if not (path := root / f"{n}.png").exists():
            landscape(n, (96, 64)).point(lambda level, n=n: level // (3 - n % 2 * 2)).save(path)
        rows.append(f"{n}.png,{SPLITS[n % 5]},{labels[n % 2]}")
    (root / "scores.csv").write_text("\n".join(rows))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip")
    (folder / "photos").mkdir()
    add_photos(folder / "photos", 50)
    build_shards(DatasetSpec("folder", folder / "photos"), folder / "shards", views=["resized"])
    return folder


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that a backbone is given."""
    sizes, features = [], Model.features

    def counting(self, column, images):
        sizes.append(len(images))
        return features(self, column, images)

    monkeypatch.setattr(Model, "features", counting)
    return sizes


def test_siglip_learns_and_its_checkpoint_leaves_out_the_backbone(built, tmp_path):
    store = open_shards(built / "shards")
    card = train(store, Settings("siglip"), tmp_path)
    assert [phase.optimizer for phase in card.schedule["siglip"]] == ["ridge"]
    assert (tmp_path / "best.pt").stat().st_size < 200_000
    assert len(Checkpoint.load(tmp_path).validation_scores) == 40
    metrics = predict(tmp_path, store, ["test"]).outcomes.metrics()
    assert metrics["accuracy"] == 1 and metrics["mae"] < 0.5


@pytest.mark.parametrize("model", ["siglip", "dinov2"])
def test_features_serve_every_seed_fold_and_label_and_new_photos_cost_their_own(
    built, tmp_path, encoded, model, monkeypatch
):
    settings = Settings(model, backbone="resnet18.a1_in1k")
    phases = RunPlan.create(open_shards(built / "shards"), settings, "cpu").model.phases()[:1]
    monkeypatch.setattr("foveal.train.models.dinov2.Dinov2.phases", lambda _: phases)
    shutil.copytree(built, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("features"))
    store = open_shards(tmp_path / "shards")
    train(store, replace(settings, protocol="all"), tmp_path / "first")
    assert sum(encoded) == 50
    train(store, replace(settings, seed=1, fold="1/2"), tmp_path / "second")
    predict(tmp_path / "second", store, ["test"])
    assert sum(encoded) == 50

    add_photos(tmp_path / "photos", 53, ("bad", "good"))
    store = build_shards(
        DatasetSpec("folder", tmp_path / "photos", scale=""), store.folder, views=["resized"]
    )
    train(store, replace(settings, protocol="all"), tmp_path / "third")
    assert sum(encoded) == 53

    newest = max(store.folder.glob("features/*/*"), key=lambda path: path.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:-1])
    train(store, replace(settings, protocol="all"), tmp_path / "fourth")
    assert sum(encoded) == 56
    assert (
        Checkpoint.load(tmp_path / "fourth").digest()
        == Checkpoint.load(tmp_path / "third").digest()
    )


def test_fine_tuning_that_validation_does_not_favour_is_dropped(built, tmp_path):
    store = open_shards(built / "shards")
    train(store, replace(SMALL, fine_tune=True, lr=0.01, max_steps=1, batch_size=4), tmp_path)
    progress = json.loads((tmp_path / "run.json").read_text())["progress"]
    assert [epoch["phase"] for epoch in progress["epochs"]] == ["head", "fine-tune"]
    assert progress["best"] == 0
    best, last = (Checkpoint.load(tmp_path / name).weights for name in ("best.pt", "last.pt"))
    name = "trunk.blocks.11.mlp.fc2.weight"
    assert not torch.equal(best[name], last[name])
    with pytest.raises(FovealError, match="--fine-tune needs 10 validation photos"):
        RunPlan.create(store, replace(SMALL, fine_tune=True, protocol="all"), "cpu")


def test_a_convolutional_backbone_works_too(built, tmp_path):
    store = open_shards(built / "shards")
    train(store, replace(SMALL, backbone="resnet18.a1_in1k"), tmp_path)
    assert predict(tmp_path, store, ["test"]).outcomes.metrics()["accuracy"] == 1


def test_a_start_that_knows_the_photos_does_not_flatter_them(built, tmp_path):
    store, settings = open_shards(built / "shards"), replace(SMALL, protocol="all")
    train(store, settings, tmp_path / "first")
    first = Checkpoint.load(tmp_path / "first")
    train(store, inherit_architecture(first, settings, ()), tmp_path / "second", init=first)
    second = Checkpoint.load(tmp_path / "second")
    assert second.validation_scores == pytest.approx(first.validation_scores, abs=1e-4)
    with pytest.raises(FovealError, match="trained on a copy of every photo"):
        predict(tmp_path / "second", store, ["test"])


def test_a_loaded_model_lends_its_backbone_and_fits_the_same_head(built, tmp_path, monkeypatch):
    store, start = open_shards(built / "shards"), load_builtin("builtin")
    settings = inherit_architecture(start, Settings(protocol="all"), ())
    start = replace(start, trained_on={})
    train(store, settings, tmp_path / "own", init=start)
    model = start.model(torch.device("cpu"))
    monkeypatch.setattr(type(model), "load_pretrained", None)
    train(store, settings, tmp_path / "lent", init=start, model=model)
    assert Checkpoint.load(tmp_path / "lent").digest() == Checkpoint.load(tmp_path / "own").digest()
