"""Stores, packs and checkpoints that the released code made still open, and score the same.

The release comes out of git's history, and runs this module's `make_and_record` in a process of
its own. So this module uses only the commands and the API that users have.
"""

import hashlib
import io
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

import foveal.shards
import foveal.tools
from foveal.pipeline.stages.ingest import Ingest

pytestmark = pytest.mark.slow

RELEASE = "4cd0d21"
REPOSITORY = Path(__file__).parents[1]
PACKAGES = ["runtime", "shards", "pipeline", "train", "tools"]
PROGRAMS = {"pipeline": "pipeline", "train": "train", "foveal": "tools"}

PHOTOS = 12
VIEWS = ["photo", "resized", "padded", "center", "crop0", "crop1", "crop2", "boxes"]
VIEWS += ["spectral", "finegrained", "interest", "enhanced"]
BUILD = "pipeline build-shards --dataset folder --root photos --out store --device cpu"
PACK = "pipeline pack --shards store --views photo,resized --out pack"
TRAIN = "train run --shards store --device cpu --batch-size 2 --max-steps 1 --epochs 1"
RUNS = {
    "ffven": "--model ffven",
    "dinov2": "--model dinov2 --head-epochs 1 --fold 2/3",
    "column": "--model single-column --backbone alexnet",
}
METRICS = ["n", "trained_on", "accuracy", "balanced_accuracy", "lcc", "srcc", "mae", "rmse", "emd"]
SCORED = ["photos/0.jpg", "photos/1.jpg", "photos/2.png"]  # Reduced, turned, and lossless.


def write_photos(folder):
    """Random patches of colour, so that no photo is like another."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    rows = [["photo", "split", *(f"vote_{rating}" for rating in range(1, 11))]]
    for number in range(PHOTOS):
        name = f"{number}.{'png' if number == 2 else 'jpg'}"
        patches = Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if number == 1 else 1
        size = (1700, 1190) if number == 0 else (300 + 10 * number, 240)
        patches.resize(size, Image.Resampling.BICUBIC).save(folder / name, exif=exif)
        votes = rng.integers(4, size=10)
        votes[7 if number % 2 else 2] += 20
        rows.append([name, ("train", "test", "train", "val")[number // 2 % 4], *votes])
    (folder / "votes.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def invoke(line, ok=True):
    program, *words = shlex.split(line)
    main = import_module(f"foveal.{PROGRAMS[program]}.cli").main
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.stderr
    return result


def json_of(line):
    return json.loads(invoke(line).stdout)


def samples():
    return list(foveal.shards.open_shards("store").samples(VIEWS))


def evaluation(run):
    found = json_of(f"train evaluate {run} --shards store --device cpu --json")
    return {metric: found[metric] for metric in METRICS}


def scores(run):
    rows = json_of(f"foveal score {run} {shlex.join(SCORED)} --device cpu --format json")
    return {row["path"]: [row["score"], *row["distribution"]] for row in rows}


def make_and_record():
    assert Path(foveal.shards.__file__).is_relative_to(Path.cwd()), "this is not the release"
    invoke(BUILD)
    invoke(PACK)
    record = {"samples": samples(), "status": json_of("pipeline status --shards store --json")}
    for run, options in RUNS.items():
        invoke(f"{TRAIN} {options} --out {run}")
        record[run] = {"evaluation": evaluation(run), "scores": scores(run)}
    Path("record.pickle").write_bytes(pickle.dumps(record))


def checksums(folder, pattern="[!.]*"):
    files = filter(Path.is_file, Path(folder).rglob(pattern))
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The folder in which the release built, packed and trained."""
    archive = ["git", "-C", REPOSITORY, "archive", RELEASE, *PACKAGES]
    source = shutil.which("git") and subprocess.run(archive, capture_output=True).stdout
    if not source:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs git, and a clone whose history has commit {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(source)) as tar:
        tar.extractall(folder / "code/foveal", filter="data")
    write_photos(folder / "photos")
    script = f"from {__name__} import make_and_record; make_and_record()"
    path = os.pathsep.join(map(str, [folder / "code", REPOSITORY]))
    env = os.environ | {"PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=env, check=True)
    return folder


@pytest.fixture
def recorded(released):
    """What the release saw. The test runs in its folder."""
    with chdir(released):
        yield pickle.loads(Path("record.pickle").read_bytes())


@pytest.fixture
def in_a_copy(recorded, released, tmp_path):
    """For tests that write to the store or the pack."""
    for name in "store", "pack":
        shutil.copytree(name, tmp_path / name)
    for name in "photos", *RUNS:
        (tmp_path / name).symlink_to(released / name)
    with chdir(tmp_path):
        yield


def assert_same_samples(recorded, photo_as=bytes):
    assert len(recorded["samples"]) == PHOTOS
    for today, then in zip(samples(), recorded["samples"], strict=True):
        assert photo_as(today["photo"]) == photo_as(then["photo"])
        keys = then.keys() - {"photo"}
        np.testing.assert_equal({key: today[key] for key in keys}, {key: then[key] for key in keys})


def test_a_store_gives_the_same_samples_and_status_and_is_sound(recorded):
    before = checksums("store")
    assert_same_samples(recorded)
    status, then = json_of("pipeline status --shards store --json"), recorded["status"]
    for key in "dataset", "scale", "read", "stored", "pending", "skipped":
        assert status[key] == then[key]
    for name, stage in then["stages"].items():
        for key in "views", "shards", "bytes":
            assert status["stages"][name][key] == stage[key]
    verified = json_of("pipeline verify --shards store --json")
    assert verified["checked"] == len(checksums("store", "*.tar")) and not verified["bad"]
    assert checksums("store") == before


@pytest.mark.parametrize("run", RUNS)
def test_a_checkpoint_evaluates_and_scores_the_same(recorded, run):
    assert evaluation(run) == pytest.approx(recorded[run]["evaluation"], abs=1e-3)
    then = recorded[run]["scores"]
    assert scores(run) == {path: pytest.approx(then[path], abs=1e-3) for path in SCORED}
    (result,) = foveal.tools.Scorer.load(run, device="cpu")(SCORED[:1])
    assert result.score == pytest.approx(then[SCORED[0]][0], abs=1e-3)


@pytest.mark.parametrize("run", RUNS)
def test_a_finished_run_is_still_finished(recorded, run):
    before = checksums(run, "*.pt")
    assert "already finished" in invoke(f"{TRAIN} {RUNS[run]} --out {run}").stderr
    assert before and checksums(run, "*.pt") == before


def test_a_new_run_trains_on_an_old_store_from_an_old_checkpoint(recorded, in_a_copy):
    invoke(f"{TRAIN} --init column --out new")
    assert evaluation("new")["n"] == recorded["column"]["evaluation"]["n"]


def test_building_again_changes_no_sample_and_no_evaluation(recorded, in_a_copy):
    invoke(BUILD)  # It drops the photos' metadata.
    assert_same_samples(recorded, lambda photo: Ingest().from_stored(bytes(photo)).digest)
    assert evaluation("dinov2") == pytest.approx(recorded["dinov2"]["evaluation"], abs=1e-3)


def test_an_old_run_is_told_how_to_make_a_new_store_fit(recorded, in_a_copy):
    build = f"{BUILD} --views resized,enhanced"
    shutil.rmtree("store")
    invoke(build)
    refusal = invoke("train evaluate ffven --shards store --device cpu", ok=False).stderr
    invoke(f"{build} {re.search(r'--set=[a-z.=]+', refusal)[0]}")
    assert evaluation("ffven") == pytest.approx(recorded["ffven"]["evaluation"], abs=1e-3)


def test_a_pack_is_recognised_and_kept(in_a_copy):
    before = checksums("pack")
    assert "version 1" in invoke(PACK, ok=False).stderr
    assert checksums("pack") == before
    assert f"Packed {PHOTOS} photos" in invoke(f"{PACK} --overwrite").stdout
