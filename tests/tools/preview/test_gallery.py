import base64
import html
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from foveal.tools import cli
from foveal.tools.preview import gallery, thumbnails
from foveal.tools.preview.ranking import Ranking
from foveal.tools.score_files.row import Score
from tests.samples import picture
from tests.shards.containers.files import write_tar


def preview(*words, ok=True):
    result = CliRunner().invoke(cli.main, ["preview", *map(str, words)], catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.stderr
    return result


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("library").mkdir()
    for number in range(4):
        picture(number, (64, 48)).save(f"library/{number}.jpg")


def page_of(rows, *words, header="path,score"):
    Path("scores.csv").write_text("\n".join([header, *rows]) + "\n")
    preview("scores.csv", "--overwrite", *words)
    return Path("preview.html").read_text()


def names(page):
    return list(map(html.unescape, re.findall('class="name">(.*?)<', page)))


def decoded(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def jpegs(page):
    return list(map(base64.b64decode, re.findall('src="data:image/jpeg;base64,(.*?)"', page)))


def entries(page):
    return json.loads(re.search('application/json">(.*?)</script>', page)[1])["ranking"]


@given(
    st.lists(
        st.tuples(st.integers(-300, 300), st.none() | st.integers(0, 9)), min_size=1, max_size=200
    ),
    st.sampled_from([1, 10, 1000, 10000]),
    st.integers(1, 60),
)
def test_groups_are_shown_whole_and_every_photo_is_accounted_for(rows, unit, room):
    scores = [Score(str(n), value / unit, group=group) for n, (value, group) in enumerate(rows)]
    ranking = Ranking(scores, room)
    shown = [score for group in ranking.shown for score in group.photos]
    assert len(shown) == len(scores) if len(scores) <= room else len(shown) <= room
    groups = {score.group for score in shown} - {None}
    assert {score for score in scores if score.group in groups} <= set(shown)
    assert len(shown) + sum(n for n in ranking.with_gaps() if isinstance(n, int)) == len(scores)
    order = list(ranking.in_order())
    assert len(order) <= 2 * len(shown) + len(ranking.bands)
    for lowest in (float(f"{band.threshold:f}") for band in ranking.bands):
        counted = sum(getattr(entry, "photos", 1) for entry in order if entry.score >= lowest)
        assert counted == sum(score.score >= lowest for score in scores)
    assert counted == len(scores) and ranking.bands[0].photos


def test_photos_are_ranked_with_their_groups_and_the_best_says_why(photos):
    rows = ["library/0.jpg,3,90,7", "library/1.jpg,5.4999,,", "library/2.jpg,6,10,7"]
    page = page_of(rows, header="path,score,quality,group")
    assert names(page) == ["2.jpg", "0.jpg", "1.jpg"]
    assert re.findall('class="predicted">(.*?)<', page) == ["6.00", "3.00", "5.49"]
    assert re.findall(r"(\d.jpg)</span>[^/]*/button>\s*<small.*best: (.*?)<", page) == [
        ("0.jpg", "highest quality")
    ]
    assert page.count(">64×48<") == 3  # noqa: RUF001


def test_photos_with_no_score_are_named_whether_or_not_they_have_a_row(photos):
    Path("library/notes.txt").write_text("words")
    page = page_of(["library/0.jpg,5", "library/1.jpg,4", "library/3.jpg,"])
    assert "Left out 2 photos with no score: 3.jpg, 2.jpg." in page


def test_a_group_gets_crops_at_full_resolution_in_a_page_of_bounded_size(photos, monkeypatch):
    stripes = np.tile(np.uint8([0, 0, 255, 255]), (1200, 450))
    for number in 0, 1:
        Image.fromarray(stripes).save(f"library/{number}.jpg", quality=95)
    picture(2, (1800, 1200)).save("library/2.jpg")
    rows, header = (
        ["library/0.jpg,5,g", "library/1.jpg,4,g", "library/2.jpg,3,"],
        "path,score,group",
    )
    first, second, lone = entries(page := page_of(rows, header=header))
    for crop in decoded(first["crop"]), decoded(second["crop"]):
        edges = np.diff(np.asarray(crop.convert("L"))[0] > 127).sum()
        assert crop.size == (512, 512) and edges in (255, 256)
    assert lone["crop"] is None and decoded(lone["large"]).size == (1600, 1067)
    monkeypatch.setattr(thumbnails, "PAGE_BYTES", room := 200_000)
    small = page_of(rows, header=header)
    assert sum(map(len, re.findall('data:image.*?"', small))) <= room < len(page) / 2
    assert 256 < decoded(entries(small)[2]["large"]).width < 1600


def test_photos_with_no_folder_in_common_get_short_names_that_tell_them_apart():
    paths = ["/home/me/a.jpg", "/home/me/b.jpg", "/mnt/card/a.jpg", "here/c.jpg"]
    saved = map(gallery.Names(paths).saved, map(Score, paths))
    assert list(saved) == ["me/a.jpg", "b.jpg", "card/a.jpg", "here/c.jpg"]


def test_a_large_library_shows_its_whole_range_and_says_what_it_leaves_out(photos):
    scores = np.random.default_rng(0).normal(5, 1, 10_000).round(2)
    for number in range(4, len(scores)):
        Path(f"library/{number}.jpg").hardlink_to(f"library/{number % 4}.jpg")
    page = page_of([f"library/{n}.jpg,{s}" for n, s in enumerate(scores)], "--thumbnails=60")
    shown = list(map(float, re.findall('class="predicted">(.*?)<', page)))
    assert len(jpegs(page)) == 60 and "shows 60 of 10,000 photos" in page
    assert shown[:15] == sorted(scores, reverse=True)[:15] and shown[-1] == scores.min()
    assert np.abs(np.diff(shown)).max() < 1


def test_thumbnails_are_upright_and_the_page_holds_nothing_private(photos):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "secret"
    picture(0, (1600, 800)).save("library/0.jpg", exif=exif, comment="secret", xmp=b"secret")
    page = page_of([f"{Path.cwd()}/library/{name},5" for name in ("0.jpg", "gone.jpg")])
    (jpeg,) = jpegs(page)
    assert not {"exif", "comment", "xmp"} & set(decoded(entries(page)[0]["large"]).info)
    assert b"secret" not in jpeg and Image.open(io.BytesIO(jpeg)).size == (128, 256)
    assert names(page) == ["0.jpg", "gone.jpg"] and str(Path.cwd()) not in page
    assert "no thumbnail for 1 photo" in page and ">missing<" in page


def test_a_heic_is_enlarged_from_the_photo_and_not_from_its_small_copy(photos):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(picture(0, (320, 240))).save("a.heic", thumbnails=[240])
    assert decoded(entries(page_of(["a.heic,5"]))[0]["large"]).size == (320, 240)


def test_samples_come_from_the_first_tars_and_a_lost_tar_is_reported(photos, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_SAMPLES_TO_READ", 3)
    members = {f"{key}.jpg": Path(f"library/{key}.jpg").read_bytes() for key in (0, 1)}
    for name in "a.tar", "c.tar":
        write_tar(Path(name), members.items())
    rows = ["a.tar,0,2", "a.tar,1,4", "b.tar,0,3", "c.tar,0,5"]
    page = page_of(rows, header="path,key,score")
    assert names(page) == ["a.tar: 1", "b.tar: 0", "a.tar: 0"]
    assert "first 2 of 3 tars" in page and ">unreadable<" in page
    for jpeg, key in zip(jpegs(page), (1, 0), strict=True):
        pair = (np.asarray(Image.open(f), float) for f in (io.BytesIO(jpeg), f"library/{key}.jpg"))
        assert np.abs(np.subtract(*pair)).mean() < 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("scores.csv --out library/0.jpg --overwrite", "would replace the input"),
        ("scores.csv --out scores.csv --overwrite", "would replace the input"),
        ("scores.csv --run builtin", "--run is for photos"),
        ("typo.csv", "There is no file typo.csv"),
        ("empty.csv", "holds no score"),
        ("data.tar", "foveal score data.tar --out scores.csv"),
    ],
)
def test_wrong_input_is_refused(photos, words, message):
    Path("scores.csv").write_text("path,score\nlibrary/0.jpg,5\n")
    Path("empty.csv").write_text("path,score\n")
    write_tar(Path("data.tar"), [("a.txt", b"a")])
    assert message in preview(*words.split(), ok=False).stderr


def test_a_page_of_saved_scores_imports_no_torch():
    script = "import sys, foveal.tools.preview.score_files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
