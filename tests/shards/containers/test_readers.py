import tarfile
import tracemalloc
from pathlib import Path

import pytest

from foveal.runtime.errors import FovealError
from foveal.shards.containers import read_samples, tar
from tests.shards.containers.files import jpeg, write_parquet, write_tar

A, B = jpeg(0), jpeg(1)


def summary(path, column=None):
    return [(sample.key, sample.image or sample.error) for sample in read_samples(path, column)]


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("name", ["a#?{1,2}::.tar", "a.tar.gz"])
def test_members_come_back_byte_for_byte(tmp_path, form, name):
    key = f"v1.0/{'é' * 40}/{'x' * 60}"
    members = [(f"{key}.JPG", A), (f"{key}.txt", b""), ("b.pkl", b"\x80."), ("b.image", B)]
    path = write_tar(tmp_path / name, [("._a.jpg", b"?"), *members], form)
    assert summary(path) == [(key, A), ("b", B)]
    assert [member[:2] for sample in read_samples(path) for member in sample.members] == members


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_tar_cut_anywhere_is_an_error(tmp_path, name):
    path = Path(write_tar(tmp_path / name, [("a.jpg", b"a" * 600), ("b.jpg", b"b")]))
    whole = path.read_bytes()
    end = len(whole) if name.endswith("gz") else 11 * 512  # After that there is only padding.
    for length in {*range(0, end, 64), end - 1, len(whole) - 1}:
        path.write_bytes(whole[:length])
        with pytest.raises(FovealError, match="cut short"):
            summary(str(path))


def test_a_bad_header_or_a_long_hole_is_an_error_and_joined_tars_are_read_whole(tmp_path):
    path = Path(write_tar(tmp_path / "a.tar", [("a.jpg", b"a"), ("b.jpg", b"b")]))
    whole = path.read_bytes()
    for content in whole.replace(b"b.jpg", b"c.jpg"), whole[:2048] + bytes(2**22):
        path.write_bytes(content)
        with pytest.raises(FovealError, match="write it again"):
            summary(str(path))
    path.write_bytes(whole * 2)
    assert [key for key, _ in summary(str(path))] == ["a", "b", "a#2", "b#2"]


def test_every_image_gets_a_key_of_its_own_and_every_bad_sample_a_reason(tmp_path):
    members = [("a.json", b"{}"), ("a.1.jpg", A), ("a.1.txt", b"1"), ("a.2.jpg", B)]
    members += [("view.crop0.png", A), ("view.resized.png", B), ("c.txt", b"c"), ("d.jpg", "a.jpg")]
    members += [("e.png", A), ("e.jpg", B), ("e.mask.png", A), ("f.jpg", A)]
    members += [("f.txt", b"1"), ("f.jpg", B), ("f.txt", b"2")]
    path = write_tar(tmp_path / "a.tar", members)
    assert summary(path) == [
        *[("a.1", A), ("a.2", B), ("view", B)],
        *[("c", "no image in the sample"), ("d", "a link or a special file")],
        *[("e.png", tar.SHARES_KEY), ("e", B), ("f", A), ("f#2", B)],
    ]


def test_a_photo_with_a_dotted_name_is_scored_or_named(tmp_path):
    names = ["lake.jpg", "lake.sunset.jpg", "f.1.jpg", "f.1.png", "f.1.mask.png", "f.2.jpg"]
    assert summary(write_tar(tmp_path / "a.tar", [(name, A) for name in names])) == [
        *[("lake", A), ("lake.sunset.jpg", tar.SHARES_KEY)],
        *[("f.1", A), ("f.1.png", tar.SHARES_KEY), ("f.2", A)],
    ]


@pytest.mark.parametrize("names", ["a.jpg b.jpg a.png", "a.edges.png b.jpg a.jpg"])
def test_images_of_one_sample_that_lie_apart_are_an_error(tmp_path, names):
    with pytest.raises(FovealError, match="--sort=name"):
        summary(write_tar(tmp_path / "a.tar", [(name, A) for name in names.split()]))


def test_a_series_with_one_key_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tar, "SERIES_BYTES", 1)
    keys = [f"frame.{number:04}" for number in range(10 * tar.SERIES_IMAGES + 1)]
    path = write_tar(tmp_path / "a.tar", [(f"{key}.jpg", bytes(50_000)) for key in keys])
    tracemalloc.start()
    try:
        assert [sample.key for sample in read_samples(path)] == keys
        assert tracemalloc.get_traced_memory()[1] < Path(path).stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_lists_of_images_are_named_as_the_reason(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", images=[[{"bytes": A, "path": "a"}]], ids=[[b"1"]])
    with pytest.raises(FovealError, match="lists of images in the column images"):
        summary(path)


def test_parquet_gives_its_images_and_keys(tmp_path):
    path, none = tmp_path / "a.parquet", "no image bytes in the row"
    write_parquet(path, key=["x", "x", None], md5=[b"1"] * 3, data=[A, None, B])
    assert summary(str(path)) == [("x", A), ("x#2", none), ("2", B)]
    cells = [{"bytes": A, "path": "a.jpg"}, {"bytes": None, "path": str(path)}, None]
    assert summary(write_parquet(path, image=cells * 30))[-3:] == [
        *[("87", A), ("88", none), ("89", none)]
    ]


def test_parquet_that_is_ambiguous_or_cut_or_has_no_images_is_an_error(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", id=[7], before=[A], after=[B])
    assert summary(path, "after") == [("7", B)]
    for column, message in (None, "--image-column"), ("id", "no column id of image bytes"):
        with pytest.raises(FovealError, match=message):
            summary(path, column)
    Path(path).write_bytes(Path(path).read_bytes()[:-9])
    with pytest.raises(FovealError, match="cut short"):
        summary(path)
