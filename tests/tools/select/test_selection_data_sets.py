"""A selection keeps what its data set says of each sample, and other programs load it."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pytest
import webdataset
from PIL import Image
from pyarrow.parquet import read_schema, read_table, write_table, write_to_dataset

from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.shards.containers import tar
from tests.samples import picture
from tests.shards.containers.files import jpeg, write_parquet, write_tar
from tests.tools.select.test_selection import (
    in_own_folder,  # noqa: F401
    make,
    members,
    score_all,
    select,
    tree,
    write_scores,
)

CARD = """---
license: mit
configs:
- config_name: pets
  data_files:
  - {split: train, path: pets/one/*}
  - {split: test, path: pets/two/*}
  - {split: extra, path: pets/three/*}
- config_name: cars
  data_files: cars/*
dataset_info:
- config_name: pets
  features:
  - {name: image, dtype: image}
  - {name: label, dtype: {class_label: {names: {'0': cat, '1': dog}}}}
  splits:
  - {name: train, num_bytes: 9, num_examples: 2}
  - {name: test, num_bytes: 9, num_examples: 2}
  - {name: extra, num_bytes: 9, num_examples: 2}
---
Photos by many people.
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda *names, **options: datasets.load_dataset(
        *names, cache_dir=str(tmp_path / "cache"), **options
    )


def png(number):
    picture(number, (48, 32)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def table(path, classes=None):
    """Two rows, with the labels 0 and 1."""
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if classes else None
    images = [{"bytes": jpeg(n), "path": f"{n}.jpg"} for n in range(2)]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_table(pa.table({"image": images, "label": [0, 1]}, metadata=metadata), path)
    return path


def test_one_selected_tar_loads_in_datasets(load):
    score_all(write_tar(Path("a.tar"), [(f"{n}.jpg", jpeg(n)) for n in range(3)]))
    select("--top", "2")
    for loaded in load("best"), load("webdataset", data_dir="best"):
        assert [image.size for image in loaded["train"]["jpg"]] == [(48, 32)] * 2


def test_samples_with_different_parts_all_load_with_their_images(load):
    files = {f"p/frame.{n}.jpg": jpeg(n) for n in range(6)} | {"p/z.png": png(0)}
    write_scores([(name, "", 1) for name in files])
    make(files | {"p/z.txt": b"last", "p/z.xmp": b"<x/>", "p/z.json": b'{"a": 1}'})
    select("--top", "7", "--as", "tars")
    rows = list(load("best")["train"])
    assert [(row["jpg"] or row["png"]).size for row in rows] == [(48, 32)] * 7
    assert [rows[-1][part] for part in ("txt", "xmp", "json")] == ["last", b"<x/>", {"a": 1}]
    read = webdataset.WebDataset("best/00000.tar", shardshuffle=False).decode("pil")
    assert [image.size for (image,) in read.to_tuple("jpg;png")] == [(48, 32)] * 7


def test_json_whose_fields_vary_loads_whole(load):
    records = [{"exif": None}] * 6 + [{"exif": "x", "more": [1]}]
    parts = [{"jpg": jpeg(0), "json": json.dumps(record).encode()} for record in records]
    files = [(f"{n}.{name}", part[name]) for n, part in enumerate(parts) for name in part]
    score_all(write_tar(Path("a.tar"), files))
    select("--top", "7")
    assert list(load("best")["train"]["json"]) == records


def test_tars_written_as_parquet_load_with_their_images(load):
    score_all(write_tar(Path("a.tar"), [("a.jpg", jpeg(0)), ("a.cls", b"1"), ("b.png", png(1))]))
    select("--top", "2", "--as", "parquet")
    images = list(load("best")["train"]["image"])
    assert [isinstance(image, Image.Image) for image in images] == [True, True]


@pytest.mark.parametrize("form", ["parquet", "tars"])
def test_splits_stay_apart(load, form):
    names = [f"set/data/{split}-00000-of-00001.parquet" for split in ("test", "train")]
    score_all(*(table(name, ["cat", "dog"]) for name in names))
    select("--top", "3", "--as", form)
    loaded = load("best")
    assert loaded.num_rows == {"train": 2, "test": 1}
    assert loaded["test"][0]["image" if form == "parquet" else "jpg"].size == (48, 32)


def test_tars_keep_their_folders_and_splits():
    names = "train/a.tar", "train/b.tar", "x-val-0.tar"
    score_all(*(write_tar(Path("set", name), [("k.jpg", b"1")]) for name in names))
    select("--top", "3")
    assert sorted(tree()) == [".selection.csv", "train/00000.tar", "val/00000.tar"]


def test_each_row_keeps_its_class_name():
    score_all(table("set/pets.parquet", ["cat", "dog"]), table("set/cars.parquet", ["bus", "car"]))
    select("--top", "3")
    for name in "pets.parquet", "cars.parquet":
        assert read_schema(f"best/{name}").equals(read_schema(f"set/{name}"), check_metadata=True)
    select("--top", "3", "--as", "files", "--out", "files")
    records = [json.loads(text) for name, text in tree("files").items() if name.endswith("json")]
    assert sorted(record["label_name"] for record in records) == ["bus", "car", "dog"]


@pytest.mark.parametrize("labels", [["cat", "a dog"], ["a dog", "a dog"]])
def test_partition_columns_survive(labels):
    write_to_dataset(pa.table({"image": [jpeg(0), jpeg(1)], "label": labels}), "set", ["label"])
    score_all(*sorted(map(str, Path("set").rglob("*.parquet")), reverse=True))
    select("--top", "1", "--as", "tars")
    assert [json.loads(text) for name, text in members() if "json" in name] == [{"label": "a dog"}]
    select("--top", "1", "--out", "rows")
    assert read_table("rows")["label"].to_pylist() == ["a dog"]


def test_the_card_goes_along_without_its_sizes_and_empty_splits(load):
    make({"set/README.md": CARD.encode()})
    score_all(*(table(f"set/pets/{name}/0.parquet") for name in ("three", "two", "one")))
    select("--top", "3")
    loaded = load("best", "pets")
    assert loaded.num_rows == {"train": 2, "test": 1}
    assert loaded["test"].features["label"].int2str(loaded["test"][0]["label"]) == "dog"
    assert Path("best/README.md").read_text().endswith("Photos by many people.\n")


def test_the_column_that_was_scored_becomes_the_image():
    write_parquet("a.parquet", image=[jpeg(0)], edited=[jpeg(1)])
    write_scores([("a.parquet", "0", 1, "edited")], ("path", "key", "score", "image_column"))
    select("--top", "1", "--as", "tars")
    assert dict(members()) == {"0.jpg": jpeg(1), "0.image.jpg": jpeg(0), "0.json": b"{}"}


@pytest.mark.parametrize(
    ("names", "key", "kept"),
    [
        ("a.mask.png b.jpg a.jpg b.mask.png a.txt", "a", {"a.mask.png": 0, "a.jpg": 2, "a.txt": 4}),
        ("a.1.jpg a.2.txt b.jpg a.2.jpg a.1.txt", "a", {"a_1.jpg": 0, "a_1.txt": 4}),
        ("a.json a.1.jpg a.2.jpg a.3.txt", "a.2", {"a_2.json": 0, "a_2.jpg": 2}),
        ("a.rgb.png a.json b.rgb.png", "a", {"a.rgb.png": 0, "a.json": 1}),
        ("a.jpg a.txt a.jpg a.txt", "a#2", {"a.jpg": 2, "a.txt": 3}),
        ("a.jpg b.jpg a.txt b.txt a.jpg b.jpg a.txt b.txt", "a#2", None),
        ("a.jpg a.jpg a.txt a.txt", "a#2", None),
        ("a.jpg a.txt b.jpg a.txt", "a", None),
    ],
)
def test_an_image_gets_its_own_members_or_the_command_stops(names, key, kept):
    write_tar(Path("a.tar"), [(name, bytes([n])) for n, name in enumerate(names.split())])
    write_scores([("a.tar", key, 1)])
    select("--top", "1", error=None if kept else "unclear which files belong together")
    assert {name: content[0] for name, content in members()} == (kept or {})


def test_an_unscored_image_that_goes_with_its_sample_is_not_said_to_be_left_out():
    write_tar(Path("a.tar"), parts := [("lake.jpg", jpeg(0)), ("lake.winter.jpg", jpeg(1))])
    write_scores([("a.tar", "lake", 1), ("a.tar", "lake.winter.jpg", "")])
    assert "rank 1 row with no score. A chosen sample keeps all" in select("--top", "1")
    assert members() == parts


@pytest.mark.parametrize("name", ["a.tar", "a.parquet"])
def test_a_sample_whose_image_has_changed_is_refused(name):
    write_tar(Path("a.tar"), [("0.jpg", jpeg(0))])
    write_parquet("a.parquet", image=[jpeg(0)])
    header = "path", "key", "score", "fingerprint"
    write_scores([(name, "0", 1, fingerprint(io.BytesIO(jpeg(1))))], header)
    select("--top", "1", error=f"0 in {name} changed")
    write_scores([(name, "0", 1, fingerprint(io.BytesIO(jpeg(0))))], header)
    select("--top", "1")


def test_a_long_series_keeps_its_captions(monkeypatch):
    monkeypatch.setattr(tar, "SERIES_BYTES", 1)
    parts = [(f"f.{n}.{suffix}", bytes([n])) for n in range(40) for suffix in ("txt", "jpg")]
    score_all(write_tar(Path("a.tar"), parts))
    select("--top", "100%")
    assert members() == [(name.replace(".", "_", 1), content) for name, content in parts]
