import io
import struct
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from foveal.pipeline.photos.decoding import Reason, Rejected
from foveal.pipeline.stages.ingest import Ingest
from tests.samples import gap, picture

CLEAN = picture(1, (96, 64))
GREY = CLEAN.convert("L")


def saved(image, form, **options):
    file = io.BytesIO()
    (pillow_heif.from_pillow(image) if form == "HEIF" else image).save(file, format=form, **options)
    return file.getvalue()


def pixels(content):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "photo")
        path.write_bytes(content)
        return Ingest().from_file(path).pixels


def with_orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


def with_text(text):
    info = PngImagePlugin.PngInfo()
    info.add_text("history", text, zip=True)
    return info


SAME_PICTURE = {
    **{form: (saved(CLEAN, form), CLEAN) for form in ("PNG", "TIFF", "BMP")},
    "WebP": (saved(CLEAN, "WEBP", lossless=True), CLEAN),
    "palette GIF": (saved(CLEAN.quantize(), "GIF"), CLEAN.quantize()),
    "grey": (saved(GREY, "PNG"), GREY),
    "one bit": (saved(GREY.convert("1"), "PNG"), GREY.convert("1")),
    "16-bit PNG": (saved(Image.fromarray(np.asarray(GREY, np.uint16) * 257), "PNG"), GREY),
    "float TIFF": (saved(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
    "white as zero": (
        saved(Image.fromarray(~(np.asarray(GREY, np.uint16) * 257)), "TIFF", tiffinfo={262: 0}),
        GREY,
    ),
    "long history": (saved(CLEAN, "PNG", pnginfo=with_text("x" * 3_000_000)), CLEAN),
    "CMYK": (saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
    "opaque alpha": (saved(CLEAN.convert("RGBA"), "PNG"), CLEAN),
    "broken profile": (saved(CLEAN, "PNG", icc_profile=b"nonsense"), CLEAN),
    "broken EXIF": (saved(CLEAN, "PNG", exif=b"Exif\0\0nonsense"), CLEAN),
}


@pytest.mark.parametrize("kind", SAME_PICTURE)
def test_each_kind_of_file_gives_the_same_image(kind):
    content, expected = SAME_PICTURE[kind]
    np.testing.assert_array_equal(pixels(content), np.asarray(expected.convert("RGB")), strict=True)


@pytest.mark.parametrize(
    ("image", "form"), [(CLEAN, "JPEG"), (CLEAN.convert("CMYK"), "JPEG"), (CLEAN, "HEIF")]
)
def test_lossy_files_come_close(image, form):
    full_colour = {"subsampling": 0} if form == "JPEG" else {"chroma": 444}
    assert gap(pixels(saved(image, form, quality=100, **full_colour)), CLEAN).mean() < 2.5


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize(
    ("number", "stored"),
    [(2, np.fliplr), (3, lambda a: np.rot90(a, 2)), (6, np.rot90), (8, lambda a: np.rot90(a, -1))],
)
def test_orientation_is_applied_once(form, number, stored):
    content = saved(Image.fromarray(stored(np.asarray(CLEAN))), form, exif=with_orientation(number))
    np.testing.assert_array_equal(pixels(content), CLEAN)
    np.testing.assert_array_equal(
        Ingest().from_image(Image.open(io.BytesIO(content))).pixels, CLEAN
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_put_on_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert (pixels(saved(Image.new(mode, (4, 4)), "PNG", **options)) == 255).all()


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = (
        srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    )
    swapped = pixels(saved(CLEAN, "PNG", icc_profile=red_and_blue_swapped))
    assert gap(swapped[..., ::-1], CLEAN).max() <= 1
    np.testing.assert_array_equal(pixels(saved(CLEAN, "PNG", icc_profile=srgb)), CLEAN)


def test_a_photo_keeps_its_own_bytes_unless_it_is_reduced(tmp_path):
    path = tmp_path / "really a PNG.jpg"
    path.write_bytes(saved(CLEAN, "PNG"))
    assert Ingest().for_storing(path)[1] == ("png", path.read_bytes())
    picture(0, (1600, 1000)).save(path)
    photo, member = Ingest().for_storing(path)
    assert photo.pixels.shape == (500, 800, 3)
    np.testing.assert_array_equal(pixels(member.content), photo.pixels)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty file"),
        (b"<html>404</html>", "not a photo"),
        (saved(CLEAN, "EPS"), "not a photo"),
        (saved(CLEAN, "JPEG")[:-400], "truncated"),
        (saved(CLEAN, "PNG")[:-400], "truncated"),
        (saved(GREY.convert("F"), "TIFF"), "white is unknown"),
        (saved(GREY.convert("I"), "TIFF"), "white is unknown"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_rejected_with_its_reason(content, reason):
    with pytest.raises(Rejected, match=reason):
        pixels(content)


@pytest.mark.parametrize("form", ["HEIF", "AVIF"])
def test_a_turned_heic_or_avif_is_turned_once(form):
    content = saved(CLEAN.rotate(90, expand=True), form, exif=with_orientation(6).tobytes())
    assert gap(pixels(content), CLEAN).mean() < 8


def test_a_hosts_pillow_and_foveals_do_not_affect_each_other(tmp_path):
    wrong_count = b"Exif\0\0MM\0*\0\0\0\x08\0\x09\x01\x12"
    good = [content for content, _ in SAME_PICTURE.values()]
    good += [saved(CLEAN, form, exif=wrong_count) for form in ("JPEG", "WEBP", "HEIF")]
    cut = [saved(CLEAN, form)[:-200] for form in ("JPEG", "PNG", "HEIF")]
    for number, content in enumerate(good + cut):
        (tmp_path / f"{number:02}").write_bytes(content)
    script = """
import logging, warnings, numpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from PIL import Image, ImageFile, PngImagePlugin

Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = 100, True
warnings.simplefilter("error")
logging.basicConfig(level=logging.INFO)

def settings():
    limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, ImageFile.LOAD_TRUNCATED_IMAGES
    return repr((limits, Image.OPEN, warnings.filters, logging.getLogger("PIL").handlers))

Image.init()  # Pillow registers its own formats as they are first needed.
before = settings()
from foveal.pipeline.stages.ingest import Ingest, Rejected
from foveal.pipeline.photos.decoder_pool import DecoderPool

pool = DecoderPool()

def read(path):
    (photo,) = pool.map(Ingest().from_file, [str(path)])
    assert settings() == before
    return photo if isinstance(photo, Rejected) else photo.pixels.shape

print(*ThreadPoolExecutor(4).map(read, sorted(Path().iterdir())), sep="\\n")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr == ""
    assert done.stdout.splitlines() == ["(64, 96, 3)"] * len(good) + [Reason.BROKEN] * len(cut)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_phones_200_megapixels_fit_under_a_memory_cap_and_a_bomb_is_refused(tmp_path):
    Image.new("L", (16320, 12240), 99).save(tmp_path / "phone.jpg")
    for side in 25_000, 60_000:
        png = bytearray(saved(CLEAN, "PNG"))
        png[16:24] = struct.pack(">II", side, side)
        png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
        (tmp_path / f"{side}.png").write_bytes(png)
    script = """
import resource, psutil
from pathlib import Path
from foveal.pipeline.stages.ingest import Ingest, Rejected
from foveal.runtime.process import own_process
own_process()
cap = psutil.Process().memory_info().vms + 150 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sorted(Path().iterdir()):
    try:
        print(Ingest().from_file(path).pixels.shape)
    except Rejected as reason:
        print(reason)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["over 500 megapixels"] * 2 + ["(600, 800, 3)"]
    assert done.stderr == ""
