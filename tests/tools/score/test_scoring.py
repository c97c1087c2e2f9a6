import csv
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import weakref
from contextlib import closing
from itertools import islice

import numpy as np
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from PIL import Image

from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.devices import CPU
from foveal.tools import Scorer
from foveal.tools.cli import main
from foveal.tools.scorer.preprocess import Preprocessor
from foveal.train.evaluation.predictions import predict
from foveal.train.models import MODELS
from foveal.train.runs.lookup import load_run
from tests.pipeline.building.test_faults import CRASHING_DECODER
from tests.samples import contents, kill, picture, run, started, wait_until, with_startup_code

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", MODELS)
def test_a_file_scores_as_its_shard_sample_does_alone_or_in_a_batch(trained, store, source, model):
    stored = predict(trained(model), store, ["test"], "cpu")
    paths = [source.root / name for name in stored.labels.ids]
    scorer = Scorer.load(trained(model), "cpu")
    # Far inside the promised 0.02, because these barely trained models' scores lie close together.
    expected = pytest.approx(
        stored.outcomes.predicted, abs=min(0.02, np.ptp(stored.outcomes.predicted) / 10)
    )
    assert [score.score for score in scorer(paths)] == expected
    assert [scorer(path)[0].score for path in paths] == expected


def test_files_folders_and_images_in_memory_all_score(trained, tmp_path):
    image = picture(0, (300, 200))
    (tmp_path / "in/sub").mkdir(parents=True)
    image.save(tmp_path / "in/sub/é.v2.png")
    (tmp_path / "in/empty.jpg").touch()
    (tmp_path / "in/notes.txt").touch()
    cut = Image.open(io.BytesIO((tmp_path / "in/sub/é.v2.png").read_bytes()[:999]))
    scorer = Scorer.load(trained("ffven"))
    empty, file, loaded, array, missing, broken = scorer(
        [tmp_path / "in", image, np.asarray(image), "no.jpg", cut]
    )
    assert [s.error for s in (empty, missing, broken)] == [
        "empty file",
        "missing",
        "truncated or corrupt",
    ]
    assert (file.path, loaded.path) == (str(tmp_path / "in/sub/é.v2.png"), None)
    assert loaded.score == array.score == file.score
    ratings = np.arange(1, 6)
    assert file.score == pytest.approx(np.average(ratings, weights=file.distribution))
    assert file.spread**2 == pytest.approx(
        np.cov(ratings, aweights=file.distribution, ddof=0), abs=1e-4
    )
    with pytest.raises(TypeError, match="uint8"):
        scorer([np.zeros((9, 9, 3))])


def test_a_folder_that_cannot_be_listed_is_reported_and_the_rest_is_scored(
    trained, tmp_path, monkeypatch
):
    (tmp_path / "closed").mkdir()
    (tmp_path / "open").mkdir()
    picture(0).save(tmp_path / "open/a.jpg")
    scorer, scandir = Scorer.load(trained("single-column")), os.scandir

    def refusing(folder):  # File modes would not stop root.
        if folder.name == "closed":
            raise PermissionError
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    scored, closed, too_long = scorer([tmp_path, "x" * 999])
    assert scored.score and closed.path.endswith("closed") and closed.error and too_long.error


def test_a_percentile_is_among_the_validation_photos(trained, store, source):
    paths = [source.root / sample["id"] for sample in store.samples([], "val")]
    ranked = sorted(Scorer.load(trained("dinov2"))(paths), key=lambda score: score.score)
    assert [s.percentile for s in ranked] == pytest.approx([12.5, 37.5, 62.5, 87.5], abs=12.5)


def test_a_stream_holds_only_a_few_photos(trained, monkeypatch):
    # The scorer copies each image that it is given, so every later form is watched too.
    references = {"given": [], "copy": [], "pixels": [], "view": []}
    from_image, make_views = Ingest.from_image, Preprocessor.make_views

    def endless():
        while True:
            image = Image.new("RGB", (40, 30))
            references["given"].append(weakref.ref(image))
            yield image

    def watch_decoding(self, image):
        photo = from_image(self, image)
        references["copy"].append(weakref.ref(image))
        references["pixels"].append(weakref.ref(photo.pixels))
        return photo

    def watch_views(self, items):
        views = make_views(self, items)
        references["view"] += [weakref.ref(views["center"])] * len(views["center"])
        return views

    monkeypatch.setattr(Ingest, "from_image", watch_decoding)
    monkeypatch.setattr(Preprocessor, "make_views", watch_views)
    scores = Scorer(load_run(trained("single-column")), CPU, cores=2).stream(endless())
    first, *_ = islice(scores, 40)
    assert 0 < first.score < 1 and first.spread is None
    for form, made in references.items():
        assert 40 <= len(made) < 60, form
        assert sum(reference() is not None for reference in made) < 20, form


@pytest.fixture
def photo_files(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["=cmd.jpg", "a\x1b[2J.jpg", "c.jpg"]):
        shutil.copy(source.root / f"{number * 5}.jpg", name)
    (tmp_path / "bad.jpg").write_text("?")


def test_each_format_ranks_the_same_and_keeps_names_as_text(
    trained, photo_files, capsys, monkeypatch
):
    folder = trained("dinov2")
    done = foveal("score", folder, ".", "--format=csv")
    assert "skipped bad.jpg: not a photo" in done.stderr
    rows = {row["path"]: float(row["score"]) for row in csv.DictReader(io.StringIO(done.stdout))}
    assert list(rows) == ["'=cmd.jpg", "a\x1b[2J.jpg", "c.jpg"]

    def printed(form, *top):
        main(["score", str(folder), ".", "--sort", f"--format={form}", *top], standalone_mode=False)
        return capsys.readouterr().out

    assert [row["score"] for row in json.loads(printed("json", "--top=2"))] == sorted(
        rows.values()
    )[:0:-1]
    table = printed("table")
    assert "a\\x1b[2J.jpg" in table and len(table.splitlines()) == 4
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert "a\\x1b[2J.jpg" in printed("csv")
    assert "no photo that could be scored" in foveal("score", folder, "bad.jpg").stderr


def foveal(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def test_a_folders_photos_are_told_by_content_and_other_files_are_counted(
    trained, photo_files, tmp_path
):
    shutil.copy("c.jpg", "no-suffix")
    for name in "notes.txt", "c.xmp":
        (tmp_path / name).write_text("words")
    (tmp_path / "loop").symlink_to("loop")
    for words in ("score", trained("single-column")), ("preview", "--count=9"):
        errors = foveal(*words, ".").stderr
        assert "Left out 2 other files" in errors and "skipped loop: unreadable" in errors
    assert "no-suffix" in (tmp_path / "preview.html").read_text()


def test_a_file_that_crashes_its_decoder_is_named_and_the_rest_is_scored(trained, tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        picture(number, (64, 48)).save(tmp_path / f"photos/{number}.jpg")
    decoder = CRASHING_DECODER.format(files=["1.jpg"], crash="ctypes.string_at(0)")
    options = {"cwd": tmp_path, "env": with_startup_code(tmp_path, decoder)}
    folder = trained("single-column")
    done = run("foveal", "score", folder, tmp_path / "photos", "--format=jsonl", **options)
    assert [json.loads(row)["path"][-5:] for row in done.stdout.splitlines()] == ["0.jpg", "2.jpg"]
    assert "1.jpg: kills the worker that decodes it" in done.stderr

    (tmp_path / "host.py").write_text(  # With no `__main__` guard.
        "import sys; from foveal.tools import Scorer; print('started')\n"
        "print([score.error for score in Scorer.load(sys.argv[1])('photos')])"
    )
    printed = subprocess.check_output([sys.executable, "host.py", folder], text=True, **options)
    assert printed == "started\n[None, 'kills the worker that decodes it', None]\n"


def test_the_suffix_of_out_gives_the_format(trained, photo_files):
    assert foveal("score", trained("single-column"), ".", "--out=x.parquet").exit_code == 0
    assert pyarrow.parquet.read_table("x.parquet")["path"].to_pylist()[::2] == ["=cmd.jpg", "c.jpg"]


def test_more_photos_than_excel_has_rows_are_refused_before_scoring(photo_files, monkeypatch):
    monkeypatch.setattr("foveal.tools.score.output.EXCEL_ROWS", 4)
    assert "add --top 3." in foveal("score", "no-run", ".", "--out=x.xlsx").stderr
    assert "no checkpoint" in foveal("score", "no-run", ".", "--out=x.xlsx", "--top=3").stderr


@pytest.mark.parametrize(
    "words",
    [
        "score run . --out no-suffix",
        "score run no-suffix --out link.csv",
        "score run . --out run/run.json",
        "preview . --out new/../c.jpg",
        "preview c.jpg --run run --out run/best.pt",
        "preview --shards shards --out shards/labels.json",
        "export run --out run/best.pt",
    ],
)
def test_no_command_replaces_its_own_input(photo_files, store_copy, tmp_path, words):
    (tmp_path / "run").mkdir()
    for name in "no-suffix", "run/best.pt", "run/run.json":
        shutil.copy("c.jpg", name)
    (tmp_path / "link.csv").symlink_to("no-suffix")
    before = contents(tmp_path)
    assert "would replace the input" in foveal(*words.split(), "--overwrite").stderr
    assert contents(tmp_path) == before


def test_earlier_scores_among_the_photos_can_be_replaced(trained, photo_files, tmp_path):
    (tmp_path / "scores.csv").write_text("old")
    foveal("score", trained("single-column"), ".", "--out=scores.csv", "--overwrite")
    assert "c.jpg" in (tmp_path / "scores.csv").read_text()


def test_an_interrupted_run_resumes_where_it_stopped(trained, tmp_path, monkeypatch):
    photos, out = tmp_path / "photos", tmp_path / "out/scores.csv"
    photos.mkdir()
    for number in range(160):
        picture(number, (64, 48)).save(photos / f"{number:03}.jpg")
    folder = trained("single-column")
    with started("foveal", "score", folder, photos, "--out", out) as process:
        wait_until(
            lambda: sum(f.stat().st_size for f in out.parent.glob(".*-wal")) > 60_000, process
        )
        kill(process)
    (journal,) = out.parent.glob(".*progress")
    with closing(sqlite3.connect(journal)) as database:
        (saved,) = database.execute("SELECT count(*) FROM samples").fetchone()
    assert 0 < saved < 160

    scored, make_views = [], Preprocessor.make_views
    monkeypatch.setattr(
        Preprocessor, "make_views", lambda self, p: scored.extend(p) or make_views(self, p)
    )
    assert foveal("score", folder, photos, "--out", out).exit_code == 0
    assert len(scored) == 160 - saved
    with out.open() as file:
        assert [row["path"] for row in csv.DictReader(file)] == sorted(map(str, photos.iterdir()))
    assert list(out.parent.iterdir()) == [out]
