"""The reduced decode stays close to the full one, and stores and runs keep the one they have."""

import io
import re
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.photos.decoding import Reason, Rejected, open_image
from foveal.pipeline.photos.decoding.resample import resample
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.errors import FovealError
from foveal.train.builtin import NAMES
from foveal.train.checkpoints.builtin import load_builtin
from foveal.train.checkpoints.recipe_check import check_init, check_recipe
from tests.pipeline.photos.test_decoding import saved, with_orientation
from tests.pipeline.photos.test_decoding_formats import dng
from tests.samples import gap, picture

FULL, REDUCED = Ingest(), Ingest(decode="reduced")
LARGE = picture(0, (2803, 1901))  # Its last blocks are partial.
JPEG = saved(LARGE, "JPEG", quality=90)
OLD_RECIPE = {"ingest": {"working_size": 800}}


def resized(photo):
    return photo.image.resize((224, 224), Image.Resampling.LANCZOS)


def grainy(levels, size=(2801, 1803)):
    """Grey grain on a ground of these levels."""
    grain = np.random.default_rng(0).integers(-40, 41, (size[1], size[0], 1), np.int16)
    return Image.fromarray((grain + np.int16(levels)).clip(0, 255).astype(np.uint8))


def wide_gamut(image, form):
    """A file whose profile is sRGB's, with Display P3's primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = (0.5151, 0.2412, -0.001), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.784)
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(65536 * value) for value in xyz))
    return saved(image, form, icc_profile=bytes(profile))


def print_like():
    across, down = np.arange(2803) % 13 < 3, np.arange(1901)[:, None] % 17 < 9
    return Image.fromarray(~(across & down)).convert("L")


ORDINARY = {
    "odd size": lambda: JPEG,
    "turned": lambda: saved(LARGE, "JPEG", subsampling=1, exif=with_orientation(6)),
    "grey portrait": lambda: saved(picture(1, (1901, 2803)).convert("L"), "JPEG"),
    "panorama": lambda: saved(picture(2, (6403, 501)), "JPEG", progressive=True),
    "turned TIFF": lambda: saved(picture(1, (1700, 1100)), "TIFF", exif=with_orientation(8)),
    "wide gamut": lambda: wide_gamut(picture(3, (2803, 1901)), "JPEG"),
    "raw": lambda: dng(JPEG, turn=6),
}
HARSH = {
    "grain on black": lambda: saved(grainy((0, 0, 0)), "JPEG", quality=85),
    "grain on red": lambda: saved(grainy((250, 10, 10)), "JPEG", quality=75),
    "grain in a wide gamut": lambda: wide_gamut(grainy((220, 50, 40), (1601, 1100)), "TIFF"),
    "print": lambda: saved(print_like(), "JPEG"),
    "CMYK": lambda: saved(LARGE.convert("CMYK"), "JPEG"),
    "transparent": lambda: saved(picture(1, (1700, 200)).convert("RGBA").rotate(3), "PNG"),
    "a line": lambda: saved(picture(1, (4000, 3)), "JPEG"),
}


@pytest.mark.parametrize("kind", ORDINARY | HARSH)
def test_resized_is_within_half_a_level_of_a_full_decode(kind):
    content = (ORDINARY | HARSH)[kind]()
    quick, full = REDUCED.from_file(content), FULL.from_file(content)
    assert quick.pixels.shape == full.pixels.shape
    assert gap(resized(quick), resized(full)).mean() < 0.5
    assert quick.digest != full.digest or kind in HARSH


def test_camera_files_take_the_quick_way_and_stay_close(reference_data):
    files = sorted((reference_data / "camera").glob("*.jpg"))
    assert files
    for file in files:
        with file.open("rb") as opened:
            draft = open_image(opened, 800, draft=True)
        quick, full = REDUCED.from_file(file), FULL.from_file(file)
        assert max(draft.size) < 2800 and quick.digest == REDUCED.from_image(draft).digest
        assert 0 < gap(resized(quick), resized(full)).mean() < 0.3


@pytest.mark.parametrize("size", [(800, 600), (1599, 1200)])
def test_a_photo_under_twice_the_working_size_is_the_same_either_way(size):
    content = saved(picture(0, size), "JPEG", exif=with_orientation(6))
    assert REDUCED.from_file(content).digest == FULL.from_file(content).digest


def test_resampling_agrees_with_pillow_on_a_part_of_an_image():
    image = picture(1, (601, 403))
    expected = image.resize((240, 161), Image.Resampling.LANCZOS, (0, 0, 600.25, 402.5))
    assert gap(resample(np.asarray(image), (240, 161), (600.25, 402.5)), expected).mean() < 0.25


def test_a_draft_finds_damage_and_needs_no_end_marker():
    middle = len(JPEG) // 2
    for damaged in JPEG[:-30], JPEG[:middle] + bytes(2000) + JPEG[middle + 2000 :]:
        with pytest.raises(Rejected, match=Reason.BROKEN):
            REDUCED.from_file(damaged)
    digests = {REDUCED.from_file(JPEG[:-2] + end).digest for end in (b"\xff\xd9", b"", bytes(2000))}
    assert len(digests) == 1


@pytest.fixture
def build(tmp_path):
    (tmp_path / "photos").mkdir()

    def build(files, **ingest):
        for name, content in files.items():
            (tmp_path / "photos" / name).write_bytes(content)
        source, settings = DatasetSpec("folder", tmp_path / "photos"), {"ingest": ingest}
        return build_shards(source, tmp_path / "out", views=["resized"], settings=settings)

    return build


def test_a_new_store_is_reduced_and_holds_what_scoring_sees(build):
    store = build({"a.jpg": JPEG})
    (sample,) = store.samples(["photo"])
    photo = REDUCED.from_file(JPEG)
    assert store.reader([]).digests == [photo.digest]
    np.testing.assert_array_equal(Image.open(io.BytesIO(sample["photo"])), photo.pixels)


def test_a_store_keeps_its_full_decode_when_photos_are_added(build):
    assert build({"a.jpg": JPEG}, decode="full").manifest.recipe.parameters_for(["photo"]) == (
        OLD_RECIPE
    )
    other = saved(picture(1, (1700, 1100)), "JPEG")
    digests = build({"b.jpg": other}).reader([]).digests
    assert digests == [FULL.from_file(content).digest for content in (JPEG, other)]


@pytest.mark.parametrize("check", [check_init, lambda r, s: check_recipe(r, ["resized"], s)])
def test_an_old_run_is_refused_only_for_large_photos_and_the_advice_works(build, check):
    check(OLD_RECIPE, build({"small.jpg": saved(picture(1, (1024, 768)), "JPEG")}))
    with pytest.raises(FovealError, match="build-shards command again") as error:
        check(OLD_RECIPE, build({"large.jpg": JPEG}))
    ((name, value),) = re.findall(r"--set=ingest\.(\w+)=(\w+)", str(error.value))
    store = build({}, **{name: value})
    check(OLD_RECIPE, store)
    assert FULL.from_file(JPEG).digest in store.reader([]).digests


@pytest.mark.parametrize("name", NAMES)
def test_the_built_in_models_use_the_reduced_decode(name):
    assert Ingest(**load_builtin(name).card.recipe["ingest"]) == REDUCED
