import io
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from foveal.runtime.errors import FovealError
from foveal.tools import Score
from foveal.tools.score_files.writer import Columns, choose_format, write_scores

NAMES = ["=1+1.jpg", "#N/A", "007", "é_x1024_.jpg", "a\x1b\udcff.jpg"]
HEADER = ("path", "score", "spread", "percentile", "p_bad", "p_good")
CONTENT = {"width": 4032, "height": 3024, "fingerprint": "abc", "model_id": "xyz"}


def written(form):
    scores = (Score(name, 0.75, None, 50.0, (0.25, 0.75), **CONTENT) for name in NAMES)
    file = io.BytesIO()
    write_scores(scores, Columns(["bad", "good"]), form, file)
    file.seek(0)
    return file


def test_json_lines_hold_what_json_does():
    rows = list(map(json.loads, written("jsonl")))
    assert rows == json.load(written("json")) and [row["path"] for row in rows] == NAMES


def test_parquet_is_written_a_group_at_a_time(monkeypatch):
    monkeypatch.setattr("foveal.tools.score_files.writer.PARQUET_GROUP_ROWS", 2)
    file = pyarrow.parquet.ParquetFile(written("parquet"))
    assert file.num_row_groups == 3
    assert file.read().to_pylist() == [
        dict(zip(HEADER, (name, 0.75, None, 50, 0.25, 0.75), strict=True)) | CONTENT
        for name in [*NAMES[:-1], "a\x1b\\udcff.jpg"]
    ]


def test_names_stay_text_in_a_workbook():
    sheet = openpyxl.load_workbook(written("xlsx")).active
    rows = [(name, 0.75, None, 50, 0.25, 0.75) for name in [*NAMES[:-1], "a\\x1b\\udcff.jpg"]]
    assert list(sheet.values) == [(*HEADER, *CONTENT), *((*r, *CONTENT.values()) for r in rows)]
    assert {cell.data_type for cell in sheet["A"]} == {"s"}


@pytest.mark.parametrize(
    ("given", "name", "form"),
    [(None, "x.XLSX", "xlsx"), (None, "x", "table"), ("csv", "x.txt", "csv")],
)
def test_the_suffix_names_the_format(given, name, form):
    assert choose_format(given, Path(name)) == form


@pytest.mark.parametrize(
    ("given", "name"), [(None, "x.xls"), (None, "x.csv.gz"), ("csv", "x.tsv"), ("json", "x.jsonl")]
)
def test_a_file_never_gets_a_format_that_its_suffix_does_not_name(given, name):
    with pytest.raises(FovealError, match=Path(name).suffix):
        choose_format(given, Path(name))
