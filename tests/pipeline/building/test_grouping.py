"""A shot stays on one side of the splits, and its twins stay out of the training samples."""

import json
import tarfile

import numpy as np
import pytest
from PIL import Image, ImageOps

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.packs.pack import pack
from foveal.runtime.errors import FovealError
from foveal.tools.score_files.groups import find_groups
from foveal.tools.score_files.likeness import signature_and_thumbnail
from foveal.tools.score_files.row import Score
from tests.samples import contents
from tests.scenery import landscape
from tests.tools.score_files.test_groups import exif

CAMERA = "SN-4815162342"


def save_frame(root, scene, number, timed=True):
    """Frames are 9% of the width apart, which is too far for copies."""
    root.mkdir(exist_ok=True)
    frame = landscape(scene, (400, 240)).crop((29 * number, 0, 29 * number + 320, 240))
    tags = exif(100 * scene + number, CAMERA) if timed else b""
    frame.save(root / f"{scene}-{number}.jpg", exif=tags)


def build(root, **options):
    return build_shards(
        DatasetSpec("folder", root), root.parent / "out", views=["resized"], **options
    )


def test_a_burst_is_one_group_as_in_scoring_and_the_store_holds_no_capture(tmp_path):
    root = tmp_path / "photos"
    for number in 0, 1:  # The later frames come in a second build.
        for scene in range(4):
            save_frame(root, scene, number)
        store = build(root)
    assert store.labels().copies() == [[f"{n}-0.jpg", f"{n}-1.jpg"] for n in range(4)]
    scores = [
        Score(str(path), 5.0, signature=signature_and_thumbnail(np.asarray(Image.open(path))))
        for path in sorted(root.iterdir())
    ]
    assert find_groups(scores).numbers.tolist() == [1, 1, 2, 2, 3, 3, 4, 4]
    stored = b"".join(path.read_bytes() for path in store.folder.rglob("*") if path.is_file())
    assert CAMERA.encode() not in stored and b"2024:05" not in stored


def test_stored_photos_keep_their_groups_until_they_are_regrouped(tmp_path):
    root = tmp_path / "photos"
    for timed in False, True:
        for number in 0, 1:
            save_frame(root, 0, number, timed)
        store = build(root)
        assert store.labels().copies() == []
    assert build(root, regroup=True).labels().copies() == [["0-0.jpg", "0-1.jpg"]]
    files = contents(store.folder)
    assert contents(build(root).folder) == files


def test_regrouping_draws_each_split_as_a_first_build_does(tmp_path):
    root = tmp_path / "photos"
    for number in 1, 0:  # Each group is first named after its later frame.
        for scene in range(12):
            save_frame(root, scene, number)
        store = build(root)
    before = store.labels().splits
    fresh = build_shards(
        DatasetSpec("folder", root), tmp_path / "fresh", views=["resized"]
    ).labels()
    assert build(root, regroup=True).labels().splits == fresh.splits != before


def with_splits(root, splits):
    """A photo, its mirror image, two frames of a burst and a lone photo, in these splits."""
    for scene, number in (0, 0), (1, 0), (1, 1), (2, 0):
        save_frame(root, scene, number)
    ImageOps.mirror(Image.open(root / "0-0.jpg")).save(root / "0-1.jpg")
    names = sorted(path.name for path in root.iterdir())
    rows = [
        f"{name},{n},{split}\n" for n, (name, split) in enumerate(zip(names, splits, strict=True))
    ]
    (root / "scores.csv").write_text("photo,score,split\n" + "".join(rows))
    return build(root)


def test_samples_and_packs_leave_out_the_twins_of_held_out_photos(tmp_path, capsys):
    store = with_splits(tmp_path / "photos", ["test", "train", "val", "train", "train"])
    capsys.readouterr()
    assert [sample["id"] for sample in store.samples([], "train")] == ["2-0.jpg"]
    assert "1-1.jpg (a near copy of 1-0.jpg)" in capsys.readouterr().err
    assert [len(store.dataset([], split)) for split in ("train", "val", "test", None)] == [
        1,
        1,
        1,
        5,
    ]
    assert len(list(store.samples([], "train", keep_copies=True))) == 3

    pack(store, [], tmp_path / "pack")
    with tarfile.open(tmp_path / "pack/train-00000.tar") as tar:
        assert [json.load(tar.extractfile(member))["id"] for member in tar] == ["2-0.jpg"]
    assert pack(store, [], tmp_path / "all", keep_copies=True)["tars"]["train-00000.tar"] == 3


def test_a_training_split_of_twins_alone_is_refused(tmp_path):
    store = with_splits(tmp_path / "photos", ["test", "train", "val", "train", "val"])
    with pytest.raises(FovealError, match="keep_copies=True"):
        store.samples([], "train")
