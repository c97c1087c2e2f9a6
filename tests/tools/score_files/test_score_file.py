import json
from dataclasses import replace
from pathlib import Path

import pytest

from foveal.runtime.errors import FovealError
from foveal.tools.score_files.reader import ScoredFiles, read_scores
from foveal.tools.score_files.row import Score
from foveal.tools.score_files.writer import Columns, write_scores
from tests.shards.containers.files import write_parquet, write_tar

NAMES = ["a.jpg", "=1+1.jpg", "-b, 'c'.jpg", " é\nf.jpg", "caf\udce9.jpg", "a_x1024_.jpg", "007"]
NAMES += ["'=1+1.jpg", "''-a.jpg", "'a.jpg"]
SCORES = [
    Score(name, 1.25 + n, 0.5, 40.0, (0.25, 0.75), None, 4.5, 60.125, "builtin", None, "a-1")
    for n, name in enumerate(NAMES)
]
SCORES = [replace(s, width=4032, height=3024, fingerprint="abc", model_id="xyz") for s in SCORES]


def read(tmp_path, text, name="scores.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(read_scores(tmp_path / name))


@pytest.mark.parametrize("form", ["csv", "json", "jsonl", "parquet", "xlsx"])
def test_every_format_reads_back_as_written(tmp_path, form):
    path = tmp_path / ("scores.xlsx" if form == "xlsx" else "scores")
    with path.open("wb") as file:
        write_scores(SCORES, Columns(["1", "2"], "builtin", groups=True), form, file)
    unread = dict.fromkeys(["spread", "percentile", "distribution"])
    assert list(read_scores(path)) == [replace(score, **unread) for score in SCORES]


@pytest.mark.parametrize(
    "text",
    [
        "path,key,score,group,error\r\na.tar,000000012,5.125,3,\r\na.tar,x,,,empty\r\n",
        "\ufeffScores;;\n\nPath;Key;Score;Group;Error\na.tar;000000012;5,125;3\n;;\na.tar;x;;;empty",
        'sep=,\n"key","path",score,group,error\n000000012,a.tar,"5,125",3,\nx,a.tar,,,empty\n',
        "path\tkey\tscore\tgroup\terror\na.tar\t000000012\t5.125\t3\t\n"
        "path\tkey\tscore\tgroup\terror\na.tar\tx\t\t\tempty\n",
        json.dumps(
            [
                {"path": "a.tar", "key": "000000012", "score": 5.125, "group": 3},
                {"path": "a.tar", "key": "x", "score": None, "error": "empty"},
            ],
            indent=2,
        ),
    ],
)
def test_a_file_that_was_saved_again_gives_the_same_scores(tmp_path, text):
    good = Score("a.tar", 5.125, key="000000012", group="3")
    assert read(tmp_path, text) == [good, Score("a.tar", error="empty", key="x")]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_is_read_a_part_at_a_time_in_any_layout(tmp_path, indent):
    rows = [{"path": f"[{n}],.jpg", "score": n} for n in range(9000)]
    text = json.dumps(rows, indent=indent)
    assert read(tmp_path, text) == [Score(**row) for row in rows]
    (tmp_path / "scores.csv").write_text(text[:-9])
    scores = read_scores(tmp_path / "scores.csv")
    assert next(scores).score == 0
    with pytest.raises(FovealError, match="cut short"):
        list(scores)


def test_moved_and_added_columns_blank_lines_and_totals_change_nothing(tmp_path):
    text = "p_10,score,p_hash,path,p_2\n0.5,4,ab,a.jpg,0.3\n  \n0.5,4,,Total,0.3\n"
    assert read(tmp_path, text) == [Score("a.jpg", 4)]


@pytest.mark.parametrize("width", ["4032", "4032.0", "4,032", "4.032", "4 032", "4.032,00"])
def test_a_size_is_read_however_a_spreadsheet_shows_it(tmp_path, width):
    assert read(tmp_path, f"path;score;width\na.jpg;1;{width}\n")[0].width == 4032


def test_a_row_whose_score_was_deleted_has_an_error(tmp_path):
    assert read(tmp_path, "path,score\na.jpg,\n") == [Score("a.jpg", error="no score")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no columns `path` and `score`"),
        ("  score  spread  path\n  5.1  0.2  a.jpg\n", "no columns `path` and `score`"),
        ("path,score\na.jpg,good\n", "row 2: 'good' is not a number"),
        ("path,score\na.jpg,5,1\n", "row 2: it has 3 cells"),
        ("path,score,p_1,p_2\na.jpg,5.", "row 2: it has 2 cells"),
        ("path,score,Score\na.jpg,1,2\n", "two columns called `score`"),
        ('path,score\n"a.jpg,1\nb.jpg,2\n', "quotation marks"),
        ("path,score\n,5\n", "no `path`"),
        ("path,score,model\na,5,beauty\nb,60,quality\n", "by beauty and by quality"),
        ("path,score,model\na,5,\nb,6,beauty\n", "by an unnamed model and by beauty"),
        ("path,score,model_id\na,5,x\nb,6,y\n", r"by a run \(x\) and by a run \(y\)"),
        ("path,score,model,model_id\na,5,beauty,\nb,5,beauty,x\nc,5,beauty,y\n", r"\(y\)"),
        ("path,score\né.jpg,1\n".encode("cp1252"), "CSV UTF-8"),
        ('[\n{"path": "a.jpg", "score": 1},\n{"path": "b.jpg", "score": 1}', "cut short"),
        ("PAR1 and no more", "not readable Parquet"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(FovealError, match=message):
        read(tmp_path, text)


def test_a_data_set_in_place_of_its_scores_is_refused(tmp_path):
    table = write_parquet(tmp_path / "a.parquet", image=[b"x"], size=[1])
    with pytest.raises(FovealError, match="no columns `path` and `score`"):
        list(read_scores(Path(table)))
    for path in tmp_path, Path(write_tar(tmp_path / "a.tar", [("a.jpg", b"\xff")])):
        with pytest.raises(FovealError, match="Run `foveal score"):
            list(read_scores(path))


def test_relative_paths_are_found_from_any_folder_but_never_guessed(tmp_path, monkeypatch):
    for name in "home/photos/a.jpg", "home/photos/b.jpg", "home/out/x", "other/photos/b.jpg":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    scores, photo = tmp_path / "home/out/scores.csv", tmp_path / "home/photos/a.jpg"
    scores.write_text("path,score\nphotos/a.jpg,1\nphotos/b.jpg,2\n")
    for folder in "home", "home/out", ".":
        monkeypatch.chdir(tmp_path / folder)
        assert photo.samefile(ScoredFiles(scores).resolve("photos/a.jpg"))
    monkeypatch.chdir(tmp_path / "other")
    assert ScoredFiles(scores).resolve(str(photo)) == str(photo)
    with pytest.raises(FovealError, match="fit files in both"):
        ScoredFiles(scores).resolve("photos/a.jpg")
