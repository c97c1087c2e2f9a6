import io
import json
import pickle
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from foveal.pipeline.cli import main as pipeline
from foveal.runtime.errors import FovealError
from foveal.shards.codec import Member
from foveal.shards.pack import pack
from foveal.shards.splits import SPLITS
from tests.samples import contents, gap, picture, times, touched
from tests.shards.test_store import flip, write_store

DECODE = """
import glob, pickle, sys
sys.modules["foveal"] = None
import webdataset
splits = {}
for split in "train", "val", "test":
    tars = sorted(glob.glob(f"{sys.argv[1]}/{split}-*.tar"))
    splits[split] = list(webdataset.WebDataset(tars, shardshuffle=False).decode("rgb8"))
sys.stdout.buffer.write(pickle.dumps(splits))
"""


def store_of(folder, views):
    folder.mkdir()
    return write_store(folder, views)


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.setattr("foveal.shards.pack.SAMPLES_PER_TAR", 2)
    ids = ["a.1", "a.2", "../x", "é" * 200, "\udcff", "__meta__", *map(str, range(6))]
    views = {name: np.array(picture(n, (64, 48))) for n, name in enumerate(ids)}
    views |= {"map": views["0"][..., 0].copy(), "floats": np.linspace(0, 1, 6).reshape(2, 3)}
    return store_of(tmp_path / "store", views)


def members(folder):
    found = {}
    for path in folder.glob("*.tar"):
        with tarfile.open(path) as tar:
            found |= {info.name: tar.extractfile(info).read() for info in tar}
    return found


def test_stock_webdataset_decodes_a_pack_without_foveal(small, tmp_path):
    pack(small, ["view"], tmp_path / "pack")
    script = [sys.executable, "-c", DECODE, tmp_path / "pack"]
    decoded = pickle.loads(subprocess.run(script, stdout=subprocess.PIPE, check=True).stdout)
    for split in SPLITS:
        assert decoded[split]
        for theirs, ours in zip(decoded[split], small.samples(["view"], split), strict=True):
            view = ours.pop("view")
            assert theirs["json"] == ours | {"votes": ours["votes"].tolist()}
            if ours["id"] == "map":  # rgb8 gives a grey picture three channels.
                view = np.dstack(3 * [view])
            extension = "npy" if ours["id"] == "floats" else "png"
            np.testing.assert_array_equal(theirs[f"view.{extension}"], view, strict=True)


def test_members_are_copied_and_the_bytes_never_vary(small, tmp_path):
    for name in "one", "other", "other":
        pack(small, ["view", "photo"], tmp_path / name)
    assert contents(tmp_path / "one") == contents(tmp_path / "other")
    packed = members(tmp_path / "one")
    views = {name: content for name, content in packed.items() if not name.endswith(".json")}
    assert views == members(small.folder / "paint") | members(small.folder / "ingest")
    record = json.loads((tmp_path / "one/pack.json").read_text())
    assert record["finished"] and sum(record["tars"].values()) == 14
    assert set(record["tars"]) == set(contents(tmp_path / "one", "*.tar"))


def test_jpeg_shrinks_pictures_and_leaves_maps_and_arrays_alone(small, tmp_path):
    sizes = []
    for number, option in enumerate([[], ["--jpeg"], ["--jpeg", "50"]]):
        out = tmp_path / str(number)
        words = ["pack", f"--shards={small.folder}", "--views=view", *option, f"--out={out}"]
        assert CliRunner().invoke(pipeline, words, catch_exceptions=False).exit_code == 0
        sizes.append(sum(map(len, members(out).values())))
    assert sizes[0] > sizes[1] > sizes[2]
    lossless, lossy = members(tmp_path / "0"), members(tmp_path / "1")
    for name in "map.view.png", "floats.view.npy":
        assert lossy[name] == lossless[name]
    jpeg, png = (Image.open(io.BytesIO(c)) for c in (lossy["0.view.jpg"], lossless["0.view.png"]))
    assert jpeg.format == "JPEG" and gap(jpeg, png).mean() < 4


def test_a_pack_that_fails_leaves_only_whole_tars_and_says_so(small, tmp_path):
    pack(small, ["view"], tmp_path / "whole")
    flip(small.shards[-1].tar_path("paint"), 700)
    with pytest.raises(FovealError, match="damaged"):
        pack(small, ["view"], tmp_path / "cut")
    assert contents(tmp_path / "cut", "*.tar").items() < contents(tmp_path / "whole").items()
    assert not json.loads((tmp_path / "cut/pack.json").read_text())["finished"]
    flip(small.shards[-1].tar_path("paint"), 700)
    pack(small, ["view"], tmp_path / "cut")
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_the_same_pack_again_writes_only_what_is_missing(small, tmp_path):
    out = tmp_path / "pack"
    first, *others = pack(small, ["view"], out)["tars"]
    whole, before = contents(out), times(out)
    (out / first).unlink()
    pack(small, ["view"], out)
    assert others and touched(before, out) == {first} and contents(out) == whole


def test_another_pack_is_replaced_whole_and_only_when_asked(small, tmp_path):
    out, one = tmp_path / "pack", store_of(tmp_path / "one", {"b": np.zeros(1)})
    pack(small, ["view"], out)
    (out / "mine.tar").write_text("mine")
    before = contents(out)
    for store, views in (one, ["view"]), (small, ["photo"]):
        with pytest.raises(FovealError, match="add --overwrite"):
            pack(store, views, out)
    assert contents(out) == before
    (tar,) = pack(one, ["view"], out, overwrite=True)["tars"]
    assert set(contents(out, "*.tar")) == {tar, "mine.tar"}


@pytest.mark.parametrize(
    ("name", "after_a_pack", "message"),
    [
        ("train-00000.tar", False, "already holds other files"),
        ("pack.json", False, "not Foveal's"),
        ("train-00099.tar", True, "no part of the pack"),
    ],
)
def test_a_users_files_are_never_touched(small, tmp_path, name, after_a_pack, message):
    out = tmp_path / "pack"
    out.mkdir()
    if after_a_pack:
        pack(small, ["view"], out)
    (out / name).write_text("{}")
    before = contents(out)
    with pytest.raises(FovealError, match=message):
        pack(small, ["view"], out, overwrite=True)
    assert contents(out) == before


def test_no_member_gets_a_name_that_webdataset_would_unpickle(tmp_path):
    store = store_of(tmp_path / "store", {"a": np.zeros(1)})
    with store.shards[0].write("paint") as draft:
        draft.tar.add("a", "", {"view": Member("pkl", pickle.dumps(1))})
    pack(store, ["view"], tmp_path / "pack")
    assert set(members(tmp_path / "pack")) == {"a.json", "a.view.bin"}


def test_memory_does_not_grow_with_the_pack(tmp_path):
    view = np.zeros(2**14)
    store = store_of(tmp_path / "store", dict.fromkeys(map(str, range(200)), view))
    tracemalloc.start()
    pack(store, ["view"], tmp_path / "pack")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * view.nbytes / 4
