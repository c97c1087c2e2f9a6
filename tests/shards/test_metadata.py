import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from foveal.pipeline.stages.ingest import Ingest
from foveal.shards.codec import Member
from foveal.shards.private_metadata import strip_metadata
from tests.pipeline.photos.test_decoding import saved
from tests.samples import picture

PHOTO = picture(2, (96, 64))
SECRET = b"Jo Private"
XMP = b'<x tiff:Orientation="6" dc:creator="Jo Private"/>'
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PROFILE = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


def tagged(form, image=PHOTO, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Artist] = SECRET.decode()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: SECRET.decode()}
    return saved(image, form, exif=exif.tobytes(), icc_profile=PROFILE, **options)


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def with_segment(content, before, marker, body):
    at = content.rindex(before)
    return content[:at] + segment(marker, body) + content[at:]


def png_with_text():
    info = PngImagePlugin.PngInfo()
    info.add_text("Author", SECRET.decode())
    info.add_itxt("XML:com.adobe.xmp", XMP.decode())
    info.add(b"prVt", SECRET, after_idat=True)
    return saved(PHOTO.quantize(), "PNG", pnginfo=info, transparency=3)


JPEG = tagged("JPEG", comment=SECRET, xmp=XMP)
REWRITTEN = {
    "JPEG": JPEG,
    "orientation in XMP": saved(PHOTO, "JPEG", xmp=XMP),
    "CMYK": tagged("JPEG", PHOTO.convert("CMYK")),
    "RGB coding": tagged("JPEG", keep_rgb=True),
    "restart markers": tagged("JPEG", restart_marker_blocks=2),
    "IPTC": with_segment(JPEG, b"\xff\xc0", 0xED, b"Photoshop 3.0\0" + SECRET),
    "JFIF thumbnail": with_segment(JPEG, b"\xff\xc0", 0xE0, JPEG[6:18] + b"\4\1" + SECRET + b".."),
    "between scans": with_segment(tagged("JPEG", progressive=True), b"\xff\xda", 0xFE, SECRET),
    "motion photo": JPEG + b"\0\0\0\x18ftypmp42" + SECRET + b"\xff\xd9",
    "MPO": tagged("MPO", save_all=True, append_images=[PHOTO.rotate(9)]),
    "PNG": tagged("PNG") + SECRET,
    "PNG text": png_with_text(),
    "animated PNG": tagged("PNG", save_all=True, append_images=[PHOTO.rotate(9)]),
    "WebP": tagged("WEBP", xmp=XMP) + SECRET,
    "transparent WebP": tagged("WEBP", PHOTO.convert("RGBA").rotate(9)),
}
AS_PIXELS = {
    "TIFF": saved(PHOTO, "TIFF", icc_profile=PROFILE, tiffinfo={274: 6, 315: SECRET.decode()}),
    "AVIF": tagged("AVIF"),
    "GIF": saved(PHOTO, "GIF", comment=SECRET),
    "animated WebP": tagged("WEBP", save_all=True, append_images=[PHOTO.rotate(9)]),
}


@pytest.mark.parametrize("kind", [*REWRITTEN, *AS_PIXELS])
def test_a_small_photo_is_stored_with_its_pixels_and_without_its_tags(kind, tmp_path):
    content = (REWRITTEN | AS_PIXELS)[kind]
    assert SECRET in content
    (tmp_path / "photo").write_bytes(content)
    photo, member = Ingest().for_storing(tmp_path / "photo")
    assert SECRET not in member.content
    assert getattr(Image.open(io.BytesIO(member.content)), "n_frames", 1) == 1
    assert Ingest().from_stored(member.content).digest == photo.digest
    assert Ingest().from_stored(content).digest == photo.digest
    assert Ingest().restore(content)[1] == member
    assert strip_metadata(member) == member
    assert (strip_metadata(Member("x", content)) is None) == (kind in AS_PIXELS)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_a_file_without_metadata_keeps_its_bytes(form):
    member = Member("x", saved(PHOTO, form))
    assert strip_metadata(member) == member


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WebP"])
def test_a_file_cut_in_its_header_is_not_rewritten(kind):
    assert strip_metadata(Member("x", REWRITTEN[kind][:60])) is None


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_restoring_never_reduces_the_stored_pixels(form):
    large = picture(3, (600, 400))
    photo, member = Ingest(working_size=300).restore(saved(large, form))
    assert photo.pixels.shape == (200, 300, 3)
    np.testing.assert_array_equal(Ingest().from_stored(member.content).pixels, large)
