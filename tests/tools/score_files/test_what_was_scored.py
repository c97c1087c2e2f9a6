"""`select`, `stars` and `preview` on photos that changed, were rejected, or are copies."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageDraw, ImageFilter
from PIL.ExifTags import IFD, Base

from foveal.tools.cli import main
from foveal.tools.score_files.reader import read_scores
from foveal.train.runs.launch import train
from foveal.train.settings import Settings
from tests.samples import picture
from tests.scenery import landscape
from tests.shards.containers.files import jpeg, write_parquet, write_tar
from tests.train import toy

REJECTED = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="-1"/>
</rdf:RDF></x:xmpmeta>"""


@pytest.fixture(scope="module")
def runs(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for seed in 0, 1:
        settings = Settings(f"{toy.__name__}:Frozen", batch_size=4, max_steps=1, seed=seed)
        train(store, settings, folder / str(seed), device="cpu")
    return folder / "0", folder / "1"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("foveal.runtime.process._owns_process", False)
    Path("photos").mkdir()


def foveal(*words, ok=True):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result.output


def score(run, *words):
    foveal("score", run, *words, "--device=cpu")


def add_photos(count=3):
    for number in range(count):
        landscape(number, (96, 64)).save(f"photos/{number}.jpg")


def write_rows(rows, header="path,score"):
    Path("s.csv").write_text("\n".join([header, *rows]))


def selected(*options, scores="s.csv"):
    shutil.rmtree("best", ignore_errors=True)
    foveal("select", scores, "--out", "best", *options)
    return sorted(path.name for path in Path("best").rglob("*.jpg"))


def page(*options, scores="s.csv"):
    foveal("preview", scores, "--overwrite", *options)
    return Path("preview.html").read_text()


@pytest.mark.parametrize("scores", ["s.csv", "s.json", "s.parquet", "s.xlsx"])
def test_renumbered_photos_are_caught_and_copied_or_rated_ones_pass(runs, scores):
    add_photos()
    score(runs[0], "photos", "--out", scores)
    assert {(row.width, row.height) for row in read_scores(Path(scores))} == {(96, 64)}
    os.utime(scores, (1e9, 1e9))  # So every photo is newer, as after a copy.
    content = Path("photos/2.jpg").read_bytes()
    Path("photos/2.jpg").write_bytes(content[:2] + b"\xff\xfe\x00\x06five" + content[2:])
    assert len(selected("--top=3", scores=scores)) == page(scores=scores).count("<img") == 3
    foveal("stars", scores, "--dry-run")

    for old, new in "0x", "10", "x1":
        Path(f"photos/{old}.jpg").rename(f"photos/{new}.jpg")
    for words in ("select", scores, "--top=3", "--out=other"), ("stars", scores):
        assert re.search(r"\d.jpg, photos/\d.jpg changed", foveal(*words, ok=False))
    assert not (Path("other").exists() or list(Path().rglob("*.xmp")))
    assert page(scores=scores).count("changed since it was scored") == 2
    assert page("--allow-changed", scores=scores).count("<img") == 3


def test_changed_samples_are_caught_in_the_column_that_was_scored(runs):
    def write(first):
        write_tar(Path("a.tar"), [("a.jpg", jpeg(first)), ("b.jpg", jpeg(1))])
        write_parquet("b.parquet", image=[b"no", b"no"], edited=[jpeg(first), jpeg(2)])

    write(0)
    score(runs[0], "a.tar", "--out=a.csv")
    score(runs[0], "b.parquet", "--image-column=edited", "--out=b.csv")
    for scores in "a.csv", "b.csv":
        write(0)
        assert page(scores=scores).count("<img") == 2
        assert len(selected("--top=2", "--as=files", scores=scores)) == 2
        write(3)
        assert page(scores=scores).count("<img") == 1
        assert "changed" in foveal("select", scores, "--top=2", "--out=other", ok=False)


def test_two_runs_are_never_ranked_together(runs):
    add_photos()
    for number, run in enumerate((runs[0], runs[0], runs[1])):
        score(run, f"photos/{number}.jpg", f"--out={number}.jsonl")
    parts = [Path(f"{number}.jsonl").read_text() for number in range(3)]
    Path("s.jsonl").write_text("".join(parts[:2]))
    assert selected("--top=2", scores="s.jsonl") == ["0.jpg", "1.jpg"]
    Path("s.jsonl").write_text("".join(parts))
    for words in ("select", "--top=1", "--out=other"), ("stars",), ("preview",):
        assert "cannot be ranked together" in foveal(*words, "s.jsonl", ok=False)


def test_rows_with_no_fingerprint_are_checked_by_time():
    add_photos(1)
    write_rows(["photos/0.jpg,5"])
    assert "<img" in page()
    os.utime("s.csv", (1e9, 1e9))
    assert "<img" not in page()
    for words in ("select", "--top=1", "--out=best"), ("stars",):
        assert "--allow-changed" in foveal(*words, "s.csv", ok=False)


@pytest.mark.parametrize(
    ("first", "second", "ok"),
    [
        *[("5.0,", "5.11,", True), ("50,", "51.2,", True), ("0.5,", "0.53,", True)],
        *[("5.0,", "5.5,", False), ("50,", "55,", False), ("0.5,", "0.6,", False)],
        *[("5.0,a", "5.5,a", True), ("5.0,a", "5.0,b", False)],
    ],
)
def test_one_photo_may_be_scored_on_two_devices(first, second, ok):
    add_photos(1)
    write_rows([f"photos/0.jpg,{first}", f"photos/0.jpg,{second}"], "path,score,fingerprint")
    for words in ("select", "--top=1", "--out=best"), ("stars", "--dry-run"), ("preview",):
        foveal(*words, "s.csv", "--allow-changed", ok=ok)


def test_rejected_photos_are_named_and_others_take_their_places():
    add_photos(5)
    Path("photos/4.jpg.xmp").write_text(REJECTED)
    landscape(3, (96, 64)).save("photos/3.jpg", xmp=REJECTED.encode())
    write_rows([f"photos/{n}.jpg,{n + 1},{'abcbd'[n]}" for n in range(5)], "path,score,group")
    printed = foveal("select", "s.csv", "--top=2", "--out=best")
    assert "2 photos that you rejected: photos/3.jpg, photos/4.jpg" in printed
    assert selected("--top=2") == selected("--top=2", "--best-of-group") == ["1.jpg", "2.jpg"]
    assert "Nothing is left" in foveal("select", "s.csv", "--min-score=4", "--out=none", ok=False)
    gallery = page()
    assert gallery.count("<img") == 3 and "2 photos that you rejected" in gallery
    assert re.findall('class="name">(.*?)<', gallery) == ["2.jpg", "1.jpg", "0.jpg"]


def test_a_rejection_in_a_sidecar_of_several_photos_counts():
    add_photos(2)
    landscape(1, (96, 64)).save("photos/1.png")
    Path("photos/1.xmp").write_text(REJECTED)
    write_rows(["photos/0.jpg,1", "photos/1.jpg,2"])
    assert selected("--top=1") == ["0.jpg"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--top=1"], ["test/dog/1.jpg"]),
        (["--top=2", "--as=tars"], ["test/00000.tar", "train/00000.tar"]),
        (["--top=2", "--as=parquet"], ["test/part-00000.parquet", "train/part-00000.parquet"]),
    ],
)
def test_photos_keep_their_split_and_class_whatever_is_chosen(options, expected):
    names = "photos/train/cat/0.jpg", "photos/test/dog/1.jpg"
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True)
        landscape(number, (96, 64)).save(name)
    write_rows(f"{name},{number}" for number, name in enumerate(names))
    selected(*options)
    assert sorted(map(str, Path("best").rglob("[!.]*.*"))) == [f"best/{n}" for n in expected]


def test_joined_files_with_different_columns_are_called_that():
    write_rows(["photos/0.jpg,1", "path,score,model", "photos/1.jpg,2,quality"])
    assert "different columns" in foveal("select", "s.csv", "--top=1", "--out=best", ok=False)


def exposure(seed):
    """One scene with a sensor's noise."""
    noise = np.random.default_rng(seed).normal(0, 2, (240, 320, 1))
    return Image.fromarray((np.asarray(picture(0, (320, 240))) + noise).clip(0, 255).astype("u1"))


def taken(second, **tags):
    exif = Image.Exif()
    exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = f"2024:05:01 12:00:0{second}"
    exif.get_ifd(IFD.Exif).update({Base[name]: value for name, value in tags.items()})
    return exif


def watermarked(image):
    ImageDraw.Draw(image := image.copy()).text((20, 200), "(c) Studio", "white", font_size=24)
    return image


def best_of_two(first, second):
    """The name that is kept of two files, of which the second scores higher."""
    write_rows([f"photos/{first},5,g", f"photos/{second},6,g"], "path,score,group")
    (kept,) = selected("--best-of-group")
    return kept


@pytest.mark.parametrize("exif", [Image.Exif(), taken(0)], ids=["bare", "timed"])
@pytest.mark.parametrize(
    ("alter", "quality"),
    [
        (lambda image: image.reduce(2), 98),
        (lambda image: image.crop((4, 4, 316, 236)), 90),
        (lambda image: image, 60),
        (lambda image: image, 98),
        (watermarked, 90),
        (watermarked, 95),
    ],
)
def test_the_original_is_kept_over_a_copy_that_scores_higher(alter, quality, exif):
    exposure(0).save("photos/original.jpg", quality=90, exif=exif)
    alter(Image.open("photos/original.jpg")).save("photos/copy.jpg", quality=quality, exif=exif)
    assert best_of_two("original.jpg", "copy.jpg") == "original.jpg"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Image.Exif(), Image.Exif()),
        (taken(0), taken(0)),
        (taken(0), taken(1)),
        (taken(0, SubsecTimeOriginal="1"), taken(0, SubsecTimeOriginal="2")),
    ],
)
def test_the_best_frame_of_a_burst_is_kept_whichever_file_is_larger(first, second):
    exposure(0).save("photos/a.jpg", quality=95, exif=first)
    exposure(1).filter(ImageFilter.GaussianBlur(0.6)).save("photos/b.jpg", quality=92, exif=second)
    assert (best_of_two("a.jpg", "b.jpg"), best_of_two("b.jpg", "a.jpg")) == ("b.jpg", "a.jpg")


def test_a_threshold_never_keeps_a_copy_in_place_of_its_original():
    add_photos()
    rows = "0.jpg,4,g,1600,1200", "1.jpg,6,g,400,300", "2.jpg,6,h,400,300"
    write_rows([f"photos/{row}" for row in rows], "path,score,group,width,height")
    assert selected("--best-of-group", "--min-score=6") == ["2.jpg"]
    before, _ = page().split("best: the rest are lesser copies")
    assert re.findall('class="name">(.*?)<', before)[-1] == "0.jpg"
