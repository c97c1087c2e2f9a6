import base64
import html
import io
import re
import shlex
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
from foveal.tools.preview import gallery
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


def jpegs(page):
    return list(map(base64.b64decode, re.findall('base64,(.*?)"', page)))


@given(
    st.lists(
        st.tuples(st.integers(-300, 300), st.none() | st.integers(0, 9)), min_size=1, max_size=200
    ),
    st.sampled_from([1, 10, 1000, 10000]),
    st.integers(1, 60),
)
def test_each_threshold_counts_what_it_keeps_and_every_photo_is_accounted_for(rows, unit, room):
    scores = [Score(str(n), value / unit, group=group) for n, (value, group) in enumerate(rows)]
    ranking = Ranking(scores, room)
    for band in ranking.bands:
        kept = [score for score in scores if score.score >= float(f"{band.threshold:f}")]
        groups = {score.path if score.group is None else score.group for score in kept}
        assert (band.keeps, band.keeps_groups) == (len(kept), len(groups))
    assert ranking.bands[-1].keeps == len(scores) and ranking.bands[0].photos
    items = [item for band in ranking.bands for item in band.with_gaps()]
    shown = [score for item in items if not isinstance(item, int) for score in item.shown]
    assert shown[0].score == max(score.score for score in scores)
    assert len(shown) == len(scores) if len(scores) <= room else len(shown) <= room
    assert len(shown) + sum(item for item in items if isinstance(item, int)) == len(scores)


def test_photos_are_ranked_with_their_groups_and_the_best_is_by_quality(photos):
    rows = ["library/0.jpg,3,90,7", "library/1.jpg,5,,", "library/2.jpg,6,10,7", "library/3.jpg,,,"]
    page = page_of(rows, header="path,score,quality,group")
    assert names(page) == ["2.jpg", "0.jpg", "1.jpg"]
    assert re.findall("group 7[^<]*", page) == ["group 7", "group 7 · best of 2"]
    assert "Left out 1 photo that could not be scored" in page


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
    assert b"secret" not in jpeg and Image.open(io.BytesIO(jpeg)).size == (128, 256)
    assert names(page) == ["0.jpg", "gone.jpg"] and "library" not in page
    assert "no thumbnail for 1 photo" in page and ">missing<" in page


@pytest.mark.parametrize(("thumbnails", "size"), [([], (256, 192)), ([240], (240, 180))])
def test_a_heic_gives_its_own_small_copy_if_it_has_one(photos, thumbnails, size):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(picture(0, (320, 240))).save("a.heic", thumbnails=thumbnails)
    assert Image.open(io.BytesIO(*jpegs(page_of(["a.heic,5"])))).size == size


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


def test_the_command_under_a_threshold_selects_as_many_photos_as_it_says(photos):
    Path("my scores.csv").write_text(
        "path,score\n" + "".join(f"library/{n}.jpg,{0.1 * n:.1f}\n" for n in (0, 1, 2, 3, 3))
    )
    preview(Path("my scores.csv").absolute())
    cuts = re.findall(r"keeps <b>(\d).*?<code>(.*?)<", Path("preview.html").read_text(), re.S)
    assert [count for count, _ in cuts] == ["1", "2", "3", "4"]
    words = shlex.split(html.unescape(cuts[1][1]))
    assert CliRunner().invoke(cli.main, words[1:]).exit_code == 0
    assert sorted(path.name for path in Path("selected").rglob("*.jpg")) == ["2.jpg", "3.jpg"]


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
