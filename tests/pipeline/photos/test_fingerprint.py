import io
import shutil
import subprocess

import pytest
from PIL import Image, ImageCms

from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.pipeline.stages.ingest import Ingest
from tests.pipeline.photos.test_decoding_formats import SENSOR, dng
from tests.scenery import landscape

FORMS = ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "GIF", "BMP"]
PHOTO = landscape(0, (96, 64))


def saved(image, form, turn=1, **options):
    exif = Image.Exif()
    exif.update({0x0112: turn} if turn > 1 else {})
    image.save(file := io.BytesIO(), form, exif=exif, **options)
    return file.getvalue()


def mark(content):
    return fingerprint(io.BytesIO(content))


@pytest.mark.parametrize("form", FORMS)
def test_a_retouch_changes_it(form):
    painted = PHOTO.copy()
    painted.paste("black", (40, 30, 44, 34))
    assert mark(saved(PHOTO, form)) == mark(saved(PHOTO, form)) != mark(saved(painted, form))
    assert mark(saved(PHOTO, form)).isalpha()


@pytest.mark.parametrize("form", FORMS[:5])
def test_another_orientation_or_profile_changes_it_and_the_size_is_upright(form):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    files = saved(PHOTO, form), saved(PHOTO, form, 6), saved(PHOTO, form, icc_profile=profile)
    assert len(set(map(mark, files))) == 3
    assert Ingest().from_file(files[1]).original_size == (64, 96)


@pytest.mark.parametrize("decode", ["reduced", "full"])
def test_the_size_is_the_originals_however_it_is_decoded(decode):
    large = saved(PHOTO.resize((2001, 1400)), "JPEG", 8)
    assert Ingest(224, decode).from_file(large).original_size == (1400, 2001)


def test_a_raw_file_is_known_by_its_sensor_and_orientation():
    files = dng(PHOTO), dng(PHOTO, turn=6), dng(PHOTO, sensor=SENSOR.point(lambda v: v // 2))
    assert len(set(map(mark, files))) == 3
    assert Ingest(224).from_file(files[1]).original_size == SENSOR.size[::-1]


@pytest.mark.skipif(not shutil.which("exiftool"), reason="needs ExifTool")
def test_a_rating_in_the_file_leaves_it(tmp_path):
    files = {f"a.{form}": saved(PHOTO, form, 6) for form in FORMS[:-1]}
    files |= {f"bare.{form}": saved(PHOTO, form) for form in FORMS[:-1]} | {"a.dng": dng(PHOTO)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    tags = "-XMP:Rating=4", "-EXIF:Rating=4", "-Subject=sea"
    subprocess.run(["exiftool", "-m", "-overwrite_original", *tags, tmp_path], check=True)
    for name, content in files.items():
        rated = (tmp_path / name).read_bytes()
        assert rated != content and mark(rated) == mark(content), name


def test_a_comment_or_a_trailer_leaves_it():
    assert mark(saved(PHOTO, "JPEG", comment="sea") + b"trailer") == mark(saved(PHOTO, "JPEG"))


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_cut_short_has_another(form):
    whole = saved(PHOTO, form)
    for length in 0, 5, 30, len(whole) // 2:
        assert mark(whole[:length]) != mark(whole)
