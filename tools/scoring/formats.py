"""The output formats of `foveal score`. Each streams, so memory never holds all the scores."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from foveal.runtime.errors import FovealError
from foveal.runtime.text import as_csv, printable
from foveal.runtime.threads import in_batches
from foveal.train.builtin import heads_of

if TYPE_CHECKING:  # It imports torch, and a wrong --out is refused before that.
    from foveal.tools.scoring.score import Score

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
PARQUET_GROUP_ROWS = 20_000
EXCEL_ROWS = 1_048_576
INSIDE_EXCEL_ESCAPE = re.compile("(?<=_)(?=x[0-9A-Fa-f]{4}_)")
NOT_XML = {0xFFFE: r"\ufffe", 0xFFFF: r"\uffff"}


@dataclass(frozen=True)
class Columns:
    """What decides the columns: the names of the ratings, and the built-in model if one scored."""

    ratings: list[str]
    builtin: str | None = None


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


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, DIGITS)


def _header(columns: Columns) -> list[str]:
    names = ["path", *FIGURES, *(f"p_{name}" for name in columns.ratings)]
    return [*names, *heads_of(columns.builtin), "model"] if columns.builtin else names


def _builtin_fields(score: Score) -> dict[str, float | str | None]:
    """What a built-in model adds to a run's fields."""
    heads = {name: _rounded(getattr(score, name)) for name in heads_of(score.model)}
    return {**heads, "model": score.model} if score.model else {}


def _cells(score: Score) -> list[float | str | None]:
    """A row's cells after its path."""
    numbers = *(getattr(score, name) for name in FIGURES), *(score.distribution or ())
    return [*map(_rounded, numbers), *_builtin_fields(score).values()]


def _as_json(score: Score) -> str:
    figures = {name: _rounded(getattr(score, name)) for name in FIGURES}
    distribution = list(map(_rounded, score.distribution or ()))
    fields = {"path": score.path, **figures, "distribution": distribution}
    return json.dumps(fields | _builtin_fields(score))


def _table(scores: Iterable[Score], columns: Columns) -> Iterator[str]:
    def cell(value: float | None, digits: int, width: int) -> str:
        return ("-" if value is None else f"{value:.{digits}f}").rjust(width)

    width, heads = max(len(columns.ratings), len("votes")), heads_of(columns.builtin)
    titles = "".join(f"{name:>7}  " for name in (*heads, "model")) if heads else ""
    yield f"  score  spread  percentile  {'votes':{width}}  {titles}path\n"
    for score in scores:
        shares = score.distribution or ()
        bars = "".join(BARS[round(share / max(shares) * (len(BARS) - 1))] for share in shares)
        figures = cell(score.score, 3, 7) + cell(score.spread, 2, 8) + cell(score.percentile, 0, 12)
        added = [*(cell(getattr(score, name), 2, 7) for name in heads), score.model]
        more = "".join(f"{text:>7}  " for text in added if text)
        yield f"{figures}  {bars:{width}}  {more}{printable(str(score.path))}\n"


def _csv(scores: Iterable[Score], columns: Columns) -> Iterator[str]:
    yield as_csv([_header(columns)])
    for score in scores:
        yield as_csv([[score.path, *_cells(score)]])


def _json(scores: Iterable[Score], columns: Columns) -> Iterator[str]:
    for number, score in enumerate(scores):
        yield (",\n" if number else "[\n") + _as_json(score)
    yield "\n]\n"


def _jsonl(scores: Iterable[Score], columns: Columns) -> Iterator[str]:
    return (_as_json(score) + "\n" for score in scores)


def _parquet(scores: Iterable[Score], columns: Columns, file: BinaryIO) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    texts = "path", "model"
    schema = pa.schema({n: pa.string() if n in texts else pa.float64() for n in _header(columns)})
    # File names can hold bytes that are not UTF-8.
    rows = ([str(s.path).encode(errors="backslashreplace"), *_cells(s)] for s in scores)
    with ParquetWriter(file, schema) as writer:
        for group in in_batches(rows, PARQUET_GROUP_ROWS):
            writer.write_table(pa.table(list(zip(*group, strict=True)), schema=schema))


def _xlsx(scores: Iterable[Score], columns: Columns, file: BinaryIO) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.rich_text import CellRichText

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Scores")
    sheet.append(_header(columns))
    for score in scores:
        # Excel would read the `_x1024_` of a name as one character, unless it spans two runs.
        runs = INSIDE_EXCEL_ESCAPE.split(printable(str(score.path)).translate(NOT_XML))
        name = WriteOnlyCell(sheet)
        name.value = CellRichText(runs) if runs[1:] else runs[0]
        name.data_type, name.quotePrefix = "s", True  # Never a formula, even once edited.
        sheet.append([name, *_cells(score)])
    workbook.save(file)


TEXT_FORMATS: dict[str, Callable[[Iterable[Score], Columns], Iterator[str]]] = {
    "table": _table,
    "csv": _csv,
    "json": _json,
    "jsonl": _jsonl,
}
BINARY_FORMATS = {"parquet": _parquet, "xlsx": _xlsx}
