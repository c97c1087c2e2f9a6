import io
import struct
import sys

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from foveal.pipeline.photos.decoding import Rejected, is_worth_retrying
from foveal.pipeline.stages.ingest import Ingest
from tests.pipeline.photos.test_decoding import CLEAN, GREY, pixels, saved, with_orientation
from tests.samples import gap, picture

SCENE = np.asarray(CLEAN)
# Linear sRGB to Display P3, and to BT.2020 as BT.2087 gives it.
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
PATCHES = np.array([[(240, 200, 60), (60, 110, 220), (128, 128, 128), (150, 60, 70)]])


def linear(srgb):
    return np.where(srgb > 10, ((srgb / 255 + 0.055) / 1.055) ** 2.4, srgb / 255 / 12.92)


def srgb_curve(light):
    return 1.055 * light ** (1 / 2.4) - 0.055


def pq_curve(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg_curve(light):
    shown = light * 203 / 1000
    scene = shown * (shown @ [0.2627, 0.6780, 0.0593])[..., None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def tagged(signal, form, primaries, transfer):
    """A file of 16x16 patches, with nclx tags and no ICC profile."""
    signal = signal.repeat(16, axis=0).repeat(16, axis=1)
    if form == "10-bit HEIF":
        deep = (signal * 65535).round().astype("<u2")
        file = io.BytesIO()
        heic = pillow_heif.from_bytes("RGB;16", deep.shape[1::-1], deep.tobytes())
        heic.save(file, quality=-1, chroma=444)
        content = file.getvalue()
    else:
        image = Image.fromarray((signal * 255).round().astype(np.uint8))
        content = saved(image, form, quality=100, chroma=444, subsampling="4:4:4")
    at = content.index(b"colrnclx") + 8
    return content[:at] + struct.pack(">HH", primaries, transfer) + content[at + 4 :]


SPACES = {
    "P3": (TO_P3, srgb_curve, 12, 13),
    "BT.2020": (TO_2020, srgb_curve, 9, 14),
    "PQ": (TO_2020, pq_curve, 9, 16),
    "HLG": (TO_2020, hlg_curve, 9, 18),
}


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize(("form", "levels"), [("10-bit HEIF", 3), ("HEIF", 8), ("AVIF", 8)])
def test_colour_tags_are_applied(space, form, levels):
    matrix, curve, *codes = SPACES[space]
    content = tagged(curve(linear(PATCHES) @ matrix.T), form, *codes)
    assert gap(pixels(content)[8:9, 8::16], PATCHES).max() <= levels


def test_highlights_are_compressed_and_midtones_are_left_alone():
    greys = np.array([0.05, 0.18, 0.5, 1, 2, 5])[None, :, None].repeat(3, axis=2)
    shown = pixels(tagged(pq_curve(greys), "10-bit HEIF", 9, 16))[8, 8::16, 1].astype(int)
    assert gap(shown[:3], [63, 118, 188]).max() <= 1
    assert 225 < shown[3] < shown[4] < shown[5] == 255


def test_a_version_1_member_keeps_the_pixels_that_its_views_were_made_from():
    content = tagged(srgb_curve(linear(PATCHES) @ TO_P3.T), "HEIF", 12, 13)
    untagged = pillow_heif.open_heif(content).to_pillow()
    np.testing.assert_array_equal(Ingest().from_stored(content).pixels, untagged)
    np.testing.assert_array_equal(Ingest().restore(content)[0].pixels, pixels(content))


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **{"photometric": "rgb", **options})
    return file.getvalue()


def twelve_bit(grey):
    first, second = (np.asarray(grey, int) * 4095 / 255).round().astype(int).reshape(-1, 2).T
    packed = np.stack([first >> 4, first << 4 | second >> 8, second], axis=1).astype(np.uint8)
    content = tiff(packed.reshape(grey.height, -1), photometric="minisblack")
    file = io.BytesIO(content)
    tags = tifffile.TiffFile(file).pages[0].tags
    tags["ImageWidth"].overwrite(grey.width)
    tags["BitsPerSample"].overwrite(12)
    return file.getvalue()


PLANES = {"planarconfig": "separate"}
DEEP_PLANES = SCENE.transpose(2, 0, 1).astype(np.uint16) * 257
FLOATS = SCENE.astype(np.float32) / 255
TIFFS = {
    "8-bit planes": (tiff(SCENE.transpose(2, 0, 1), **PLANES), SCENE),
    "16-bit planes": (tiff(DEEP_PLANES, **PLANES), SCENE),
    "big-endian tiled planes": (tiff(DEEP_PLANES, byteorder=">", tile=(48, 64), **PLANES), SCENE),
    "compressed planes": (tiff(DEEP_PLANES, compression="zlib", **PLANES), SCENE),
    "BigTIFF": (tiff(SCENE, bigtiff=True), SCENE),
    "float": (tiff(FLOATS), SCENE),
    "opaque float": (tiff(np.dstack([FLOATS, np.ones_like(GREY)]), compression="zlib"), SCENE),
    "turned float": (tiff(np.rot90(FLOATS), extratags=[(274, "H", 1, 6)]), SCENE),
    "12-bit grey": (twelve_bit(GREY), GREY.convert("RGB")),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_each_kind_of_tiff_gives_its_image(kind):
    content, expected = TIFFS[kind]
    np.testing.assert_array_equal(pixels(content), expected)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(FLOATS * 40), "white is unknown"),
        (tiff(FLOATS.astype(np.float16)), "TIFF with unsupported samples"),
        (tiff(FLOATS.transpose(2, 0, 1), **PLANES), "TIFF with unsupported samples"),
        (tiff(FLOATS)[:9000], "truncated"),
        (saved(CLEAN, "TIFF", compression="tiff_lzw")[:9000], "truncated"),
        (saved(CLEAN, "JPEG").replace(b"\xc0\0\x11\x08", b"\xc1\0\x11\x0c"), "12-bit"),
        (saved(CLEAN, "JPEG2000"), "JPEG 2000 is not supported"),
        (saved(CLEAN, "PPM"), "Netpbm is not supported"),
        (b"\xff\x0a" + bytes(99), "JPEG XL is not supported"),
        (b"8BPS\0\1" + bytes(99), "PSD is not supported"),
        (b"v/1\x01\2" + bytes(99), "OpenEXR is not supported"),
        (b"BMW owners' club newsletter", "not a photo"),
        (b"\0\0\0\x18ftypmp42" + bytes(99), "not a photo"),
    ],
    ids=range(13),
)
def test_what_is_not_read_gets_its_true_reason(content, reason):
    with pytest.raises(Rejected, match=reason):
        pixels(content)


SENSOR = picture(1, (1200, 900))
PREVIEW = picture(2, (960, 720))


def dng(preview, turn=1, sensor=SENSOR):
    """A mosaic behind a preview, which is an image or a JPEG's bytes, from an sRGB camera."""
    light = linear(np.asarray(sensor, float))
    mosaic = light[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = light[::2, ::2, 0], light[1::2, 1::2, 2]
    from_xyz = (32406, -15372, -4986, -9689, 18758, 415, 557, -2040, 10570)
    camera = [
        (271, "s", 0, "Maker"),
        (272, "s", 0, "Model"),
        (274, "H", 1, turn),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50721, "2i", 9, [part for value in from_xyz for part in (value, 10_000)]),
        (50728, "2I", 3, (1,) * 6),
    ]
    pattern = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "H", 1, 4095)]
    first = {"data": np.asarray(preview), "photometric": "rgb"}
    if isinstance(preview, bytes):
        width, height = Image.open(io.BytesIO(preview)).size
        first = {"data": iter([preview]), "shape": (height, width, 3), "dtype": np.uint8}
        first |= {"compression": "zlib", "photometric": "rgb", "rowsperstrip": height}
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(**first, subfiletype=1, subifds=1, extratags=camera, metadata=None)
        writer.write(
            (mosaic * 4095).round().astype(np.uint16), photometric=32803, extratags=pattern
        )
    if isinstance(preview, bytes):  # Without imagecodecs, tifffile will not write this tag.
        file.seek(0)
        tags = tifffile.TiffFile(file).pages[0].tags
        tags["Compression"].overwrite(7)
        tags["PhotometricInterpretation"].overwrite(6)
    return file.getvalue()


@pytest.mark.parametrize(
    ("preview", "turn", "expected"),
    [
        (PREVIEW.resize((160, 120)), 1, SENSOR),
        (PREVIEW.resize((160, 120)), 6, SENSOR.rotate(-90, expand=True)),
        (PREVIEW, 1, PREVIEW),
        (PREVIEW, 8, PREVIEW.rotate(90, expand=True)),
        (saved(PREVIEW, "JPEG"), 3, PREVIEW.rotate(180)),
        (saved(PREVIEW, "JPEG", exif=with_orientation(6)), 6, PREVIEW.rotate(-90, expand=True)),
        (saved(PREVIEW.rotate(-90, expand=True), "JPEG"), 6, PREVIEW.rotate(-90, expand=True)),
        (saved(PREVIEW, "JPEG")[:-9000], 1, SENSOR),
    ],
    ids=range(8),
)
def test_raw_gives_a_large_preview_or_else_a_development_upright(preview, turn, expected):
    assert gap(pixels(dng(preview, turn)), Ingest().from_image(expected).pixels).mean() < 4


def test_a_small_raw_file_is_stored_as_its_developed_pixels(tmp_path):
    content = dng(CLEAN, sensor=SENSOR.resize((640, 480)))
    (tmp_path / "photo").write_bytes(content)
    photo, member = Ingest().for_storing(tmp_path / "photo")
    assert photo.pixels.shape == (480, 640, 3)
    np.testing.assert_array_equal(
        Image.open(io.BytesIO(member.content), formats=["PNG"]), photo.pixels
    )
    assert Ingest().restore(content)[1] == member
    np.testing.assert_array_equal(Ingest().from_stored(content).pixels, CLEAN)


def test_a_raw_file_that_is_cut_short_never_gives_its_thumbnail():
    content = dng(CLEAN)
    for cut in (SCENE.size + 500, len(content) // 2):
        with pytest.raises(Rejected, match=r"damaged|corrupt"):
            pixels(content[:cut])


@pytest.mark.parametrize(
    ("content", "module", "extra"),
    [
        (saved(CLEAN, "HEIF"), "pillow_heif", "heic"),
        (dng(CLEAN, sensor=CLEAN), "rawpy", "raw"),
        (b"\0\0\0\x18ftypcrx " + bytes(99), "rawpy", "raw"),
        (b"FUJIFILMCCD-RAW " + bytes(99), "rawpy", "raw"),
    ],
    ids=range(4),
)
def test_a_missing_extra_is_named_and_retried_once_installed(content, module, extra, monkeypatch):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, module, None)
        with pytest.raises(Rejected, match=rf"pip install .foveal\[{extra}\]") as caught:
            pixels(content)
        assert not is_worth_retrying("reworded", caught.value.code)
    assert is_worth_retrying("reworded", caught.value.code)


def test_receipts_with_no_codes_are_retried_by_their_messages():
    assert is_worth_retrying("HEIC needs `pip install 'foveal[heic]'`")
    assert is_worth_retrying("camera raw needs `pip install 'foveal[raw]'`")
    assert is_worth_retrying("missing")
    assert is_worth_retrying("unreadable (Permission denied)")
    assert is_worth_retrying("too large for this machine's memory")
    assert is_worth_retrying("kills the worker that decodes it")
    assert not is_worth_retrying("truncated or corrupt")


def test_a_stored_raw_file_is_kept_whole_without_the_extra(monkeypatch):
    content = dng(CLEAN, sensor=CLEAN)
    monkeypatch.setitem(sys.modules, "rawpy", None)
    assert Ingest().restore(content)[1].content == content
