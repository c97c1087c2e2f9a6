"""Stores, packs, checkpoints and files of scores from each release still open, and score the same.

A release comes out of git's history, and runs this module's `make_and_record` in a process of its
own. So this module uses only the commands and the API that users have.
"""

import csv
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
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import ExifTags, Image

import foveal.shards
import foveal.tools
from foveal.pipeline.stages.ingest import Ingest

pytestmark = pytest.mark.slow

FORMAT_1, FORMAT_2 = "4cd0d21", "d0ef1bd"
REPOSITORY = Path(__file__).parents[1]
PACKAGES = ["runtime", "shards", "pipeline", "train", "tools"]
PROGRAMS = {"pipeline": "pipeline", "train": "train", "foveal": "tools"}

PHOTOS = {FORMAT_1: 12, FORMAT_2: 20}  # Fine-tuning needs 10 validation photos.
VIEWS = ["photo", "resized", "padded", "center", "crop0", "crop1", "crop2", "boxes"]
VIEWS += ["spectral", "finegrained", "interest", "enhanced"]
BUILD = "pipeline build-shards --dataset folder --root photos --out store --device cpu"
PACK = "pipeline pack --shards store --views photo,resized --out pack"
TRAIN = "train run --shards store --device cpu --batch-size 2 --max-steps 1 --epochs 1"
RUNS = {
    "ffven": "--model ffven",
    "dinov2": "--model dinov2 --head-epochs 1 --fold 2/3",
    "column": "--model single-column --backbone alexnet",
    "siglip": "--model siglip",
    "tuned": "--model siglip --backbone resnet18.a1_in1k --fine-tune",
}
TRAINED = {
    FORMAT_1: ["ffven", "dinov2", "column"],
    FORMAT_2: ["dinov2", "siglip", "tuned"],
}
FIT = "foveal fit rated --out fit --device cpu"  # It starts from the release's built-in model.
# Each file of scores, and the model that writes it.
SCORE_FILES = {
    FORMAT_1: {"scores.csv": "dinov2", "scores.json": "dinov2"},
    FORMAT_2: {"scores.csv": "", "scores.parquet": "dinov2"},
}
METRICS = ["n", "trained_on", "accuracy", "balanced_accuracy", "lcc", "srcc", "mae", "rmse", "emd"]
SCORED = ["photos/0.jpg", "photos/1.jpg", "photos/2.png"]  # Reduced, turned, and lossless.


def write_photos(folder, count):
    """Random patches of colour, so that no photo is like another."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    rows = [["photo", "split", *(f"vote_{rating}" for rating in range(1, 11))]]
    for number in range(count):
        name = f"{number}.{'png' if number == 2 else 'jpg'}"
        patches = Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if number == 1 else 1
        size = (1700, 1190) if number == 0 else (300 + 10 * number, 240)
        patches.resize(size, Image.Resampling.BICUBIC).save(folder / name, exif=exif)
        votes = rng.integers(4, size=10)
        votes[7 if number % 2 else 2] += 20
        split = ("train", "test", "train", "val")[number // 2 % 4] if number < 12 else "val"
        rows.append([name, split, *votes])
    (folder / "votes.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def each(names):
    """Runs a test for each release, with each of the names that the release has."""
    pairs = [(release, name) for release in names for name in names[release]]
    return pytest.mark.parametrize(("release", "name"), pairs, indirect=["release"])


def only(release):
    return pytest.mark.parametrize("release", [release], indirect=True)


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


def pack_scores():
    rows = json_of("foveal score dinov2 pack --device cpu --format json")
    return {row["key"]: row["score"] for row in rows}


def ranking(name):
    """The photos in a file of scores, best first. It is read without Foveal."""
    with Path(name).open(encoding="utf-8-sig") as file:
        if name.endswith(".parquet"):
            rows = pq.read_table(name).to_pylist()
        else:
            rows = json.load(file) if name.endswith(".json") else list(csv.DictReader(file))
    assert len({row["score"] for row in rows}) == len(SCORED), "the scores must differ"
    return [Path(row["path"]).name for row in sorted(rows, key=lambda row: -float(row["score"]))]


def make_and_record(release):
    assert Path(foveal.shards.__file__).is_relative_to(Path.cwd()), "this is not the release"
    invoke(BUILD)
    invoke(PACK)
    record = {"samples": samples(), "status": json_of("pipeline status --shards store --json")}
    for run in TRAINED[release]:
        invoke(f"{TRAIN} {RUNS[run]} --out {run}")
        record[run] = {"evaluation": evaluation(run), "scores": scores(run)}
    if release == FORMAT_2:
        invoke(FIT)
        record |= {"fit": {"scores": scores("fit")}, "pack": pack_scores()}
    for file, run in SCORE_FILES[release].items():
        invoke(f"foveal score {run} {shlex.join(SCORED)} --device cpu --out {file}")
    Path("record.pickle").write_bytes(pickle.dumps(record))


def checksums(folder, pattern="[!.]*"):
    files = filter(Path.is_file, Path(folder).rglob(pattern))
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}


@pytest.fixture(params=PHOTOS)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def folders():
    """Each release's folder, so that it is made once in whatever order the tests run."""
    return {}


@pytest.fixture
def released(release, folders, tmp_path_factory):
    """The folder in which the release built, packed, trained and scored."""
    if release not in folders:
        folders[release] = run_release(release, tmp_path_factory.mktemp(release))
    return folders[release]


def run_release(release, folder):
    archive = ["git", "-C", REPOSITORY, "archive", release, *PACKAGES]
    source = shutil.which("git") and subprocess.run(archive, capture_output=True).stdout
    if not source:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"Release {release} is UNTESTED: this needs git, and a clone that has that commit.")
    with tarfile.open(fileobj=io.BytesIO(source)) as tar:
        tar.extractall(folder / "code/foveal", filter="data")
    write_photos(folder / "photos", PHOTOS[release])
    write_photos(folder / "rated", 6)
    script = f"from {__name__} import make_and_record; make_and_record({release!r})"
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
def in_a_copy(recorded, release, released, tmp_path):
    """For tests that write to the store, the pack or the photos' folder."""
    for name in "store", "pack", "photos":
        shutil.copytree(name, tmp_path / name)
    for name in SCORE_FILES[release]:
        shutil.copy2(name, tmp_path)
    for name in TRAINED[release]:
        (tmp_path / name).symlink_to(released / name)
    with chdir(tmp_path):
        yield


def assert_same_samples(recorded, photo_as=bytes):
    assert len(recorded["samples"]) in PHOTOS.values()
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


def assert_same_scores(recorded, run):
    then = recorded[run]["scores"]
    assert scores(run) == {path: pytest.approx(then[path], abs=1e-3) for path in SCORED}


@each(TRAINED)
def test_a_checkpoint_evaluates_and_scores_the_same(recorded, name):
    assert evaluation(name) == pytest.approx(recorded[name]["evaluation"], abs=1e-3)
    assert_same_scores(recorded, name)
    (result,) = foveal.tools.Scorer.load(name, device="cpu")(SCORED[:1])
    assert result.score == pytest.approx(recorded[name]["scores"][SCORED[0]][0], abs=1e-3)


@each(TRAINED)
def test_a_finished_run_is_still_finished(recorded, name):
    before = checksums(name, "*.pt")
    assert "already finished" in invoke(f"{TRAIN} {RUNS[name]} --out {name}").stderr
    assert before and checksums(name, "*.pt") == before


@only(FORMAT_2)
def test_a_run_that_fine_tuned_by_default_is_told_how_to_resume(recorded):
    """On a GPU, the release wrote the same card without the option."""
    line = f"{TRAIN} {RUNS['tuned']} --out tuned".replace(" --fine-tune", "")
    assert "add --fine-tune" in invoke(line, ok=False).stderr


@only(FORMAT_2)
def test_a_fit_from_the_releases_built_in_model_scores_the_same_and_goes_on(recorded, tmp_path):
    assert_same_scores(recorded, "fit")
    for name in "fit", "rated":
        shutil.copytree(name, tmp_path / name)
    with chdir(tmp_path):
        assert "The run is in fit" in invoke(FIT).stdout


@each(SCORE_FILES)
def test_a_file_of_scores_is_ranked_the_same_by_select_preview_and_stars(in_a_copy, name):
    ranked = ranking(name)
    invoke(f"foveal select {name} --top 2 --out best")
    kept = {file.name for file in Path("best").rglob("*") if file.suffix in (".jpg", ".png")}
    assert kept == set(ranked[:2])

    invoke(f"foveal preview {name}")
    shown = re.findall('class="name">(.*?)<', Path("preview.html").read_text())
    assert [Path(path).name for path in shown] == ranked

    invoke(f"foveal stars {name}")
    sidecars = [Path("photos", f"{photo}.xmp").read_text() for photo in ranked]
    assert [re.search(r"xmp:Rating\D+(\d)", text)[1] for text in sidecars] == ["5", "3", "1"]


@each({FORMAT_1: ["column"], FORMAT_2: ["tuned"]})
def test_a_new_run_trains_on_an_old_store_from_an_old_checkpoint(recorded, in_a_copy, name):
    invoke(f"{TRAIN} --init {name} --out new")
    assert evaluation("new")["n"] == recorded[name]["evaluation"]["n"]


def test_building_again_changes_no_sample_and_no_evaluation(recorded, in_a_copy):
    invoke(BUILD)  # It drops the photos' metadata.
    assert_same_samples(recorded, lambda photo: Ingest().from_stored(bytes(photo)).digest)
    assert evaluation("dinov2") == pytest.approx(recorded["dinov2"]["evaluation"], abs=1e-3)


@only(FORMAT_1)
def test_an_old_run_is_told_how_to_make_a_new_store_fit(recorded, in_a_copy):
    build = f"{BUILD} --views resized,enhanced"
    shutil.rmtree("store")
    invoke(build)
    refusal = invoke("train evaluate ffven --shards store --device cpu", ok=False).stderr
    invoke(f"{build} {re.search(r'--set=[a-z.=]+', refusal)[0]}")
    assert evaluation("ffven") == pytest.approx(recorded["ffven"]["evaluation"], abs=1e-3)


@only(FORMAT_2)
def test_a_pack_scores_the_same(recorded):
    assert len(recorded["pack"]) == PHOTOS[FORMAT_2]
    assert pack_scores() == pytest.approx(recorded["pack"], abs=1e-3)


@only(FORMAT_1)
def test_a_version_1_pack_scores_as_its_photos_did(recorded):
    today, then = pack_scores(), recorded["dinov2"]["scores"]
    assert len(today) == PHOTOS[FORMAT_1]
    for path in SCORED:
        assert pytest.approx(then[path][0], abs=1e-3) in today.values()


@only(FORMAT_1)
def test_a_version_1_pack_is_recognised_and_kept(in_a_copy):
    before = checksums("pack")
    assert "version 1" in invoke(PACK, ok=False).stderr
    assert checksums("pack") == before
    assert f"Packed {PHOTOS[FORMAT_1]} photos" in invoke(f"{PACK} --overwrite").stdout
