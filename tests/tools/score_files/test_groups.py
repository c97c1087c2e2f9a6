import io
import struct
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from foveal.pipeline.metadata.capture import read_capture
from foveal.tools.score_files.groups import find_groups
from foveal.tools.score_files.likeness import signature_and_thumbnail
from foveal.tools.score_files.row import Score
from tests.samples import scenes
from tests.scenery import landscape

NOON = datetime(2024, 5, 4, 12)


def exif(second, camera="R5", exposure=()):
    tags = Image.Exif()
    tags[Tag.Model] = camera
    time = NOON + timedelta(seconds=second)
    tags[IFD.Exif] = {Tag.DateTimeOriginal: f"{time:%Y:%m:%d %H:%M:%S}", **dict(exposure)}
    return tags.tobytes()


def frame(scene, shift=0.0):
    """A scene, as a camera that has turned by this share of its width sees it."""
    image = scenes()[scene]
    left = shift * 0.7 * image.width
    return image.resize((160, 120), box=(left, 0, left + 0.7 * image.width, image.height))


@pytest.fixture
def shot(tmp_path):
    def save(name, image, second=None, camera="R5", exposure=()):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        image.save(path, "JPEG", exif=b"" if second is None else exif(second, camera, exposure))
        return Score(
            str(path),
            5.0,
            signature=signature_and_thumbnail(np.asarray(Image.open(path).convert("RGB"))),
        )

    return save


def groups(*scores):
    return find_groups(scores).numbers.tolist()


def test_copies_share_a_group_and_flat_or_unreadable_photos_share_none(shot):
    flat = Image.new("RGB", (50, 50), "red")
    assert groups(
        shot("a.jpg", frame(0), 0),
        Score("broken.jpg", error="empty file"),
        shot("b.jpg", frame(1)),
        shot("small.jpg", frame(0).reduce(2)),
        shot("again.jpg", frame(1)),
        shot("red.jpg", flat),
        shot("grey.jpg", flat.convert("L")),
    ) == [1, 0, 2, 1, 2, 3, 4]
    assert groups() == []


def test_the_groups_of_two_runs_have_different_names(shot):
    one, other = (find_groups([shot(f"{n}/a.jpg", frame(n))]) for n in (0, 1))
    assert one[0] != other[0]
    assert one[0] == find_groups([shot("0/a.jpg", frame(0))])[0]


def test_two_horizons_are_not_copies(shot):
    sky = np.linspace(250, 30, 120)[:, None, None]
    views = [Image.fromarray((sky + np.asarray(frame(n)) // 50).astype(np.uint8)) for n in (0, 1)]
    assert groups(shot("a.jpg", views[0]), shot("b.jpg", views[1])) == [1, 2]


def test_a_raw_file_joins_its_twin_but_not_a_namesake(shot):
    assert groups(
        shot("1.NEF", frame(0)),
        shot("1.jpg", frame(0, 0.4)),
        shot("raw/2.CR2", frame(1), 100),
        shot("jpg/2.jpg", frame(1, 0.4), 100),
        shot("3.NEF", frame(2), 200),
        shot("3.jpg", frame(3), 9000),
        shot("cat.jpg", frame(2).rotate(180)),
        shot("cat.png", frame(3).rotate(180)),
    ) == [1, 1, 2, 2, 3, 4, 5, 6]


def test_a_burst_needs_one_camera_a_short_gap_and_a_like_picture(shot):
    assert groups(
        shot("1.jpg", frame(0), 0),
        shot("2.jpg", frame(1), 1),
        shot("3.jpg", frame(0, 0.09), 1),
        shot("4.jpg", frame(0, 0.06), 2),
        shot("5.jpg", frame(0, 0.12), 60),
        shot("6.jpg", frame(1, 0.09), 1, camera="Z6"),
    ) == [1, 2, 1, 1, 3, 4]


@pytest.mark.parametrize(("interval", "most_in_a_group"), [(1, 10), (30, 1), (None, 20)])
def test_a_time_lapse_does_not_chain(shot, interval, most_in_a_group):
    frames = [
        shot(f"{n}.jpg", frame(1, n * (0.002 if interval else 0.005)), interval and n * interval)
        for n in range(60)
    ]
    assert np.bincount(groups(*frames)).max() <= most_in_a_group


def on_backdrop(subject, backdrop, left=120):
    photo = backdrop.copy()
    photo.paste(subject.resize((90, 80)), (left, 80))
    return photo


@pytest.mark.parametrize("backdrop", [landscape(0, (320, 240)), Image.new("RGB", (320, 240))])
@pytest.mark.parametrize("interval", [None, 4])
def test_products_on_one_backdrop_stay_apart_and_their_copies_do_not(shot, backdrop, interval):
    photos = [on_backdrop(scene, backdrop) for scene in scenes()]
    shots = [shot(f"{n}.jpg", photo, interval and n * interval) for n, photo in enumerate(photos)]
    assert groups(*shots, shot("small.jpg", photos[2].reduce(2))) == [1, 2, 3, 4, 3]


@pytest.mark.parametrize("scene", range(3))
def test_with_no_time_a_small_subject_decides_and_a_watermark_does_not(shot, scene):
    photos = [landscape(0, (320, 240)) for _ in range(2)]
    for photo, subject in zip(photos, scenes()[scene:], strict=False):
        photo.paste(subject.resize((40, 30)), (130, 100))
    ImageDraw.Draw(marked := photos[0].copy()).text((210, 215), "(c) Studio", "white", font_size=13)
    assert groups(*(shot(f"{n}.jpg", p) for n, p in enumerate([*photos, marked]))) == [1, 2, 1]


@pytest.mark.parametrize("interval", [None, 1])
def test_a_product_in_another_colour_stays_apart(shot, interval):
    photos = [Image.new("RGB", (320, 240), "white") for _ in range(2)]
    for photo, colour in zip(photos, [(128, 118, 120), (118, 124, 120)], strict=True):
        photo.paste(colour, (100, 60, 220, 180))
    shots = [shot(f"{n}.jpg", photo, interval and n * interval) for n, photo in enumerate(photos)]
    assert groups(*shots) == [1, 2]


def test_colour_variants_stay_apart_even_under_one_name(shot):
    photo = frame(0)
    assert groups(
        shot("a.jpg", photo),
        shot("a.jpeg", photo.convert("L")),
        shot("blue.jpg", Image.merge("RGB", photo.split()[::-1])),
        shot("lighter.jpg", ImageEnhance.Brightness(photo).enhance(1.1)),
        shot("dark.jpg", ImageEnhance.Brightness(photo).enhance(0.5)),
        shot("mirrored.jpg", ImageOps.mirror(photo)),
    ) == [1, 2, 3, 1, 4, 5]


@pytest.mark.parametrize(
    ("exposures", "expected"),
    [
        ([{Tag.ExposureBiasValue: stops} for stops in (0.0, -0.3, 0.3)], [1, 2, 3]),
        ([{Tag.ExposureTime: time} for time in (0.01, 0.02, 0.04)], [1, 2, 3]),
        ([{Tag.ExposureTime: t, Tag.ExposureMode: 2} for t in (0.01, 0.0125, 0.008)], [1, 2, 3]),
        ([{Tag.ExposureTime: time} for time in (0.01, 0.0125, 0.008)], [1, 1, 1]),
        ([{Tag.ExposureTime: 0.01 / n, Tag.ISOSpeedRatings: 100 * n} for n in (1, 2, 4)], [1] * 3),
    ],
)
def test_a_bracket_stays_apart_and_a_metered_burst_does_not(shot, exposures, expected):
    frames = [shot(f"{n}.jpg", frame(1, n / 200), 0, exposure=e) for n, e in enumerate(exposures)]
    assert groups(*frames) == expected


def test_a_panorama_keeps_every_frame(shot):
    frames = [shot(f"{n}.jpg", frame(1, n * 0.08), n) for n in range(5)]
    assert groups(*frames) == [1, 2, 3, 4, 5]


def test_a_burst_may_have_a_moving_subject(shot):
    photos = [on_backdrop(scenes()[0], landscape(0, (320, 240)), 100 + 8 * n) for n in range(3)]
    assert groups(*(shot(f"{n}.jpg", p, n) for n, p in enumerate(photos))) == [1, 1, 1]


def test_samples_of_one_tar_are_not_a_pair(shot):
    signatures = [shot(f"{n}.jpg", frame(n % 2)).signature for n in range(3)]
    scores = [Score("a.dng", 5.0, key=str(n), signature=s) for n, s in enumerate(signatures)]
    assert groups(*scores) == [1, 2, 1]


def canon_cr3():
    camera, time = Image.Exif(), Image.Exif()
    camera[Tag.Model], time[Tag.DateTimeOriginal] = "R5", "2024:05:04 12:00:07"
    boxes = [b"ftypcrx ", b"CMT1" + camera.tobytes()[6:], b"CMT2" + time.tobytes()[6:]]
    return b"".join(struct.pack(">I", len(box) + 4) + box for box in boxes)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "ORF", "CR3"])
def test_the_capture_is_read_from_each_format(tmp_path, form):
    file = io.BytesIO()
    if form in ("ORF", "CR3"):
        file.write(canon_cr3() if form == "CR3" else b"MMOR" + exif(7)[10:])
    else:
        noise = np.random.default_rng(0).integers(256, size=(250, 250, 3), dtype=np.uint8)
        Image.fromarray(noise).save(file, form, exif=exif(7), lossless=True, speed=10)
    (tmp_path / "photo").write_bytes(file.getvalue())
    assert read_capture(str(tmp_path / "photo"))[:2] == ("R5", 1714824007)


def test_a_damaged_or_unset_capture_time_is_none(tmp_path):
    whole = exif(7)[6:]
    unset = whole.replace(b"2024:05:04 12:00:07", b"0000:00:00 00:00:00")
    for content in unset, *(whole[:n] for n in range(len(whole) - 2)):
        (tmp_path / "photo").write_bytes(content)
        assert read_capture(str(tmp_path / "photo")) is None
