"""Each command gives the CPU's results on a simulated GPU and, if there is one, on a real GPU.

To cover a new model, loss or option, add a line to `TRAINING` or `SCORING`.
"""

import csv
import inspect
import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch

from foveal.pipeline.building.build import build_shards
from foveal.runtime import transfers
from foveal.runtime.cluster.compute import Compute
from foveal.shards import open_shards
from foveal.train.checkpoints.checkpoint import Checkpoint
from tests.gpu import simulated
from tests.samples import SPLITS, call, gap, picture, rated_folder

pytestmark = pytest.mark.slow
only_simulated = pytest.mark.parametrize("device", ["simulated"], indirect=True)

SMALL = "mobilenetv4_conv_small.e2400_r224_in1k"
TRAINING = {
    "own": "--model=tests.train.toy:TwoPhases --augment=flip --loss=rank --batch-size=2",
    "dinov2": f"--model=dinov2 --backbone={SMALL} --head-epochs=2 --epochs=1",
    "ridge": f"--model=siglip --backbone={SMALL} --fine-tune --epochs=1",
}
SCORING = {
    "builtin": "--model=builtin",
}


def assert_same_scores(device, model, photos, folder):
    command = f"foveal score {model} {photos} --precision={{precision}} --out={{out}}/scores.json"
    outs = device.beside_cpu(command, folder)
    ours, expected = (json.loads((out / "scores.json").read_text()) for out in outs)
    assert ours
    for row, expected_row in zip(ours, expected, strict=True):
        assert row["score"]
        for name, unit in ("score", 1), ("beauty", 1), ("quality", 15):
            wanted = pytest.approx(expected_row.get(name), abs=unit * device.tolerance)
            assert row.get(name) == wanted


@pytest.fixture(scope="module")
def built(device, tmp_path_factory):
    """A folder with six photos of mixed sizes, and every view of them from each device."""
    folder = tmp_path_factory.mktemp("built")
    rated_folder(folder / "photos", 6, splits=SPLITS)
    command = "pipeline build-shards --dataset=folder --root={photos} --out={out}/shards"
    device.beside_cpu(command, folder, photos=folder / "photos")
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder with 22 small rated photos, their `resized` views, and one unrated photo."""
    folder = tmp_path_factory.mktemp("small")
    source = rated_folder(folder / "photos", 22, (96, 64), ("train", "val"))
    build_shards(source, folder / "shards", views=["resized"], compute=Compute("cpu"))
    picture(22, (64, 96)).save(source.root / "unrated.jpg")
    return folder


def assert_same_training(outs, tolerance):
    ours, expected = (Checkpoint.load(out / "run/last.pt") for out in outs)
    assert gap(ours.validation_scores, expected.validation_scores).max() < tolerance
    for a, b in zip(ours.train_state().epochs, expected.train_state().epochs, strict=True):
        assert (a.train_loss, a.val_loss) == pytest.approx((b.train_loss, b.val_loss), tolerance)


def test_a_build(built):
    ours, expected = (open_shards(built / name / "shards") for name in ("device", "cpu"))
    exact = "resized", "padded", "center", "crop0", "crop1", "crop2", "boxes"
    close = "spectral", "finegrained", "enhanced"
    samples = list(zip(ours.samples(exact + close), expected.samples(exact + close), strict=True))
    assert len(samples) == 6
    for sample, wanted in samples:
        for view in exact:
            np.testing.assert_array_equal(sample[view], wanted[view], err_msg=view)
        for view in close:
            assert gap(sample[view], wanted[view]).mean() < 0.5, view


def test_training_evaluating_and_scoring_ffven(device, built, tmp_path):
    command = "train run --shards={out}/shards --out={out}/run --batch-size=1 --max-steps=2"
    outs = device.beside_cpu(command, tmp_path, copy=built / "cpu/shards")
    assert_same_training(outs, device.tolerance)

    run = outs[0] / "run"
    command = "train evaluate {run} --shards={out}/shards --predictions={out}/predictions.csv"
    device.beside_cpu(command, tmp_path, run=run)
    ours, expected = (predictions_in(out / "predictions.csv") for out in outs)
    assert ours == pytest.approx(expected, abs=device.tolerance)
    assert_same_scores(device, run, built / "photos/3.jpg", tmp_path)


def predictions_in(file):
    with file.open(encoding="utf-8-sig") as lines:
        return [float(row["predicted"]) for row in csv.DictReader(lines)]


@pytest.mark.parametrize("options", TRAINING.values(), ids=TRAINING)
def test_training_a_head_and_then_its_backbone(device, small, tmp_path, options):
    command = "train run --shards={out}/shards --out={out}/run " + options
    outs = device.beside_cpu(command, tmp_path, copy=small / "shards")
    assert_same_training(outs, 4 * device.tolerance)


def test_fit(device, small, tmp_path):
    start = tmp_path / "start"
    options = "--model=siglip", f"--backbone={SMALL}", "--device=cpu"
    shards = shutil.copytree(small / "shards", tmp_path / "shards")
    call("train", "run", "--shards", shards, "--out", start, *options)
    outs = device.beside_cpu(
        "foveal fit {photos} --init={start} --out={out}/run",
        tmp_path,
        photos=small / "photos",
        start=start,
    )
    ours, expected = (Checkpoint.load(out / "run").train_state().epochs[0] for out in outs)
    assert ours.train_loss == pytest.approx(expected.train_loss, 4 * device.tolerance)
    assert_same_scores(device, outs[0] / "run", small / "photos/0.jpg", tmp_path)


@pytest.mark.parametrize("options", SCORING.values(), ids=SCORING)
def test_scoring(device, small, tmp_path, options):
    assert_same_scores(device, options, small / "photos/0.jpg", tmp_path)


def check_refusals():
    here, there = torch.ones(2), torch.ones(2, device=simulated.NAME)
    positions = torch.tensor([1, 0])
    for mistake in (
        lambda: there + here,
        lambda: torch.cat([there, here]),
        lambda: here[positions.to(there.device)],
        lambda: there.gather(0, positions),
        lambda: torch.nn.Linear(2, 2)(there),
        lambda: torch.zeros(()).add_(there.sum()),
    ):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mistake()
    with pytest.raises((TypeError, RuntimeError), match="numpy"):
        np.asarray(there)
    return (there[positions] * torch.tensor(3)).tolist()


@only_simulated
def test_the_simulated_device_refuses_what_cuda_does_and_allows_indices_and_scalars(device):
    assert device.run(check_refusals) == [3, 3]


def call_without_a_move(*words):
    source, namespace = inspect.getsource(transfers.send_stacked), dict(vars(transfers))
    exec(source.replace(".to(device, non_blocking=True)", ""), namespace)
    with patch.object(transfers, "send_stacked", namespace["send_stacked"]):
        call(*words)


@only_simulated
def test_a_missing_move_passes_on_the_cpu_and_fails_on_the_device(device, small, tmp_path):
    def train_on(name):
        words = "train", "run", "--model=tests.train.toy:Toy", "--shards", small / "shards"
        device.run(call_without_a_move, *words, "--out", tmp_path / name, "--device", name)

    train_on("cpu")
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        train_on("auto")
