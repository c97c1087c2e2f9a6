"""The output formats of `foveal score`. Each streams, so memory never holds all the scores."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from foveal.runtime.errors import FovealError
from foveal.runtime.text import as_csv, printable
from foveal.runtime.threads import in_batches
from foveal.tools.score_files.row import LETTERS, SIZES, TEXTS, Score
from foveal.train.builtin import heads_of

DIGITS = 4
BARS = " ▁▂▃▄▅▆▇█"
FIGURES = ("score", "spread", "percentile")
SUFFIXES = {
    ".csv": "csv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
PARQUET_GROUP_ROWS, ROWS_WITH_FEATURES = 20_000, 1000
EXCEL_ROWS = 1_048_576
INSIDE_EXCEL_ESCAPE = re.compile("(?<=_)(?=x[0-9A-Fa-f]{4}_)")
NOT_XML = {0xFFFE: r"\ufffe", 0xFFFF: r"\uffff"}


@dataclass(frozen=True)
class Columns:
    """What decides the columns: the names of the ratings, and the built-in model if one scored."""

    ratings: list[str]
    builtin: str | None = None
    data_set: bool = False  # Rows have a `key`, and a bad sample has a row with its `error`.
    groups: bool = False
    features: bool = False

    @cached_property
    def first(self) -> tuple[str, ...]:
        """The fields of a `Score` that come before its distribution."""
        return ("path", "key", *FIGURES) if self.data_set else ("path", *FIGURES)

    @cached_property
    def last(self) -> tuple[str, ...]:
        """Those that come after it."""
        builtin = (*heads_of(self.builtin), "model") if self.builtin else ()
        group = ("group",) if self.groups else ()
        features = ("features",) if self.features else ()
        if self.data_set:
            return (*builtin, *group, "error", *SIZES, *LETTERS, "image_column", *features)
        return (*builtin, *group, *SIZES, *LETTERS, *features)

    @property
    def header(self) -> list[str]:
        return [*self.first, *(f"p_{name}" for name in self.ratings), *self.last]


def choose_format(given: str | None, file: Path | None) -> str:
    """The format that the file's suffix names. With `.txt` or no suffix, it is the `given` one."""
    suffix = file.suffix.lower() if file else ""
    if suffix in ("", ".txt"):
        return given or "table"
    if suffix not in SUFFIXES:
        raise FovealError(
            f"Foveal does not write scores as {suffix}. End --out in {', '.join(SUFFIXES)} or .txt."
        )
    if given not in (None, SUFFIXES[suffix]):
        raise FovealError(
            f"--format {given} contradicts the suffix of {file}. Change one, or drop --format."
        )
    return SUFFIXES[suffix]


def write_scores(scores: Iterable[Score], columns: Columns, form: str, file: BinaryIO) -> None:
    """Write scores to an open file in the format `form`."""
    if form in BINARY_FORMATS:
        BINARY_FORMATS[form](scores, columns, file)
    else:
        file.writelines(piece.encode() for piece in TEXT_FORMATS[form](scores, columns))


def _rounded(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [round(share, DIGITS) for share in value]
    return round(value, DIGITS) if isinstance(value, float) else value


def _cells(score: Score, columns: Columns) -> list[Any]:
    first = [_rounded(getattr(score, name)) for name in columns.first]
    last = [_rounded(getattr(score, name)) for name in columns.last]
    return [*first, *(_rounded(score.distribution) or [None] * len(columns.ratings)), *last]


def _as_json(score: Score, columns: Columns) -> str:
    names = (*columns.first, "distribution", *columns.last)
    return json.dumps({name: _rounded(getattr(score, name)) for name in names})


def _table(scores: Iterable[Score], columns: Columns) -> Iterator[str]:
    def cell(value: float | None, digits: int, width: int) -> str:
        return ("-" if value is None else f"{value:.{digits}f}").rjust(width)

    width, heads = max(len(columns.ratings), len("votes")), heads_of(columns.builtin)
    labels = [name for name in columns.last if name in ("model", "group")]
    titles = "".join(f"{name:>7}  " for name in (*heads, *labels))
    names = "path  key  error" if columns.data_set else "path"
    yield f"  score  spread  percentile  {'votes':{width}}  {titles}{names}\n"
    for score in scores:
        shares = score.distribution or ()
        bars = "".join(BARS[round(share / max(shares) * (len(BARS) - 1))] for share in shares)
        figures = cell(score.score, 3, 7) + cell(score.spread, 2, 8) + cell(score.percentile, 0, 12)
        added = [cell(getattr(score, name), 2, 7) for name in heads]
        added += [(score.model if n == "model" else score.group_number) or "-" for n in labels]
        more = "".join(f"{text:>7}  " for text in added)
        names = "  ".join(filter(None, (score.path, score.key, score.error)))
        yield f"{figures}  {bars:{width}}  {more}{printable(names)}\n"


def _csv(scores: Iterable[Score], columns: Columns) -> Iterator[str]:
    yield as_csv([columns.header])
    for score in scores:
        yield as_csv([_cells(score, columns)])


def _json(scores: Iterable[Score], columns: Columns) -> Iterator[str]:
    for number, score in enumerate(scores):
        yield (",\n" if number else "[\n") + _as_json(score, columns)
    yield "\n]\n"


def _jsonl(scores: Iterable[Score], columns: Columns) -> Iterator[str]:
    return (_as_json(score, columns) + "\n" for score in scores)


def _parquet(scores: Iterable[Score], columns: Columns, file: BinaryIO) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    def encoded(cell: Any) -> Any:  # Names can hold bytes that are not UTF-8.
        return cell.encode(errors="backslashreplace") if isinstance(cell, str) else cell

    types = dict.fromkeys(TEXTS, pa.string()) | dict.fromkeys(SIZES, pa.int64())
    types["features"] = pa.list_(pa.float32())
    schema = pa.schema({name: types.get(name, pa.float64()) for name in columns.header})
    rows = (list(map(encoded, _cells(score, columns))) for score in scores)
    with ParquetWriter(file, schema) as writer:
        for group in in_batches(
            rows, ROWS_WITH_FEATURES if columns.features else PARQUET_GROUP_ROWS
        ):
            writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))


def _xlsx(scores: Iterable[Score], columns: Columns, file: BinaryIO) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.rich_text import CellRichText

    def text_cell(text: str) -> Any:
        # Excel would read the `_x1024_` of a name as one character, unless it spans two runs.
        runs = INSIDE_EXCEL_ESCAPE.split(printable(text).translate(NOT_XML))
        cell = WriteOnlyCell(sheet)
        cell.value = CellRichText(runs) if runs[1:] else runs[0]
        cell.data_type, cell.quotePrefix = "s", True  # Never a formula, even once edited.
        return cell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Scores")
    sheet.append(columns.header)
    for score in scores:
        sheet.append([text_cell(c) if isinstance(c, str) else c for c in _cells(score, columns)])
    workbook.save(file)


TEXT_FORMATS: dict[str, Callable[[Iterable[Score], Columns], Iterator[str]]] = {
    "table": _table,
    "csv": _csv,
    "json": _json,
    "jsonl": _jsonl,
}
BINARY_FORMATS = {"parquet": _parquet, "xlsx": _xlsx}
