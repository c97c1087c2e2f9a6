"""`foveal score` on tars, Parquet, stores, packs and lists of paths."""

import csv
import io
import json
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet
import pytest
from click.testing import CliRunner

from foveal.pipeline.packs.pack import pack
from foveal.runtime.devices import CPU
from foveal.shards.codec import tar_key
from foveal.tools import Scorer
from foveal.tools.cli import main
from foveal.tools.score import samples
from foveal.train.checkpoints.checkpoint import Checkpoint
from tests.shards.containers.files import img2dataset, jpeg, write_parquet, write_tar

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(trained):
    return Checkpoint.load(trained("single-column"))


@pytest.fixture(scope="module")
def scorer(trained):
    return Scorer.load(trained("single-column"), CPU)


@pytest.fixture
def score(checkpoint, scorer, tmp_path, monkeypatch):
    """Runs the command in a new folder. The model is loaded only once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("foveal.tools.score.command.load_model", lambda *_: checkpoint)
    monkeypatch.setattr("foveal.tools.score.command.Scorer", lambda *_, **__: scorer)

    def invoke(*words, stdin=None, ok=True):
        words = ["score", *map(str, words), "--device=cpu"]
        result = CliRunner().invoke(main, words, stdin, catch_exceptions=False)
        assert (result.exit_code == 0) == ok, result.stderr
        return result

    return invoke


def rows_of(score, *words, **options):
    printed = score(*words, "--format=jsonl", **options).stdout
    return list(map(json.loads, printed.splitlines()))


def names(rows):
    return [(row["path"], row["key"]) for row in rows]


def scores(rows):
    return pytest.approx([row["score"] for row in rows], abs=2e-4)


def test_a_folder_a_pattern_and_parquet_score_as_the_files_do(score, scorer):
    expected = img2dataset(Path("set"), 2, 2)
    direct = [result.score for result in scorer(map(jpeg, range(4)))]
    for argument in "set", "./set/{00000..00001}.tar":
        rows = rows_of(score, argument)
        assert names(rows) == expected and direct == scores(rows)
    assert "Left out" not in score("set").stderr
    Path("hub").mkdir()
    write_parquet("hub/a.parquet", image=[{"bytes": jpeg(n), "path": None} for n in range(4)])
    write_parquet("hub/earlier.parquet", score=[1.0])
    rows = rows_of(score, "hub")
    assert names(rows) == [("hub/a.parquet", key) for key in "0123"] and direct == scores(rows)


def test_a_scorer_takes_a_tables_column_and_names_a_wrong_argument(scorer):
    column = pyarrow.array([jpeg(0), jpeg(1)]).to_numpy(zero_copy_only=False)
    assert scorer(column) == scorer(list(column))
    with pytest.raises(TypeError, match=r"a file's bytes, .* not BytesIO"):
        scorer(io.BytesIO(jpeg(0)))
    with pytest.raises(ValueError, match="keys is longer"):
        scorer([], keys=["a"])


def test_a_bad_sample_has_a_row_with_its_reason(score):
    write_tar(Path("a.tar"), [("0.txt", b""), ("1.jpg", jpeg(1)[:300]), ("2.jpg", jpeg(2))])
    write_tar(Path("empty.tar"), [])
    errors = ["no image in the sample", "truncated or corrupt", None]
    assert [row["error"] for row in rows_of(score, "empty.tar", "a.tar")] == errors
    assert "could not score 2 samples" in score("a.tar", "--sort", "--out=s.parquet").stderr
    table = pyarrow.parquet.read_table("s.parquet").to_pydict()
    assert list(table)[:3] == ["path", "key", "score"] and table["key"] == ["2", "0", "1"]
    assert table["score"][1:] == table["p_high"][1:] == [None, None]
    assert table["error"] == [None, *errors[:2]]
    assert [row["key"] for row in rows_of(score, "a.tar", "--top=2")] == ["2"]
    assert "a.tar  1  truncated or corrupt" in score("a.tar").stdout


def test_a_data_set_with_a_folder_that_cannot_be_listed_is_refused(score, monkeypatch):
    Path("set/closed").mkdir(parents=True)
    write_parquet("set/a.parquet", image=[jpeg(0)])
    scandir = os.scandir

    def refusing(folder):  # File modes would not stop root.
        if Path(folder).name == "closed":
            raise PermissionError
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    assert "Cannot list set/closed" in score("set", ok=False).stderr


def test_a_cut_tar_stops_the_run_and_the_same_command_goes_on_from_there(score, monkeypatch):
    expected = img2dataset(Path("set"), 2, 20)
    whole = Path("set/00001.tar").read_bytes()
    Path("set/00001.tar").write_bytes(whole[: len(whole) // 1024 * 512])
    assert "00001.tar is cut short" in score("set", "--out=s.jsonl", ok=False).stderr
    assert not Path("s.jsonl").exists()

    Path("set/00001.tar").write_bytes(whole)
    read, read_samples, scored, stream = [], samples.read_samples, [], Scorer.stream
    monkeypatch.setattr(samples, "read_samples", lambda p, c: read.append(p) or read_samples(p, c))

    def interrupted(self, photos, **options):
        for result in stream(self, photos, **options):
            if scored.append(result) or len(scored) == 15:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(Scorer, "stream", interrupted)
    score("set", "--out=s.jsonl", ok=False)
    read.clear()
    score("set", "--out=s.jsonl")
    assert read == ["set/00001.tar"] and len(scored) < 35
    rows = list(map(json.loads, Path("s.jsonl").read_text().splitlines()))
    monkeypatch.setattr(Scorer, "stream", stream)
    assert names(rows) == expected
    assert [row["score"] for row in rows] == scores(rows_of(score, "set"))
    assert not list(Path().glob(".*"))


def test_photo_files_keep_their_rows_and_columns_and_gain_a_group(score):
    write_tar(Path("photos/backup.tar"), [("a.jpg", jpeg(0))])
    for name, content in {"a": jpeg(0), "b": jpeg(1), "bad": b"?", "c{1,2}": jpeg(0)}.items():
        Path(f"photos/{name}.jpg").write_bytes(content)
    Path("photos/.lock").touch()  # As in a folder that `foveal select` made.
    done = score("photos", "--format=csv")
    header, *rows = csv.reader(io.StringIO(done.stdout))
    assert header[:7] == ["path", "score", "spread", "percentile", "p_low", "p_high", "group"]
    assert header[7:] == ["width", "height", "fingerprint", "model_id"]
    one, two = (f"{rows[0][6].partition('-')[0]}-{number}" for number in (1, 2))
    groups = {"photos/a.jpg": one, "photos/b.jpg": two, "photos/c{1,2}.jpg": one}
    assert {row[0]: row[6] for row in rows} == groups and "backup.tar" in done.stderr
    assert {r["path"]: r["group"] for r in rows_of(score, "photos", "--sort")} == groups
    assert "group" not in rows_of(score, "photos/c{1,2}.jpg", "--no-groups")[0]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\0"])
def test_paths_come_from_stdin(score, end):
    Path("é 1.jpg").write_bytes(jpeg(0))
    write_tar(Path("a.tar"), [("k.jpg", jpeg(1))])
    rows = rows_of(score, "-", stdin=end.join(["\ufeffé 1.jpg", "", "gone.jpg", "a.tar"]))
    assert names(rows) == [("é 1.jpg", None), ("gone.jpg", None), ("a.tar", "k")]
    assert [row["error"] for row in rows] == [None, "missing", None]


def test_a_store_and_its_pack_score_as_the_photos_do(score, scorer, store_copy, source):
    ids = store_copy.labels().ids
    direct = scorer(source.root / name for name in ids)
    expected = pytest.approx(
        {tar_key(i): s.score for i, s in zip(ids, direct, strict=True)}, abs=2e-3
    )
    pack(store_copy, ["center", "photo"], Path("pack"))
    for folder in "shards", "pack":
        assert {row["key"]: row["score"] for row in rows_of(score, folder)} == expected
    assert (
        "would replace"
        in score("shards", "--out=shards/labels.json", "--overwrite", ok=False).stderr
    )

    Path("pack/val-00000.tar").unlink()
    Path("shards/ingest/00001.tar").unlink()
    assert "lacks tars" in score("pack", ok=False).stderr
    assert "build-shards" in score("shards", ok=False).stderr


def test_tars_and_parquet_come_from_a_web_server(score, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    img2dataset(Path("a set"), 2, 1)
    write_parquet("a.parquet", jpg=[jpeg(0)])
    shutil.copy("a set/00000.tar", "cut.tar")
    os.truncate("cut.tar", 2048)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        score(url + "/a set/0000{0,1}.tar", f"{url}/a.parquet", "--out=s.json")
        assert "cut short" in score(f"{url}/cut.tar", ok=False).stderr
        assert "404" in score(f"{url}/gone.tar", ok=False).stderr
        refused = score(f"{url}/a.tar?token=hunter2", ok=False).stderr
        server.shutdown()
    rows = json.loads(Path("s.json").read_text())
    assert names(rows)[1:] == [(f"{url}/a set/00001.tar", "000010000"), (f"{url}/a.parquet", "0")]
    assert "query" in refused and "hunter2" not in refused


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("pipe:touch ran; cat a.tar", "There is no file"),
        ("{a,b}.tar", "There is no file b.tar"),
        ("{0..99999999999}.tar", "Narrow its range"),
        ("-", "on standard input"),
    ],
)
def test_a_wrong_argument_is_refused_before_scoring(score, argument, message):
    write_tar(Path("a.tar"), [("k.jpg", jpeg(1))])
    (line,) = score(argument, stdin="", ok=False).stderr.splitlines()
    assert message in line and not Path("ran").exists()
