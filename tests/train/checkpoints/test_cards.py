import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from foveal.runtime.devices import CPU
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import locate
from foveal.runtime.weights import PINS
from foveal.train.checkpoints.card import Card
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.state import TrainState
from foveal.train.models.dinov2 import Dinov2
from foveal.train.runs.launch import train
from foveal.train.runs.plan import RunPlan, inherit_architecture
from foveal.train.settings import Settings

pytestmark = pytest.mark.slow

DINOV2 = "vit_small_patch14_dinov2.lvd142m"


def as_version_1(content, settings):
    """Version 1 held the settings as the user gave them, and no schedule, origins or copies."""
    content = {k: v for k, v in content.items() if k not in ("signatures", "cleared")}
    card = {k: v for k, v in content["card"].items() if k not in ("schedule", "pretrained")}
    return content | {"format": 1, "card": card | {"settings": vars(settings)}}


def test_a_run_records_its_defaults_and_its_pretrained_weights(trained):
    summary = json.loads((trained("dinov2") / "run.json").read_text())
    card = summary["card"]
    assert summary["format"] == 3 and card == torch.load(trained("dinov2") / "best.pt")["card"]
    expected = {"backbone": DINOV2, "views": ["resized"], "optimizer": "adamw", "head_lr": 3e-4}
    assert expected.items() <= card["settings"].items()
    assert [(p["epochs"], p["lr"]) for p in card["schedule"]["dinov2"]] == [(20, 3e-4), (3, 1e-5)]
    (origin,) = card["pretrained"]
    assert origin["repository"] == f"timm/{DINOV2}" and len(origin["revision"]) == 40
    assert origin["sha256"] == PINS[f"timm/{DINOV2}"].sha256


def test_a_changed_default_breaks_no_checkpoint(trained, monkeypatch):
    ffven, dinov2 = trained("ffven"), trained("dinov2")
    monkeypatch.setattr("foveal.train.models.ffven.DEFAULT_TAP", 1)
    monkeypatch.setattr(Dinov2, "default_backbone", "resnet18.a1_in1k")
    monkeypatch.setattr(Dinov2, "columns", (("padded",),))
    assert Checkpoint.load(ffven).model(CPU).tap == 3
    assert Checkpoint.load(dinov2).model(CPU).columns == (("resized",),)


def test_spelling_out_a_default_is_the_same_run(store, trained, tmp_path, capsys):
    short = {"batch_size": 4, "max_steps": 3, "label_rule": "mean"}
    ffven = Settings("ffven", "vgg16", tap=3, epochs=10, lr=1e-3, optimizer="sgd", **short)
    dinov2 = Settings("dinov2", "timm/vit_small_patch14_dinov2", views=("resized",), **short)
    for settings in ffven, dinov2:
        folder = shutil.copytree(trained(settings.model), tmp_path / settings.model)
        train(store, settings, folder)
        assert "already finished" in capsys.readouterr().err
        inherit_architecture(Checkpoint.load(folder), settings, vars(settings))
    with pytest.raises(FovealError, match=r"holds a run with --views resized\."):
        train(store, replace(dinov2, views=("padded",)), tmp_path / "dinov2")


def test_a_rate_that_changes_only_a_parent_makes_another_run(store, trained, tmp_path):
    folder = shutil.copytree(trained("double-column"), tmp_path / "run")
    settings = Settings("double-column", "alexnet", batch_size=4, max_steps=1, lr=1e-5)
    with pytest.raises(FovealError, match="another schedule"):
        train(store, settings, folder)


@pytest.mark.parametrize(
    "settings",
    [
        Settings("ffven"),
        Settings("random-vgg16", lr=0.1),
        Settings("single-column", epochs=2),
        Settings("triple-column", "alexnet"),
        Settings("double-column", "vgg16", init="0" * 16),
        Settings("dinov2"),
        Settings("dinov2", "timm/resnet18", views=("padded",), head_epochs=1),
    ],
)
def test_a_version_1_card_gets_the_defaults_of_its_day(store, settings):
    card = RunPlan.create(store, settings, "cpu").card
    old = as_version_1({"card": json.loads(json.dumps(card, default=vars))}, settings)
    assert Card.from_dict(old["card"], 1) == card


def test_a_version_1_run_resumes_and_stays_finished(store, tmp_path, monkeypatch, capsys):
    settings = Settings("single-column", "alexnet", batch_size=4, max_steps=2)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(store, settings, whole)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainState, "add_epoch", Mock(side_effect=KeyboardInterrupt))
        train(store, settings, broken, save_seconds=0)
    for file in tmp_path.glob("*/*.pt"):
        torch.save(as_version_1(torch.load(file), settings), file)
    for file in tmp_path.glob("*/run.json"):
        file.write_text(json.dumps(as_version_1(json.loads(file.read_text()), settings)))
    for folder, message in (whole, "already finished"), (broken, "Resuming"):
        train(store, settings, folder)
        assert message in capsys.readouterr().err
    assert Checkpoint.load(broken).digest() == Checkpoint.load(whole).digest()


@pytest.mark.parametrize(
    ("stage", "change", "url", "advice"),
    [
        ("ingest", {"working_size": 400}, None, "--set=ingest.working_size=400 added."),
        ("enhance", {"neighbours": 4}, "s3://b/s", "--set=enhance.neighbours=4 added, and upload"),
    ],
)
def test_run_stage_is_not_suggested_where_it_is_refused(store, trained, stage, change, url, advice):
    card = Checkpoint.load(trained("ffven")).card
    card = replace(card, recipe=card.recipe | {stage: card.recipe[stage] | change})
    with pytest.raises(FovealError) as error:
        card.check_fits(Mock(folder=locate(url or store.folder), manifest=store.manifest))
    assert f"build-shards command again with {advice}" in str(error.value)
    assert "run-stage" not in str(error.value)
