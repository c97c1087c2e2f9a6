import csv
import json
import os
import shutil
import signal
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from foveal.pipeline.building.build import build_shards, run_stage
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.errors import FovealError
from foveal.shards.reader import Reader
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.state import TrainState
from foveal.train.evaluation.predictions import predict
from foveal.train.evaluation.statistics import evaluate
from foveal.train.runs.launch import train
from foveal.train.settings import Settings
from tests.own_code import as_a_new_process
from tests.samples import SPLITS, call, contents, kill, rated_folder, started, wait_until
from tests.train import toy

pytestmark = pytest.mark.slow

QUICK = Settings("single-column", backbone="alexnet", epochs=2, batch_size=11)
TOY = Settings(f"{toy.__name__}:TwoPhases", batch_size=5)
QUICK_WORDS = "--model=single-column", "--backbone=alexnet", "--device=cpu"


def progress_of(folder):
    path = folder / "run.json"
    return json.loads(path.read_text())["progress"] if path.exists() else {"step": 0, "phase": 0}


def weights_of(path):
    return Checkpoint.load(path).digest()


@pytest.fixture
def own_code():
    with as_a_new_process():
        yield


@pytest.fixture(scope="module")
def own_labels(tmp_path_factory):
    """Gives 60 small photos' shards, with votes or with labels of another kind."""
    folder = tmp_path_factory.mktemp("own")
    source = rated_folder(folder / "photos", 60, (96, 64), SPLITS)
    shutil.copy(source.root / "0.jpg", source.root / "3.jpg")
    shutil.copy(source.root / "6.jpg", source.root / "8.jpg")

    def build(dark=None, light=None, scale=None):
        labels = source.root / "votes.csv"
        if dark is not None:
            rows = [line.split(",") for line in labels.read_text().splitlines()[1:]]
            labels = folder / "labels.csv"
            labels.write_text(
                "photo,split,label\n"
                + "".join(f"{r[0]},{r[1]},{dark if r[2] == '9' else light}\n" for r in rows)
            )
        views = ["resized", "padded", "center"]
        return build_shards(
            replace(source, labels=[labels], scale=scale),
            folder / "shards",
            views=views,
            compute=Compute("cpu"),
        )

    return build


def test_each_epoch_reads_every_training_photo_once_in_a_new_order(store, tmp_path, monkeypatch):
    reads, read = [], Reader.read
    monkeypatch.setattr(
        Reader, "read", lambda self, v, row: reads.append((row, v)) or read(self, v, row)
    )
    train(store, QUICK, tmp_path)  # Its last batch has one photo.
    splits = store.reader([]).labels.splits
    rows = [row for row, _ in reads if splits[row] == "train"]
    everyone = [row for row, split in enumerate(splits) if split == "train"]
    assert sorted(rows[:12]) == sorted(rows[12:]) == everyone and rows[:12] != rows[12:]
    assert {view for row, view in reads if row in everyone} == {"resized", "padded", "center"}
    assert "test" not in {splits[row] for row, _ in reads}


def test_a_seed_decides_the_weights_and_a_run_records_how_it_was_made(store, tmp_path, capsys):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        train(store, replace(QUICK, seed=seed), tmp_path / name)
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "b") != weights_of(tmp_path / "c")
    assert "too few validation photos" in capsys.readouterr().err
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "a/last.pt")

    card = torch.load(tmp_path / "c/best.pt", weights_only=True)["card"]
    assert (card["settings"]["seed"], card["protocol"]) == (1, "the table's split column")
    assert card["recipe"]["ingest"] == {"working_size": 800, "decode": "reduced"}
    assert torch.__version__.startswith(card["environment"]["torch"])
    log = EventAccumulator(str(tmp_path / "c/tensorboard")).Reload()
    losses = [epoch["val_loss"] for epoch in progress_of(tmp_path / "c")["epochs"]]
    assert [event.value for event in log.Scalars("val/loss")] == pytest.approx(losses)


@pytest.mark.parametrize(
    "stop", [kill, lambda process: os.killpg(process.pid, signal.SIGINT)], ids=["kill", "ctrl-c"]
)
def test_a_stopped_run_resumes_mid_epoch_to_the_same_weights(store, tmp_path, stop):
    words = "train", "run", "--shards", store.folder, *QUICK_WORDS, "--epochs=2", "--batch-size=2"
    call(*words, "--out", tmp_path / "whole")
    broken = tmp_path / "broken"
    with started(*words, "--out", broken, "--save-every=0") as process:
        wait_until(lambda: progress_of(broken)["step"] >= 2, process)
        stop(process)
        assert "Traceback" not in process.communicate()[1]
    assert 0 < Checkpoint.load(broken / "last.pt").resume["progress"]["step"] < 6
    assert "Resuming" in call(*words, "--out", broken, "--overwrite").stderr
    assert weights_of(broken / "last.pt") == weights_of(tmp_path / "whole/last.pt")
    assert progress_of(broken) == progress_of(tmp_path / "whole")
    assert not list(broken.rglob("*partial"))


def test_a_stage_rerun_during_training_stops_it_and_bars_resuming(store_copy, tmp_path):
    words = (
        "train",
        "run",
        "--shards",
        store_copy.folder,
        "--out",
        tmp_path / "run",
        "--batch-size=1",
        "--device=cpu",
    )
    with started(*words, "--save-every=0") as process:
        wait_until((tmp_path / "run/last.pt").exists, process)
        process.suspend()
        run_stage(store_copy.folder, "enhance", {"enhance": {"neighbours": 4}}, Compute("cpu"))
        process.resume()
        errors = process.communicate()[1]
    assert process.returncode == 1 and "rebuilt while it was being read" in errors

    fix = f"pipeline run-stage enhance --shards {store_copy.folder} --set=enhance.neighbours=8"
    assert fix in call(*words, ok=False).stderr
    evaluation = "train", "evaluate", tmp_path / "run/last.pt", "--shards", store_copy.folder
    assert fix in call(*evaluation, ok=False).stderr
    call(*fix.split())
    call(*evaluation)


def test_another_run_or_other_files_are_not_overwritten_unasked(store, trained, tmp_path, capsys):
    folder = shutil.copytree(trained("single-column"), tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    (folder / "last.pt").unlink()
    before = contents(folder)
    train(store, Checkpoint.load(folder).card.settings, folder)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(FovealError, match=r"holds a run with .*--max-steps 1"):
        train(store, QUICK, folder)
    with pytest.raises(FovealError, match="already holds other files"):
        train(store, QUICK, tmp_path, overwrite=True)
    (tmp_path / "run.json").write_text('{"mine": true}')
    with pytest.raises(FovealError, match="not Foveal's"):
        train(store, QUICK, tmp_path, overwrite=True)
    assert contents(folder) == before
    train(store, QUICK, folder, overwrite=True)
    assert (
        Checkpoint.load(folder).card.settings.batch_size == 11 and (folder / "notes.txt").exists()
    )


def test_a_finished_run_that_lost_its_best_checkpoint_says_so(store, trained, tmp_path):
    folder = shutil.copytree(trained("single-column"), tmp_path / "run")
    best = Checkpoint.load(folder)
    (folder / "best.pt").unlink()
    with pytest.raises(FovealError, match=r"lost its best\.pt.*add --overwrite"):
        train(store, best.card.settings, folder, device="cpu")
    train(store, best.card.settings, folder, device="cpu", overwrite=True)
    assert weights_of(folder) == best.digest()


def test_overwrite_trains_again_only_the_parent_that_is_broken(store, trained, tmp_path, capsys):
    folder = shutil.copytree(trained("triple-column"), tmp_path / "run")
    best = Checkpoint.load(folder)
    for name in "best.pt", "last.pt", "double-column/best.pt":
        (folder / name).unlink()
    settings = Settings("triple-column", backbone="alexnet", batch_size=4, max_steps=1)
    train(store, settings, folder, device="cpu", overwrite=True)
    assert "single-column is already finished" in capsys.readouterr().err
    assert weights_of(folder) == best.digest()


@pytest.mark.usefixtures("own_code")
def test_a_resume_opens_its_checkpoint_once(store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainState, "add_epoch", Mock(side_effect=KeyboardInterrupt))
        train(store, TOY, tmp_path, save_seconds=0)
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))
    train(store, TOY, tmp_path)
    assert [call.args[0].name for call in load.call_args_list] == ["last.pt"]


@pytest.mark.usefixtures("own_code")
def test_the_reported_loss_does_not_depend_on_the_batch_size(store, tmp_path):
    losses = []
    for size in 1, 5:
        still = replace(TOY, epochs=1, batch_size=size, lr=1e-12, head_lr=1e-12)
        train(store, still, tmp_path / str(size))
        losses += [epoch["train_loss"] for epoch in progress_of(tmp_path / str(size))["epochs"]]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)


def test_a_collapse_and_a_loss_that_is_not_finite_are_reported(store, tmp_path, capsys):
    train(store, Settings("vgg16", lr=1e-12, max_steps=1, batch_size=2), tmp_path / "flat")
    assert "collapsed to a constant" in capsys.readouterr().err
    with pytest.raises(FovealError, match="too high a learning rate"):
        train(store, replace(QUICK, lr=1e20, optimizer="sgd"), tmp_path / "wild")


def test_a_checkpoint_from_the_future_or_with_code_in_it_is_refused(trained, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = torch.load(trained("single-column") / "best.pt")
    for change, message in (
        ({"format": 9}, "version 9.*version 3"),
        ({"card": Payload()}, "not a Foveal"),
    ):
        torch.save(content | change, tmp_path / "best.pt")
        with pytest.raises(FovealError, match=message):
            Checkpoint.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("dark", "light"), [(None, None), (12, 87), ("bad", "good")])
def test_each_kind_of_label_is_learnt_and_the_best_epoch_is_kept(own_labels, tmp_path, dark, light):
    store = own_labels(dark, light)
    train(store, Settings("dinov2", head_epochs=5, epochs=1, batch_size=8), tmp_path)
    result = evaluate(predict(tmp_path, store, ["test"]))
    assert result["accuracy"] > 0.8 > result["constant"]["accuracy"]
    assert (result["mae"] is None, result["emd"] is None) == (dark == "bad", dark is not None)
    assert "8.jpg (the same as 6.jpg, which validates)" in result["also_in_training"]
    assert "0.jpg (the same as 3.jpg)" in (tmp_path / "copies-left-out.txt").read_text()

    assert progress_of(tmp_path)["best"] in (4, 5)  # The end of either phase.
    metric = "balanced_accuracy" if dark == "bad" else "srcc"
    best = max(epoch["val"][metric] for epoch in progress_of(tmp_path)["epochs"][4:])
    assert predict(tmp_path, store, ["val"]).outcomes.metrics()[metric] == pytest.approx(best)


def test_a_run_fine_tunes_to_another_scale(own_labels, trained, tmp_path):
    # The tests share one store, and a rebuild changes its scale only if asked to.
    store, earlier = own_labels(12, 87, scale="10-90"), trained("dinov2")
    words = (
        "train",
        "run",
        "--shards",
        store.folder,
        "--init",
        earlier,
        "--out",
        tmp_path,
        "--max-steps=1",
    )
    assert "--init decides --model" in call(*words, "--model=ffven", ok=False).stderr
    call(*words, "--lr=1e-9", "--head-lr=1e-9")
    later = Checkpoint.load(tmp_path)
    assert later.card.settings.init == weights_of(earlier)
    assert set(later.trained_on) > set(Checkpoint.load(earlier).trained_on)
    # After three steps, the earlier run's agreement with the labels is luck. What it predicts
    # must carry over, whatever that is, from 1-5 to 10-90.
    predictions = (
        predict(r, store, ["val", "test"], keep_copies=True) for r in (earlier, tmp_path)
    )
    before, after = (found.card.task.scores(found.probabilities) for found in predictions)
    assert np.corrcoef(before, after)[0, 1] > 0.999
    assert after == pytest.approx(10 + 20 * (before - 1), abs=2)


def test_evaluate_prints_json_and_writes_each_prediction(store, trained, tmp_path):
    words = "train", "evaluate", trained("ffven"), "--shards", store.folder, "--split=all"
    result = json.loads(call(*words, "--json", "--predictions", tmp_path / "p.csv").stdout)
    with (tmp_path / "p.csv").open() as file:
        errors = [float(row["predicted"]) - float(row["actual"]) for row in csv.DictReader(file)]
    assert result["n"] == len(errors) == sum(part["n"] for part in result["slices"].values()) == 20
    assert (result["trained_on"], result["splits"]) == (12, ["test", "train", "val"])
    low, high = result["intervals"]["mae"]
    assert (
        low < result["mae"] == pytest.approx(np.abs(errors).mean(), abs=1e-5)
        and result["mae"] < high
    )
    assert "constant answer" in call(*words).stdout
