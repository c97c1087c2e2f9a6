import io
import json
import pickle
import re
import subprocess
import sys
import tarfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import webdataset
from click.testing import CliRunner
from PIL import ExifTags, Image, ImageCms, ImageOps

from foveal.pipeline.cli import main as pipeline
from foveal.pipeline.packs import pack as packing
from foveal.pipeline.packs.pack import pack
from foveal.runtime.errors import FovealError
from foveal.shards.codec import Member
from foveal.shards.copies.signatures import FLAT_SIGNATURE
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
    monkeypatch.setattr("foveal.pipeline.packs.pack.SAMPLES_PER_TAR", 2)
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
            if ours["id"] == "map":  # rgb8 gives a grey image three channels.
                view = np.dstack(3 * [view])
            extension = "npy" if ours["id"] == "floats" else "png"
            np.testing.assert_array_equal(theirs[f"view.{extension}"], view, strict=True)


def test_members_are_copied_and_the_bytes_never_vary(small, tmp_path):
    for name in "one", "other", "other":
        pack(small, ["view"], tmp_path / name)
    assert contents(tmp_path / "one") == contents(tmp_path / "other")
    packed = members(tmp_path / "one")
    views = {name: content for name, content in packed.items() if not name.endswith(".json")}
    assert views == members(small.folder / "paint")
    record = json.loads((tmp_path / "one/pack.json").read_text())
    assert record["finished"] and sum(record["tars"].values()) == 14
    assert set(record["tars"]) == set(contents(tmp_path / "one", "*.tar"))


def test_jpeg_shrinks_images_and_leaves_maps_and_arrays_alone(small, tmp_path):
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
    for store, quality in (one, None), (small, 90):
        with pytest.raises(FovealError, match="add --overwrite"):
            pack(store, ["view"], out, jpeg_quality=quality)
    assert contents(out) == before
    (tar,) = pack(one, ["view"], out, overwrite=True)["tars"]
    assert set(contents(out, "*.tar")) == {tar, "mine.tar"}


def test_a_pack_stays_until_the_one_that_replaces_it_is_whole(small, tmp_path):
    out = tmp_path / "pack"
    pack(small, ["view"], out, jpeg_quality=90)
    before = contents(out)
    flip(small.shards[-1].tar_path("paint"), 700)
    with pytest.raises(FovealError, match="damaged"):
        pack(small, ["view"], out, overwrite=True)
    assert contents(out) == before


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_replacement_stopped_at_any_step_leaves_a_whole_pack_and_resumes(
    tmp_path, monkeypatch, overwrite
):
    monkeypatch.setattr(packing, "SAMPLES_PER_TAR", 1)
    old, new = (
        store_of(tmp_path / name, dict.fromkeys(name, np.zeros(1))) for name in ("abc", "de")
    )
    tars = pack(new, ["view"], tmp_path / "whole")["tars"]
    whole, rename = contents(tmp_path / "whole"), Path.replace
    for step in range(2 * len(tars) + 4):  # Each tar is renamed twice, and there are four records.
        out, renames = tmp_path / str(step), iter(range(step, -1, -1))
        pack(old, ["view"], out)
        before = contents(out)

        def stop(path, target, renames=renames):
            if not next(renames):
                raise KeyboardInterrupt
            return rename(path, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", stop)
            pack(new, ["view"], out, overwrite=True)
        left = contents(out)
        is_kept = before.items() <= left.items()
        assert is_kept or {whole[tar] for tar in tars} <= set(left.values())
        pack(new, ["view"], out, overwrite=overwrite or is_kept)
        assert contents(out) == whole


@pytest.mark.parametrize("out", [".", "paint", "new/../ingest"])
def test_a_pack_is_not_written_among_its_stores_files(small, out):
    before = contents(small.folder)
    with pytest.raises(FovealError, match="the store's own files"):
        pack(small, ["view"], small.folder / out, overwrite=True)
    assert contents(small.folder) == before


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("known", ["votes", "some votes", "scores", "nothing"])
def test_the_manuals_loader_batches_any_labels_with_more_workers_than_tars(
    tmp_path, monkeypatch, known
):
    store = store_of(tmp_path / "store", {str(n): np.array(picture(n, (8, 8))) for n in range(9)})
    labels = replace(store.labels(), splits=9 * ["train"])
    labels.votes[{"votes": 9, "some votes": 4}.get(known, 0) :] = 0
    if known == "nothing":
        labels.scores[:] = np.nan
    store.save(labels)
    pack(store, ["view"], tmp_path / "ava-pack")
    manual = (Path(__file__).parents[3] / "docs/storage.md").read_text()
    example, names = re.search(r"```python\n(import glob.*?)\nfor batch", manual, re.DOTALL)[1], {}
    monkeypatch.chdir(tmp_path)
    exec(example, names)
    (batch,) = names["loader"]
    assert batch["view.png"].shape == (9, 8, 8, 3) and batch["json"]["id"] == labels.ids
    votes = labels.votes.T.tolist() if "votes" in known else []
    assert [column.tolist() for column in batch["json"]["votes"]] == votes
    if known == "nothing":
        assert "score" not in batch["json"]
    else:
        assert batch["json"]["score"].tolist() == labels.scores.tolist()


def saved(image, kind, orientation=1, **options):
    """A file with an owner and a place, as a version 1 store holds it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = "secret owner", orientation
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "secret place"}
    file = io.BytesIO()
    image.save(file, kind, exif=exif.tobytes(), comment="secret note", **options)
    assert b"secret" in file.getvalue()
    return Member(kind.lower().replace("jpeg", "jpg"), file.getvalue())


def store_of_photos(folder, photos):
    store = store_of(folder, dict.fromkeys(photos, np.zeros(1)))
    for shard in store.shards:
        with shard.write("ingest") as draft:
            for name in shard.plan.ids:
                draft.tar.add(name, ascii(name), {"photo": photos[name]})
                draft.signatures += FLAT_SIGNATURE
    return store


def packed_photos(out):
    assert not any(b"secret" in tar.read_bytes() for tar in out.glob("*.tar"))
    return {name: content for name, content in members(out).items() if ".photo." in name}


@pytest.mark.parametrize(("kind", "extension"), [("JPEG", "jpg"), ("PNG", "png"), ("WEBP", "webp")])
def test_photos_of_one_format_keep_it_and_lose_their_metadata(tmp_path, kind, extension):
    photos = {str(n): saved(picture(n, (64, 48)), kind) for n in range(3)}
    pack(store_of_photos(tmp_path / "store", photos), ["photo"], tmp_path / "pack", jpeg_quality=9)
    packed = packed_photos(tmp_path / "pack")
    for name, photo in photos.items():
        ours, theirs = packed[f"{name}.photo.{extension}"], photo.content
        assert gap(Image.open(io.BytesIO(ours)), Image.open(io.BytesIO(theirs))).max() == 0


@pytest.mark.parametrize(("quality", "extension"), [(None, "png"), (95, "jpg")])
def test_mixed_photos_get_one_format_and_come_upright(tmp_path, quality, extension):
    image = picture(1, (64, 48))
    photos = {
        "plain": saved(image, "JPEG"),
        "turned": saved(image, "JPEG", 6),
        "cmyk": saved(image.convert("CMYK"), "JPEG"),
        "lossless": saved(image, "PNG"),
        "mirrored": saved(image.convert("L"), "PNG", 2),
        "scan": saved(image, "TIFF", 8),
        "palette": saved(image.convert("P"), "GIF"),
        "web": saved(image.convert("RGBA"), "WEBP", 3),
    }
    store, out = store_of_photos(tmp_path / "store", photos), tmp_path / "pack"
    assert pack(store, ["photo"], out, jpeg_quality=quality)["photo_extension"] == extension
    packed = packed_photos(out)
    for name, photo in photos.items():
        read = webdataset.imagehandler("rgb8")(extension, packed[f"{name}.photo.{extension}"])
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(photo.content))).convert("RGB")
        assert gap(read, upright).mean() <= (4 if quality else 0), name


def test_photos_that_become_jpegs_keep_their_tones_and_their_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photos = {
        "clear": saved(Image.new("RGBA", (16, 16)), "PNG", icc_profile=profile),
        "deep": saved(Image.new("I;16", (16, 16), 100 * 257), "PNG"),
        "plain": saved(Image.new("RGB", (16, 16)), "JPEG"),
    }
    pack(store_of_photos(tmp_path / "s", photos), ["photo"], tmp_path / "pack", jpeg_quality=95)
    packed = packed_photos(tmp_path / "pack")
    clear, deep, _ = (Image.open(io.BytesIO(packed[f"{name}.photo.jpg"])) for name in photos)
    assert (clear.getpixel((0, 0)), deep.getpixel((0, 0))) == ((255, 255, 255), 100)
    assert clear.info["icc_profile"] == profile


def test_a_photo_that_cannot_be_cleaned_is_refused_before_anything_is_written(tmp_path):
    image = picture(1, (64, 48))
    store = store_of_photos(tmp_path / "s", {"a": saved(image, "JPEG"), "b": saved(image, "AVIF")})
    with pytest.raises(FovealError, match=r"'b' .* Build the store again"):
        pack(store, ["photo"], tmp_path / "pack")
    assert not (tmp_path / "pack").exists()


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
        draft.tar.add("a", ascii("a"), {"view": Member("pkl", pickle.dumps(1))})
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
