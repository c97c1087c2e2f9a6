from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from foveal.tools.score_files.keepers import Members
from foveal.tools.score_files.row import Score
from tests.tools.score_files.test_what_was_scored import taken

SIZE = 960, 720


def frame(subject=0, background=0, noise=2, centre=(380, 400), seed=0):
    """A patterned red ball before a finer grey pattern, each blurred by so many pixels."""

    def pattern(cell, colours, blur):
        cells = np.random.default_rng(0).integers(2, size=(SIZE[1] // cell, SIZE[0] // cell))
        pixels = np.array(colours, "u1")[cells.repeat(cell, 0).repeat(cell, 1)]
        return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(blur))

    ball = pattern(24, [(230, 60, 40), (110, 0, 0)], subject).crop((0, 0, 200, 200))
    ImageDraw.Draw(mask := Image.new("L", ball.size)).ellipse((0, 0, *ball.size), 255)
    image = pattern(4, [(90, 90, 90), (170, 170, 170)], background)
    image.paste(ball, (centre[0] - 100, centre[1] - 100), mask)
    grain = np.random.default_rng(seed).normal(0, noise, (*SIZE[::-1], 1))
    return Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype("u1"))


def burst(folder, *images):
    """Earlier frames have a higher `quality`."""
    rows = []
    for number, image in enumerate(images):
        image.save(path := folder / f"{number}.jpg", quality=92, exif=taken(number))
        rows.append(Score(str(path), 5, quality=70 - number))
    return rows, Members(rows, str)


@pytest.mark.parametrize(
    ("soft", "sharp"),
    [
        ({"subject": 3, "background": 3}, {}),
        ({"subject": 3}, {}),
        ({"subject": 3}, {"background": 5}),
        ({"subject": 3, "noise": 20}, {}),
        ({"subject": 3}, {"noise": 20}),
    ],
    ids=["blur", "missed-focus", "sharp-background", "noisy-blur", "noisy-and-sharp"],
)
def test_a_sharp_subject_beats_a_higher_quality(tmp_path, soft, sharp):
    rows, members = burst(tmp_path, frame(**soft), frame(**sharp, seed=1))
    assert (members.ranked(), members.why()) == (rows[::-1], "sharpness")


def test_quality_decides_among_frames_that_are_about_as_sharp(tmp_path):
    rows, members = burst(tmp_path, frame(0.4, 5), frame(6), frame(3), frame(noise=20, seed=1))
    assert (members.ranked(), members.why()) == ([rows[n] for n in (0, 3, 2, 1)], "quality")


def test_the_subject_is_followed_from_frame_to_frame(tmp_path):
    centres = (380, 400), (600, 300)
    _, members = burst(tmp_path, *(frame(centre=centre) for centre in centres))
    first, second = np.multiply(list(members.spots().values()), SIZE)
    assert abs(first - centres[0]).max() < 70
    assert second - first == pytest.approx((220, -100), abs=4)


def test_a_frame_that_cannot_be_read_leaves_the_others_to_be_measured(tmp_path):
    rows, members = burst(tmp_path, frame(), frame(3), frame(seed=1))
    Path(rows[0].path).unlink()
    assert [row for row in members.ranked() if row != rows[0]] == [rows[2], rows[1]]
    assert members.spots().keys() == set(rows)


def test_a_face_is_the_subject_even_at_the_side(tmp_path, reference_data):
    images = frame(), frame(3, seed=1)
    for image, blur in zip(images, (3, 0), strict=True):
        portrait = Image.open(reference_data / "oasis/images/87.jpg").resize((375, 300))
        image.paste(portrait.filter(ImageFilter.GaussianBlur(blur)), (585, 0))
    rows, members = burst(tmp_path, *images)
    assert members.best() == rows[1]
