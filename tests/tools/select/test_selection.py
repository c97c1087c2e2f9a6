import csv
import json
import os
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
import webdataset
from click.testing import CliRunner
from pyarrow.parquet import read_table

from foveal.shards.containers import read_samples
from foveal.tools.cli import main
from foveal.tools.select import writers
from tests.samples import run
from tests.shards.containers.files import img2dataset, jpeg, write_parquet, write_tar


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_scores(rows, header=("path", "key", "score")):
    with Path("scores.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def score_all(*containers):
    """Later samples score higher."""
    samples = [(path, s.key) for path in containers for s in read_samples(path) if s.image]
    write_scores([(*sample, n) for n, sample in enumerate(samples)])


def select(*options, error=None):
    words = ["select", "scores.csv", "--out", "best", *options]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert (result.exit_code == 0) == (error is None), result.output
    if error:
        assert error in result.stderr
        assert not Path("best").exists()
    return result.output


def make(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def tree(folder="best"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def members():
    found = []
    for path in sorted(Path("best").rglob("*.tar")):
        with tarfile.open(path) as tar:
            found += [(member.name, tar.extractfile(member).read()) for member in tar]
    return found


def test_the_best_samples_of_tars_are_written_whole_for_webdataset(monkeypatch):
    monkeypatch.setattr(writers, "SAMPLES_PER_TAR", 2)
    rows = img2dataset(Path("data"), 3, 4)
    write_scores([*((*row, n % 4) for n, row in enumerate(rows)), (rows[0][0], "bad", "")])
    before = tree("data")
    assert "Wrote 3 of 12" in select("--top", "20%")
    assert sorted(tree()) == [".selection.csv", "00000.tar", "00001.tar"]
    read = webdataset.WebDataset(["best/00000.tar", "best/00001.tar"], shardshuffle=False)
    assert [(s["__key__"], s["jpg"], s["json"], s["txt"]) for s in read] == [
        (rows[n][1], jpeg(n), b"{}", b"a") for n in (3, 7, 11)
    ]
    assert tree("data") == before


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--top 2", "ab"),
        ("--top 99", "abcde"),
        ("--top 40%", "ab"),
        ("--min-score 5", "abcd"),
        ("--min-score 6 --top 80%", "abc"),
        ("--best-of-group", "bde"),
        ("--best-of-group --top 50%", "bd"),
        ("--best-of-group --min-score 6.5", "a"),
    ],
)
def test_rules(options, kept):
    make(dict.fromkeys("abcde", b"x"))
    rows = [("a", 7, 50, 1), ("b", 6, 80, 1), ("c", 6, 60, 1), ("d", 5, 10, ""), ("e", 1, 9, "")]
    write_scores([*rows, rows[0]], ("path", "score", "quality", "group"))
    select(*options.split())
    assert "".join(sorted(tree())) == kept


def test_without_quality_the_best_of_a_group_has_the_highest_score():
    make(dict.fromkeys("ab", b"x"))
    write_scores([("a", 1, 1), ("b", 2, 1)], ("path", "score", "group"))
    select("--best-of-group")
    assert list(tree()) == ["b"]


@pytest.mark.parametrize("form", ["files", "links"])
def test_photos_keep_their_folders_and_sidecars(form, monkeypatch):
    kept = ["1/a.jpg", "1/a.NEF", "2/a.jpg", "1/a.xmp", "1/a.jpg.xmp", "2/a.TXT"]
    make({f"photos/{name}": name.encode() for name in [*kept, "1/a.b.txt", "1/b.jpg", "1/b.xmp"]})
    write_scores([(f"photos/{name}", "", 1) for name in kept[:3]])
    select("--top", "3", "--as", form)
    assert tree() == {name: name.encode() for name in kept}
    assert [Path("best", name).is_symlink() for name in kept] == [form == "links"] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("photo", "own", "others"),
    [
        ("a.jpg", "a.jpg.rrdata a.acr a_01.jpg.xmp", "a_02.jpg a_02.jpg.xmp a_01.nef.xmp"),
        ("a.jpg", "a.jpg.supplemental-metadata.json a.jpg.suppl.json", "a.jpg(1).json"),
        ("a(1).jpg", "a.jpg.supplemental-metadata(1).json a.jpg(1).json", "a.jpg.json"),
        ("a-edited.jpg", "a.jpg.supplemental-metadata.json", "a.jpg a.xmp metadata.json"),
        (f"{'x' * 41}.jpg", f"{'x' * 41}.jpg..json", ""),
        (f"{'x' * 47}.jpg", f"{'x' * 46}.json", f"{'x' * 45}.json"),
    ],
)
def test_sidecars_are_found_by_the_names_that_programs_give_them(photo, own, others):
    make(dict.fromkeys([photo, *own.split(), *others.split()], b"x"))
    write_scores([(photo, "", 1)])
    select("--top", "1")
    assert set(tree()) == {photo, *own.split()}


def test_photos_become_samples():
    make({"p/a.1.JPG": b"1", "p/a.1.txt": b"one", "p/a_1.jpg": b"2", "p/sub/b": jpeg(0)})
    write_scores([(name, "", 1) for name in ("p/a.1.JPG", "p/a_1.jpg", "p/sub/b")])
    select("--top", "3", "--as", "tars")
    expected = {"a_1.jpg": b"1", "a_1.txt": b"one", "a_1_2.jpg": b"2", "sub/b.jpg": jpeg(0)}
    assert dict(members()) == expected


@pytest.mark.parametrize("form", ["tars", "files"])
def test_no_name_collides_or_leaves_the_folder(form, tmp_path):
    stems = ["a", "A", "a_2", "../a", f"{tmp_path}/a", "x/../../b", "é" * 200, "c.jpg/d"]
    tars = [
        write_tar(Path(f"data/{t}.tar"), [(f"{s}.jpg", f"{t}{s}".encode()) for s in stems])
        for t in (0, 1)
    ]
    table = write_parquet("data/t.parquet", key=["../..", "a\0.b", "c"], jpg=[b"1", b"2", b"3"])
    score_all(*tars, table)
    select("--top", "100%", "--as", form)
    written = members() if form == "tars" else tree().items()
    images = {name: content for name, content in written if not name.endswith((".json", ".md"))}
    assert len(set(images.values())) == 19
    assert not any(".." in name or name.startswith("/") for name in images)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best", "data", "scores.csv"]


def test_captions_join_their_images_in_an_unsorted_tar():
    names = ["b.txt", "a.1.jpg", "b2.jpg", "a.2.txt", "b.jpg", "a.2.jpg", "c.txt", "a.1.txt"]
    write_tar(Path("a.tar"), [*((name, name.encode()) for name in names), ("b.json", "/link")])
    write_scores([("a.tar", "b", 1), ("a.tar", "a#2", 1)])
    assert "left out b.json" in select("--top", "2")
    assert members() == [
        *[
            ("b.txt", b"b.txt"),
            ("b.jpg", b"b.jpg"),
            ("a_2.txt", b"a.2.txt"),
            ("a_2.jpg", b"a.2.jpg"),
        ]
    ]


def test_parquet_keeps_its_columns_or_becomes_tars():
    images = pa.array([{"bytes": jpeg(n), "path": None} for n in range(3)])
    score_all(write_parquet("a.parquet", image=images, caption=["x", "y", "é"], size=[1, 2, 3]))
    select("--top", "1", "--as", "tars")
    sample = dict(members())
    assert (sample["2.jpg"], sample["2.txt"]) == (jpeg(2), "é".encode())
    assert json.loads(sample["2.json"]) == {"caption": "é", "size": 3}
    select("--top", "2", "--out", "rows")
    assert read_table("rows") == read_table("a.parquet").slice(1)


def test_every_column_of_bytes_becomes_a_member_and_the_rest_valid_json():
    image, mask = ([{"bytes": jpeg(n), "path": None}] for n in range(2))
    more = {"npy": [b"\x93"], "weight": [float("nan")], "hashes": [[b"\xff"]]}
    score_all(write_parquet("a.parquet", id=[""], mask=mask, image=image, **more))
    select("--top", "1", "--as", "tars")
    rest = json.dumps({"id": "", "weight": None, "hashes": ["/w=="]}).encode()
    expected = {"0.jpg": jpeg(0), "0.mask.jpg": jpeg(1), "0.npy": b"\x93", "0.json": rest}
    assert dict(members()) == expected


def test_parquet_with_view_types_is_selected():
    pytest.importorskip("pyarrow", "21")  # Earlier versions cannot write the input.
    image = pa.array(map(jpeg, range(3)), pa.binary_view())
    score_all(write_parquet("a.parquet", image=image, text=pa.array("abc", pa.string_view())))
    select("--top", "2")
    assert read_table("best").to_pylist() == read_table("a.parquet").to_pylist()[1:]


def test_times_with_nanoseconds_become_text():
    time, text = pa.timestamp("ns"), "1970-01-01 00:00:00.000000001"
    visits = pa.array([[{"at": 1}]], pa.list_(pa.struct({"at": time})))
    score_all(write_parquet("a.parquet", image=[jpeg(0)], at=pa.array([1], time), visits=visits))
    select("--top", "1", "--as", "tars")
    assert json.loads(dict(members())["0.json"]) == {"at": text, "visits": [{"at": text}]}


def test_a_selection_names_its_sources_as_the_scores_do(tmp_path, monkeypatch):
    make({"p/a.jpg": b"1", "elsewhere/x": b""})
    write_scores([("p/a.jpg", "", 1), (write_tar(Path("a.tar"), [("k.jpg", b"2")]), "k", 1)])
    monkeypatch.chdir("elsewhere")
    for form in "tars", "parquet":
        words = ["select", "../scores.csv", "--top=2", f"--as={form}", f"--out={form}"]
        CliRunner().invoke(main, words, catch_exceptions=False)
    assert read_table("parquet")["path"].to_pylist() == ["p/a.jpg", "a.tar"]
    assert str(tmp_path) not in Path("tars/.selection.csv").read_text()


def test_tars_become_parquet_with_every_part():
    parts = {
        "a.jpg": jpeg(0),
        "a.txt": b"\xff",
        "b.jpg": jpeg(1),
        "b.txt": b"hi\r\n",
        "b.cls": b"3",
    }
    score_all(write_tar(Path("a.tar"), parts.items()))
    select("--top", "2", "--as", "parquet")
    rows = read_table("best").to_pylist()
    assert [(r["key"], r["image"]["bytes"], r["txt"], r["other"]) for r in rows] == [
        ("a", jpeg(0), None, [{"name": "txt", "content": b"\xff"}]),
        ("b", jpeg(1), "hi\r\n", [{"name": "cls", "content": b"3"}]),
    ]


def test_keys_that_lost_their_zeros_are_found_unless_another_key_is_spelled_so():
    write_tar(Path("a.tar"), [(f"{key}.jpg", b"x") for key in ("000", "007", "012", "12")])
    write_parquet("a.parquet", key=["01", "02"], jpg=[b"1", b"2"])
    write_scores([("a.tar", "0", 1), ("a.tar", "7", 1), ("a.tar", "12", 1), ("a.parquet", "2", 1)])
    select("--top", "4")
    assert [name for name, _ in members()] == ["000.jpg", "007.jpg", "12.jpg"]
    assert read_table("best/a.parquet")["key"].to_pylist() == ["02"]


def test_a_data_set_that_has_moved_is_found_through_a_link():
    score_all(write_tar(Path("old/a.tar").absolute(), [("k.jpg", b"1")]))
    Path("old").rename("new")
    select("--top", "1", error="link their old folder")
    Path("old").symlink_to("new")
    select("--top", "1")


def test_a_changed_source_is_refused_and_leaves_nothing():
    rows = img2dataset(Path("data"), 2, 2)
    last = Path(rows[-1][0])
    write_scores([(*row, 1) for row in rows])
    os.utime("scores.csv", (0, 0))
    select("--top", "4", error="changed after scores.csv was written")
    select("--top", "4", "--allow-changed", "--out", "allowed")
    last.write_bytes(last.read_bytes()[:3072])
    select("--top", "4", "--allow-changed", error="cut short")
    write_tar(last, [(f"{rows[2][1]}.jpg", b"x"), (f"{rows[3][1]}.txt", b"x")])
    select("--top", "4", "--allow-changed", error=f"lacks 1 chosen sample ({rows[3][1]})")
    last.unlink()
    select("--top", "4", error="Cannot find 1 chosen file")


@pytest.mark.parametrize(
    ("rows", "options", "error"),
    [
        ([("a", "", 1)], "", "Say which"),
        ([("a", "", 1)], "--top 0.1", "Give a count"),
        ([("a", "", 1)], "--top 101%", "Give a count"),
        ([("a", "", 1)], "--min-score 2", "the highest is 1"),
        ([("a", "", 1)], "--best-of-group", "has no groups"),
        ([("a", "", 1), ("a", "", 2)], "--top 1", "two different scores for a"),
        ([("a", "", "")], "--top 1", "holds no scores"),
        ([("a.tar", "", 1)], "--top 1", "gives no `key`"),
        ([("s3://b/a.jpg", "", 1)], "--top 1", "Download it"),
        ([("a.tar", "k", 1)], "--top 1 --as links", "Use --as files"),
    ],
)
def test_mistakes_are_named(rows, options, error):
    write_scores(rows)
    select(*options.split(), error=error)


def test_a_folder_with_files_is_refused_but_what_a_kill_left_is_cleared():
    make({"a": b"new", "best/.selection.foveal-partial/b": b"old"})
    write_scores([("a", "", 1)])
    select("--top", "1")
    assert tree() == {"a": b"new"}
    make({"best/a": b"edited"})
    result = CliRunner().invoke(main, ["select", "scores.csv", "--top", "1", "--out", "best"])
    assert "already holds other files" in result.stderr
    assert tree() == {"a": b"edited"}


def test_it_imports_no_torch():
    score_all(write_tar(Path("a.tar"), [("a.jpg", b"x")]))
    words = "select", "scores.csv", "--top", "1", "--out", "best"
    log = run("foveal", *words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "sqlite3" in log
    assert " torch" not in log
