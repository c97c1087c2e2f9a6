import csv
import io
import subprocess
import sys
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveal.pipeline.datasets import DATASETS, DatasetSpec, read_dataset
from foveal.runtime.errors import FovealError
from foveal.runtime.tables import formats
from tests.pipeline.datasets.copies import read, reasons, scores, touch

PHOTOS = ["a.jpg", "é, b.v2.jpg", 'sub/c; "d".png', "7.jpg"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    touch(folder, *PHOTOS)
    return folder


@st.composite
def spreadsheets(draw):
    """Rows of (photo, score or None), and the text that some spreadsheet would save for them."""
    score = st.none() | st.integers(-9999, 9999).map(lambda hundredths: hundredths / 100)
    score_of = {name: draw(score) for name in [*PHOTOS, "x.jpg"]} | {"a.jpg": 1.5}
    rows = [("a.jpg", 1.5), *draw(st.lists(st.sampled_from(list(score_of.items()))))]
    mark, case = draw(st.sampled_from(".,")), draw(st.sampled_from([str.upper, str.title]))
    order, margin = draw(st.sampled_from([1, -1])), draw(st.sampled_from([[], [""]]))
    grid = [[case("photo"), case("score")]]
    grid += [[name, "" if value is None else str(value).replace(".", mark)] for name, value in rows]
    grid = [margin + row[::order] + margin for row in grid]
    grid.insert(draw(st.integers(0, len(grid))), draw(st.sampled_from([[], ["", ""]])))
    titles = [[], [["Photo ratings, spring 2024"]], [["Name", "Ann"], ["Rows", "12"], []]]
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=draw(st.sampled_from(",;\t")),
        lineterminator=draw(st.sampled_from(["\n", "\r\n", "\r"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    ).writerows(draw(st.sampled_from(titles)) + grid)
    return rows, draw(st.sampled_from(["", "\ufeff"])) + text.getvalue()


@given(spreadsheets())
def test_any_spreadsheet_gives_the_same_labels_and_accounts_for_every_row(root, spreadsheet):
    rows, text = spreadsheet
    dataset = read("folder", root, text, scale="-100-100")
    usable = [(name, score) for name, score in rows if name in PHOTOS and score is not None]
    assert scores(dataset) == dict(reversed(usable))
    assert len(dataset.labels) + len(dataset.skipped) == len(rows)


CELLS = ["7", "a.jpg", "", "-1", "0", "1,234", "2.5", "1e999", "²", '"', "good", "test", "id", "c1"]


@pytest.mark.parametrize("dataset", DATASETS)
@given(width=st.sampled_from([2, 3, 11, 12, 15]), data=st.data())
def test_a_damaged_table_is_read_or_refused_in_one_line(root, dataset, width, data):
    rows = [["a.jpg" if dataset == "folder" else "7", *["7"] * (width - 1)] for _ in range(3)]
    label = "2" if dataset == "folder" else None
    damage = st.tuples(st.integers(0, 2), st.integers(0, width - 1), st.sampled_from(CELLS))
    for row, column, cell in data.draw(st.lists(damage, max_size=6)):
        rows[row][column] = cell
    try:
        result = read(dataset, root, "\n".join(map(";".join, rows)), label_column=label)
    except FovealError as error:
        assert "\n" not in str(error)
    else:
        low, high = result.scale.ratings[0], result.scale.ratings[-1]
        assert all(low <= score <= high for score in result.labels.scores)


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("a.jpg,1.234\n7.jpg,2", None, 1.234),
        ("a.jpg;1.234\n7.jpg;2.5", None, 1.234),
        ("photo\tscore\na.jpg\t1,5\né, b.v2.jpg\t\n7.jpg\t2,5\nx.jpg\t3,5", None, 1.5),
        ("a.jpg;1.234\n7.jpg;2,5", None, 1234),
        ("a.jpg;1,234\n7.jpg;0,125", None, 1.234),
        ("a.jpg;1,234\n7.jpg;2", "comma", 1.234),
        ("a.jpg;1,234\n7.jpg;2", "point", 1234),
        ("a.jpg;\N{MINUS SIGN}1\N{NO-BREAK SPACE}234,5\n7.jpg;2", None, -1234.5),
    ],
)
def test_the_decimal_mark_comes_from_the_whole_column(root, text, decimal, expected):
    assert (
        scores(read("folder", root, text, decimal=decimal, label_column="2"))["a.jpg"] == expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("photo;score\n\na.jpg;2\n7.jpg;1,234", r"table\.csv, line 4: '1,234'.*--decimal"),
        ("photo\tscore\na.jpg\t1.234", r"line 2: '1\.234'.*--decimal"),
        ("photo;score\na.jpg;1.5\n7.jpg;2,5", "Use one mark"),
        ("photo,score\na.jpg,4,5", "line 2: '5' lies beyond"),
        ("photo,score\na.jpg,2\n7.jpg,inf", "line 3: 'inf'.*not a number"),
        ('photo,score\n"a.jpg,2\n7.jpg,3\n', "line 2.*quotation marks"),
        ("photo,score\né.jpg,2".encode("cp1252"), "line 2.*--encoding"),
        ("photo,score\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_fault_names_its_line_value_and_remedy(root, text, message):
    with pytest.raises(FovealError, match=message):
        read("folder", root, text)


def test_units_and_totals_do_not_reach_the_scale(root):
    dataset = read("folder", root, "photo,score\n,(stars)\na.jpg,1\n7.jpg,5\nTotal,6")
    assert dataset.scale.ratings == (1, 2, 3, 4, 5)
    assert reasons(dataset) == [("", "missing"), ("Total", "missing")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_given_encoding_is_used(root, encoding):
    text = "photo\tscore\né, b.v2.jpg\t2\na.jpg\t3".encode(encoding)
    assert scores(read("folder", root, text, encoding=encoding))["é, b.v2.jpg"] == 2


def test_a_workbook_is_read_from_its_one_sheet_of_photos(root):
    book, path = openpyxl.Workbook(), root / "labels.xlsx"
    book.active.append(["Read me"])
    sheet = book.create_sheet("Spring")
    for row in (["Ratings"], [], ["Photo", "Score"], ["a.jpg", 1.234], ["7.jpg", 5]):
        sheet.append(row)
    book.save(path)
    assert scores(read_dataset(DatasetSpec("folder", root, [path]))) == {"a.jpg": 1.234, "7.jpg": 5}
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(FovealError, match="'Spring' and 'Spring Copy'"):
        read_dataset(DatasetSpec("folder", root, [path]))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.xlsx", "text"), ("a.ods", ""), ("a.json", "[1]"), ("a.json", "[" * 10**5)],
    ids=["xlsx", "ods", "json", "deep json"],
)
def test_an_unreadable_file_is_named(root, name, text):
    with pytest.raises(FovealError, match=name):
        read("folder", root, text, name)


def test_too_many_cells_are_refused(root, monkeypatch):
    monkeypatch.setattr(formats, "MAX_CELLS", 3)
    with pytest.raises(FovealError, match="and 3 cells"):
        read("folder", root, "a.jpg,1\n7.jpg,2")


CAPPED_READ = """
import resource, sys
from pathlib import Path
from foveal.pipeline.datasets import DatasetSpec, read_dataset
assert not {"torch", "pandas", "cv2"} & set(sys.modules)
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
read_dataset(DatasetSpec("folder", Path(sys.argv[1])))
"""


@pytest.mark.parametrize("name", ["huge.csv", "huge.xlsx"])
def test_a_huge_file_is_refused_under_a_memory_cap(tmp_path, monkeypatch, name):
    with (tmp_path / name).open("wb") as file:
        if name.endswith("csv"):
            file.truncate(formats.MAX_BYTES + 1)
        else:
            with zipfile.ZipFile(file, "w") as book:
                book.writestr("xl/sharedStrings.xml", "")
                book.infolist()[0].file_size = formats.MAX_BYTES + 1
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    command = [sys.executable, "-c", CAPPED_READ, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "the limit for a label file is 512 MiB" in result.stderr.splitlines()[-1]
