"""Pairs, from a table to figures, through the commands."""

import csv
import json
import shutil
from itertools import combinations
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from foveal.shards import open_shards
from foveal.shards.labels import Labels
from foveal.shards.pairs import Pairs
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.engine import losses
from foveal.train.engine.logger import Logger
from foveal.train.metrics import pair_accuracy
from tests.own_code import as_a_new_process
from tests.samples import call
from tests.scenery import landscape
from tests.train import toy

pytestmark = pytest.mark.slow
COUNT, COPY = 48, "48.png"


def light(name):
    return int(name.removesuffix(".png")) * 7 % COUNT


@pytest.fixture(autouse=True)
def own_code():
    with as_a_new_process():
        yield


def build(folder, out, *tables):
    labels = [f"--labels={folder / table}" for table in tables]
    words = "--dataset=folder", "--root", folder / "photos", "--views=resized", "--device=cpu"
    return call("pipeline", "build-shards", *words, "--out", out, *labels)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The lighter photo wins, and a copy of one photo is compared too."""
    (root := tmp_path_factory.mktemp("pairs") / "photos").mkdir()
    names = [f"{n}.png" for n in range(COUNT)]
    for n, name in enumerate(names):
        share = 0.2 + 0.8 * light(name) / COUNT
        landscape(n, (96, 64)).point(lambda level, s=share: 40 + s * (100 + level / 3)).save(
            root / name
        )
    shutil.copy(root / names[0], root / COPY)
    rows = [(a, b) for a, b in combinations([*names, COPY], 2) if (light(a) + light(b)) % 3 == 0]
    verdicts = {-1: "b", 0: "tie", 1: "a"}
    lines = [f"{a},{b},{verdicts[np.sign(light(a) - light(b))]}" for a, b in rows]
    (root.parent / "pairs.csv").write_text("\n".join(["photo_a,photo_b,winner", *lines]))
    marks = [f"{name},{1 + light(name) // 10}" for name in names[::2]]
    (root.parent / "scores.csv").write_text("\n".join(["photo,score", *marks]))
    build(root.parent, root.parent / "shards", "pairs.csv")
    return root.parent


def train(shards, run, *options, ok=True):
    words = "--shards", shards, "--out", run, f"--model={toy.__name__}:Frozen", "--device=cpu"
    return call("train", "run", *words, "--batch-size=64", *options, ok=ok)


def evaluate(run, shards, *options, command="evaluate"):
    words = "--shards", shards, "--json", "--device=cpu", f"--plugin={toy.__name__}"
    return json.loads(call("train", command, run, *options, *words).stdout)


def test_held_out_pairs_have_no_trained_photo_and_the_rest_are_counted(folder, tmp_path):
    shards, run, file = folder / "shards", tmp_path / "run", tmp_path / "predicted.csv"
    labels = open_shards(shards).labels()
    sides = np.array(labels.splits)[labels.pairs.rows]
    crossing = (sides[:, 0] != sides[:, 1]).sum()
    assert f"{crossing} left out" in train(shards, run).stderr
    status = json.loads(call("pipeline", "status", "--shards", shards, "--json").stdout)
    assert status["pairs"]["left out"] == crossing > 0

    result = evaluate(run, shards, "--split=val,test", "--predictions", file)
    trains = (sides == "train").sum(axis=1)
    assert result["n_pairs"] + result["tied_pairs"] == (trains == 0).sum()
    assert (result["pairs_left_out"], result["trained_on"]) == ((trains == 1).sum(), 0)
    assert result["pair_accuracy"] > 0.8 and result["intervals"]["pair_accuracy"][1] <= 1
    assert (result["srcc"], result["accuracy"]) == (None, None)
    assert result["constant"]["pair_accuracy"] == 0.5
    assert evaluate(file, shards, "--split=val,test")["pair_accuracy"] == result["pair_accuracy"]
    with file.open() as rows:
        assert all(0 < float(row["predicted"]) < 1 for row in csv.DictReader(rows))

    darker = tmp_path / "darker.csv"
    darker.write_text("photo,score\n" + "\n".join(f"{n},{-light(n)}" for n in labels.ids))
    compared = evaluate(run, shards, darker, "--split=all", command="compare")["metrics"]
    assert list(compared) == ["pair_accuracy"] and compared["pair_accuracy"]["second"] == 0
    assert compared["pair_accuracy"]["verdict"] == "first is better"


def test_pooled_folds_count_only_the_pairs_within_one(folder, tmp_path):
    train(folder / "shards", tmp_path, "--folds=2")
    pooled = evaluate(tmp_path, folder / "shards", "--predictions", file := tmp_path / "p.csv")
    folds = [evaluate(run.parent, folder / "shards") for run in tmp_path.glob("*/best.pt")]
    assert pooled["n_pairs"] == sum(fold["n_pairs"] for fold in folds)
    assert pooled["pairs_left_out"] == folds[0]["pairs_left_out"] > 0
    assert pooled["pair_accuracy"] > 0.8
    assert evaluate(file, folder / "shards")["n_pairs"] == pooled["n_pairs"]
    # With no folds, these predictions would be measured on more pairs.
    file.write_text(file.read_text().replace(",fold", ",note"))
    first, second = evaluate(tmp_path, folder / "shards", file, command="compare")["runs"]
    assert first["n_pairs"] == second["n_pairs"] < evaluate(file, folder / "shards")["n_pairs"]


def test_scores_and_pairs_train_together(folder, tmp_path):
    shards = shutil.copytree(folder / "shards", tmp_path / "shards")
    build(folder, shards, "pairs.csv", "scores.csv")
    assert "Every tar is up to date" in build(folder, shards).stderr
    train(shards, tmp_path / "run", "--loss=rank")
    result = evaluate(tmp_path / "run", shards, "--split=all", "--predictions", tmp_path / "p.csv")
    assert result["pair_accuracy"] > 0.8 and result["srcc"] > 0.8 and result["mae"] < 1
    assert sum(part["n"] for part in result["slices"].values()) == result["n_scored"] == COUNT // 2
    page = "--run", tmp_path / "run", "--out", tmp_path / "page.html", f"--plugin={toy.__name__}"
    call("foveal", "preview", "--shards", shards, *page, "--split=all", "--count=1")
    assert "Pair accuracy" in (html := (tmp_path / "page.html").read_text()) and " nan" not in html
    again = evaluate(tmp_path / "p.csv", shards, "--split=all")
    assert again["mae"] == pytest.approx(result["mae"], abs=1e-5)


def test_options_that_do_not_fit_pairs_and_changed_pairs_are_refused(folder, tmp_path):
    shards, run = shutil.copytree(folder / "shards", tmp_path / "shards"), tmp_path / "run"
    assert "even --batch-size" in train(shards, run, "--batch-size=5", ok=False).stderr
    assert "Bradley-Terry" in train(shards, run, "--loss=emd", ok=False).stderr
    train(shards, run, "--max-steps=1")
    first = Checkpoint.load(run).digest()
    flipped = (folder / "pairs.csv").read_text().replace("photo_a,photo_b", "photo_b,photo_a")
    (tmp_path / "flipped.csv").write_text(flipped)
    build(folder, shards, tmp_path / "flipped.csv")
    assert "--overwrite" in train(shards, run, "--max-steps=1", ok=False).stderr
    assert Checkpoint.load(run).digest() == first


def test_a_run_resumes_mid_epoch_to_the_same_weights(folder, tmp_path, monkeypatch):
    shards, broken = folder / "shards", tmp_path / "broken"
    train(shards, tmp_path / "whole", "--max-steps=4")
    with monkeypatch.context() as patch:
        patch.setattr(Logger, "log_scalars", Mock(side_effect=[None, None, KeyboardInterrupt]))
        train(shards, broken, "--max-steps=4", "--save-every=0", ok=False)
    assert "Resuming" in train(shards, broken, "--max-steps=4").stderr
    assert Checkpoint.load(broken).digest() == Checkpoint.load(tmp_path / "whole").digest()


def test_a_pack_lists_the_pairs_of_each_split(folder, tmp_path):
    call("pipeline", "pack", "--shards", folder / "shards", "--views=resized", "--out", tmp_path)
    packed = json.loads((tmp_path / "pack.json").read_text())["pairs"]
    status = json.loads(call("pipeline", "status", "--shards", folder / "shards", "--json").stdout)
    assert all(len(pairs) == status["pairs"][split] for split, pairs in packed.items())
    for a, b, votes_a, votes_b in packed["train"]:
        assert np.sign(votes_a - votes_b) == np.sign(light(a) - light(b))


def test_pair_accuracy_skips_ties_and_halves_equal_scores():
    pairs = Pairs.summed([(0, 1), (2, 1), (2, 3), (3, 0)], [(3, 1), (1, 0), (1, 1), (1, 0)])
    labels = Labels(list("abcd"), ["test"] * 4, np.full(4, np.nan), np.zeros((4, 2)), pairs=pairs)
    weights = np.array([[1, 1, 1, 1], [2, 1, 1, 0]]).T
    figures = pair_accuracy(labels, np.array([2.0, 1, 1, 0]), weights)
    assert figures["pair_accuracy"] == pytest.approx([1.5 / 3, 2.5 / 3])


def test_the_loss_is_bradley_terrys_and_padding_adds_nothing():
    logits = torch.tensor([[0, 2.0], [0, 0.5], [0, 1], [1, 0], [3, 1], [0, 4]])
    targets = torch.tensor([[0, 0, 0.75], [0, 0, 0.25], [0, 1, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]])
    loss = losses.with_pairs(losses.cross_entropy, is_classifier=True, has_scores=True)
    binary = torch.nn.functional.binary_cross_entropy_with_logits
    each = binary(torch.tensor([1.5, 1, -1]), torch.tensor([0.75, 1, 1]), reduction="none")
    pair, *scores = each.tolist()
    assert loss(logits, targets).tolist() == pytest.approx([pair, pair, *scores, 0, 0])
