import io

import pytest
from PIL import Image

from foveal.pipeline.photos.listing import (
    find_photos,
    list_files,
    list_objects,
    photos_by_stem,
    walk,
)


def saved(form):
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, form)
    return file.getvalue()


def photos_among(root, contents):
    for name, content in contents.items():
        (root / name).write_bytes(content)
    return find_photos(root, contents)


@pytest.mark.parametrize(
    "form", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM"]
)
def test_a_photo_is_found_under_any_name(tmp_path, form):
    contents = dict.fromkeys(["no-suffix", "a.txt", "b.jpg_large"], saved(form))
    assert photos_among(tmp_path, contents) == list(contents)


def test_photos_that_cannot_be_decoded_are_found_so_that_they_get_named(tmp_path):
    contents = dict.fromkeys(["a.HIF", "b.MPO", "c.CR3", "d.avif", "e.jxl"], b"")
    contents |= {"psd": b"8BPS\0\1", "jxl": b"\xff\x0a\xfa", "cr3": b"\0\0\0\x18ftypcrx "}
    assert photos_among(tmp_path, contents) == list(contents)


def test_videos_sidecars_and_text_are_not_photos(tmp_path):
    contents = {
        "a.jpg": b"",
        "a.xmp": b"<x:xmpmeta",
        "b.mp4": b"\0\0\0\x18ftypmp42",
        "b.THM": saved("JPEG"),
        "c.avi": b"RIFF\0\0\0\0AVI LIST",
        "cars.csv": b"BMW,Audi,Fiat,Ford,Opel,Seat\n",
        "empty": b"",
    }
    assert photos_among(tmp_path, contents) == ["a.jpg"]


def test_broken_links_are_reported_and_keep_their_folder(tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "itself").symlink_to("itself")
    (tmp_path / "unmounted").symlink_to("nowhere")
    assert find_photos(tmp_path, dict(walk(tmp_path))[""]) == ["a.jpg", "itself", "unmounted"]


def test_recycle_bins_and_snapshots_are_left_out(tmp_path):
    system = "#recycle @Recycle #snapshot @Recently-Snapshot ~snapshot $Recycle.Bin"
    files = [f"{folder}/a.jpg" for folder in [*system.split(), "recycle", "snapshots"]]
    for file in files:
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).touch()
    assert list(dict(walk(tmp_path))) == list(list_objects(files)) == ["", "recycle/", "snapshots/"]


def test_a_stem_names_its_photo_by_content_and_a_jpeg_before_a_raw_file(tmp_path):
    contents = {"1": saved("JPEG"), "2.cr2": b"", "2.jpg": b"", "3.xmp": b"<x:xmpmeta"}
    photos_among(tmp_path, contents)
    assert photos_by_stem(find_photos(tmp_path, dict(walk(tmp_path))[""]), ("images",)) == {
        "1": "1",
        "2": "2.jpg",
    }


def test_photo_programs_caches_are_left_out_and_named(tmp_path, capsys):
    kept = ["Cache", "P.photoslibrary/originals/B", "C.cocatalog/Originals", "CaptureOne/2024"]
    kept += ["L.lrlibrary/0a/originals"]
    caches = ["A Previews.lrdata/0", "P.photoslibrary/resources/derivatives/masters"]
    caches += ["C.cocatalog/Cache", "shoot/CaptureOne/Cache/Proxies", "L.lrlibrary/0a/proxies"]
    files = [f"{folder}/a.jpg" for folder in kept + caches]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    for listing in list_files(tmp_path)[0], list_objects(files, report=True):
        assert {prefix[:-1] for prefix, names in listing.items() if names} == set(kept)
    assert capsys.readouterr().err.count("Left out 5 folders of photo programs'") == 2
    assert list(dict(walk(tmp_path / "P.photoslibrary"))) == ["", "originals/", "originals/B/"]
    assert dict(walk(tmp_path / "A Previews.lrdata"))["0/"] == ["a.jpg"]
