import errno
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from foveal.pipeline.photos.decoding import Reason, Rejected, is_worth_retrying, readers
from foveal.pipeline.stages.ingest import Ingest
from tests.pipeline.photos.test_decoding import pixels, saved
from tests.samples import picture

PHOTO = picture(0, (400, 304))
JPEGS = {
    "plain": {},
    "optimized": {"optimize": True},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 2},
}
KINDS = {
    **{name: ("JPEG", {"quality": 90, **options}) for name, options in JPEGS.items()},
    **{form: (form, {"quality": 90}) for form in ("PNG", "WEBP", "HEIF")},
    "AVIF": ("AVIF", {"speed": 10}),
}


def as_kind(kind, image=PHOTO):
    form, options = KINDS[kind]
    return saved(image, form, **options)


def on_a_flat_ground(colour):
    ground = Image.new("RGB", (1200, 1200), colour)
    ground.paste(PHOTO)
    return ground


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("end", [b"", b"\xff", bytes(2000), bytes(2000) + b"\xff\xd9"], ids=len)
def test_a_jpeg_is_read_without_its_end_marker_or_with_padding(kind, end, tmp_path):
    content = as_kind(kind)
    (tmp_path / "photo").write_bytes(content[:-2] + end)
    photo, member = Ingest().for_storing(tmp_path / "photo")
    np.testing.assert_array_equal(photo.pixels, Image.open(io.BytesIO(content)))
    np.testing.assert_array_equal(Image.open(io.BytesIO(member.content)), photo.pixels)


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lacks_more_is_rejected_wherever_it_is_cut(kind):
    content = as_kind(kind)
    markers = [content.rfind(marker) for marker in (b"\xff\xda", b"\xff\xc4", b"\xff\xd3")]
    for cut in (*markers, len(content) // 2, len(content) - 30):
        if cut > 0:
            with pytest.raises(Rejected, match=Reason.BROKEN):
                pixels(content[:cut])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [0, 2, 2000])
def test_a_download_that_is_partly_zeros_is_rejected(kind, kept):
    content = as_kind(kind)
    start, end = len(content) // 3, len(content) - kept
    with pytest.raises(Rejected, match=Reason.BROKEN):
        pixels(content[:start] + bytes(end - start) + content[end:])


@pytest.mark.parametrize("colour", ["white", "black"])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("JPEG", {"optimize": True}),
        ("JPEG", {"progressive": True}),
        ("WEBP", {"method": 0, "quality": 100}),
        ("WEBP", {"method": 0, "quality": 0, "lossless": True}),
    ],
)
def test_a_flat_area_that_is_coded_as_zeros_is_not_damage(form, options, colour):
    content = saved(on_a_flat_ground(colour), form, **options)
    assert bytes(512) in content
    expected = Ingest().from_image(Image.open(io.BytesIO(content))).pixels
    np.testing.assert_array_equal(pixels(content), expected)
    if form == "JPEG":
        np.testing.assert_array_equal(pixels(content[:-2]), expected)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
def test_zeros_in_metadata_or_after_the_image_are_not_damage(form):
    exif = Image.Exif()
    exif[0x9286] = bytes(5000)
    padded = saved(PHOTO, form, exif=exif.tobytes()) + b"\0\0\x08\x08free" + bytes(2048)
    np.testing.assert_array_equal(pixels(padded), pixels(saved(PHOTO, form)))


def test_a_zero_filled_member_of_a_version_1_store_still_decodes():
    content = as_kind("plain")[:9000] + bytes(80_000)
    expected = Image.open(io.BytesIO(content))
    np.testing.assert_array_equal(Ingest().from_stored(content).pixels, expected)
    photo, member = Ingest().restore(content)
    np.testing.assert_array_equal(photo.pixels, expected)
    assert Ingest().from_stored(member.content).digest == photo.digest


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "AVIF", "HEIF"])
def test_no_damage_raises_anything_but_a_rejection(form):
    content = saved(PHOTO.resize((64, 48)), form)
    random = np.random.default_rng(0)
    codes = []
    for _ in range(40):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(12, min(len(content), 500), 3)] ^= 0x11
        try:
            pixels(damaged.tobytes())
        except Rejected as rejection:
            codes.append(rejection.code)
    assert "BROKEN" in codes
    assert not any(is_worth_retrying("missing", code) for code in codes)


@pytest.mark.parametrize("buffered_bytes", [readers.BUFFERED_BYTES, 0])
@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
def test_a_read_that_fails_midway_is_not_the_photos_fault(form, buffered_bytes, monkeypatch):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            part = super().read(size)
            if self.tell() > 2000:
                raise OSError(errno.EIO, "Input/output error")
            return part

    content = saved(PHOTO, form)
    monkeypatch.setattr(readers, "BUFFERED_BYTES", buffered_bytes)
    monkeypatch.setattr(Path, "open", lambda *_: Failing(content))
    with pytest.raises(Rejected, match=r"unreadable \(Input/output error") as caught:
        Ingest().from_file(Path("photo"))
    assert is_worth_retrying("reworded", caught.value.code)


def test_a_decoder_that_says_it_has_no_memory_is_believed(monkeypatch):
    def load(_):
        raise OSError("out of memory error when reading image file")

    content = saved(PHOTO, "PNG")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", load)
    with pytest.raises(Rejected, match="memory") as caught:
        pixels(content)
    assert is_worth_retrying("reworded", caught.value.code)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_running_out_of_memory_is_not_taken_for_damage(tmp_path):
    large = Image.new("RGB", (5000, 5000), "teal")
    large.save(tmp_path / "a.jpg", progressive=True, subsampling=0)
    large.save(tmp_path / "b.webp", method=0)
    script = """
import resource, psutil
from pathlib import Path
from foveal.pipeline.stages.ingest import Ingest, Rejected
cap = psutil.Process().memory_info().vms + 150 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in Path().iterdir():
    try:
        Ingest().from_file(path)
    except Rejected as reason:
        print(reason)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["too large for this machine's memory"] * 2
