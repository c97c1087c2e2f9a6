"""Each command gives the CPU's results on a simulated GPU and, if there is one, on a real GPU.

To cover a new model, loss or option, add a line to `PAPERS`, `TRAINING` or `SCORING`.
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
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.stages.config import Stages
from foveal.runtime import transfers
from foveal.runtime.cluster.compute import Compute
from foveal.shards import open_shards
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.data.augmentation import ORIGINAL
from foveal.train.data.feature_cache import FeatureCache, open_file
from tests.gpu import simulated
from tests.gpu.device import run_command
from tests.samples import SPLITS, call, gap, picture, rated_folder

pytestmark = pytest.mark.slow
only_simulated = pytest.mark.parametrize("device", ["simulated"], indirect=True)

SMALL = "mobilenetv4_conv_small.e2400_r224_in1k"
TRAIN = "train run --shards={out}/shards --out={out}/run"
PAPERS = {
    "ffven": "--model=ffven",
    "columns": "--model=single-column --backbone=alexnet",
}
TRAINING = {
    "own": "--model=tests.train.toy:TwoPhases --augment=flip --loss=rank --batch-size=2",
    "dinov2": f"--model=dinov2 --backbone={SMALL} --head-epochs=2 --epochs=1",
    "ridge": "--model=mobilenet --fine-tune --epochs=1",
}
SCORING = {
    "builtin": "--model=builtin",
    "fast": "--model=fast",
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
    return [row["score"] for row in ours]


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
    views = *exact, *close, "interest"
    assert set(views) == {
        view for stage in Stages.configure({}).later.values() for view in stage.writes
    }
    samples = list(zip(ours.samples(views), expected.samples(views), strict=True))
    assert len(samples) == 6
    for sample, wanted in samples:
        for view in exact:
            np.testing.assert_array_equal(sample[view], wanted[view], err_msg=view)
        for view in close:
            assert gap(sample[view], wanted[view]).mean() < 0.5, view
        assert gap(sample["interest"], wanted["interest"]).max() < 0.03 * wanted["interest"].max()


@pytest.mark.parametrize("options", PAPERS.values(), ids=PAPERS)
def test_training_evaluating_and_scoring_a_papers_model(device, built, tmp_path, options):
    command = f"{TRAIN} --batch-size=1 --max-steps=2 {options}"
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
    outs = device.beside_cpu(f"{TRAIN} {options}", tmp_path, copy=small / "shards")
    assert_same_training(outs, 4 * device.tolerance)


@pytest.fixture(scope="module")
def with_pairs(small):
    """The shards of `small`, with pairs beside the votes: each light photo beats a dark one."""
    pairs = "".join(f"{n}.jpg,{n + 2}.jpg\n" for n in range(20) if n % 4 < 2)
    (small / "pairs.csv").write_text(f"winner,loser\n{pairs}")
    tables = [small / "photos/votes.csv", small / "pairs.csv"]
    source = DatasetSpec("folder", small / "photos", tables)
    build_shards(source, small / "paired", views=["resized"], compute=Compute("cpu"))
    assert open_shards(small / "paired").labels().pairs
    return small / "paired"


def test_training_on_pairs(device, with_pairs, tmp_path):
    command = f"{TRAIN} --model=tests.train.toy:TwoPhases"
    outs = device.beside_cpu(command, tmp_path, copy=with_pairs)
    assert_same_training(outs, 4 * device.tolerance)


def test_extending_a_run_from_its_optimizers_state(device, small, tmp_path):
    command = f"{TRAIN} --model=tests.train.toy:Toy --batch-size=2"
    device.beside_cpu(f"{command} --epochs=1", tmp_path, copy=small / "shards")
    assert_same_training(device.beside_cpu(f"{command} --epochs=2", tmp_path), device.tolerance)


@pytest.fixture(scope="module")
def ridge(device, small, tmp_path_factory):
    """A run with a ridge head, trained on the CPU."""
    out = tmp_path_factory.mktemp("ridge")
    shutil.copytree(small / "shards", out / "shards")
    words = f"{TRAIN} --model=mobilenet --device=cpu".format(out=out).split()
    device.run(run_command, words, out)
    return out / "run"


def test_fit(device, small, ridge, tmp_path):
    command = "foveal fit {photos} --init={ridge} --out={out}/run"
    outs = device.beside_cpu(command, tmp_path, photos=small / "photos", ridge=ridge)
    ours, expected = (Checkpoint.load(out / "run").train_state().epochs[0] for out in outs)
    assert ours.train_loss == pytest.approx(expected.train_loss, 4 * device.tolerance)
    # In another folder, since `fit` has cached these photos.
    assert_same_scores(device, outs[0] / "run", small / "photos/0.jpg", tmp_path / "scoring")


def test_a_cached_photo_needs_no_gpu_and_shares_a_batch_with_a_new_one(
    device, small, ridge, tmp_path
):
    known, new = small / "photos/0.jpg", small / "photos/1.jpg"
    (fresh,) = assert_same_scores(device, ridge, known, tmp_path)
    words = "foveal", "score", ridge, known
    _, used = device.run(run_command, words, tmp_path / "device/cache")
    assert not used
    for earlier in tmp_path.glob("*/scores.json"):
        earlier.unlink()
    cached, _ = assert_same_scores(device, ridge, f"{known} {new}", tmp_path)
    assert cached == fresh


def test_computing_features_ahead(device, small, tmp_path):
    command = "foveal features --shards={out}/shards --model=mobilenet"
    outs = device.beside_cpu(command, tmp_path, copy=small / "shards")
    digests = open_shards(small / "shards").reader(["resized"]).digests
    keys = [ORIGINAL.key(digest) for digest in digests]
    ours, expected = (
        FeatureCache(next(out.glob("shards/features/*"))).read(keys, open_file) for out in outs
    )
    assert gap(ours, expected).mean() < device.tolerance * np.abs(expected).mean()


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
