"""Reads what `foveal score` wrote, and finds the files that it names."""

import codecs
import io
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from foveal.runtime.errors import FovealError
from foveal.runtime.tables import formats
from foveal.runtime.tables.cells import plain, to_number
from foveal.runtime.tables.formats import SAMPLE_ROWS
from foveal.runtime.text import command, unescape_formula
from foveal.shards.containers import is_tar
from foveal.tools.score_files.row import LETTERS, SIZES, TEXTS, Score

NUMBERS = ("score", "beauty", "quality")
NO_SCORE = "no score"
SUMMARY_ROWS = ("total", "grand total", "sum", "average", "mean")
SHARE = re.compile(r"p_(-?[\d.]+|low|high|bad|good)")
THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[,.]\d{3}")
PATHS_TO_TRY = 1000
# Bytes of a name that are not UTF-8 are written as escapes. So are control characters, in Excel.
ESCAPED_BYTE = re.compile(r"\\udc[89a-f][0-9a-f]")
ESCAPED_IN_EXCEL = re.compile(r"\\([tnr]|x[01789][0-9a-f]|u(20[26][0-9a-e]|dc[0-9a-f]{2}|fff[ef]))")

Find = Callable[[str], str]  # Says where a row's `path` leads, as `ScoredFiles.resolve` does.


def read_scores(path: Path) -> Iterator[Score]:
    """Yield the rows of a CSV, JSON, JSON Lines, Parquet or Excel file of scores, in order.

    Each has a `path`, as it was written, and either a `score` or an `error`. Its spread, percentile
    and distribution are not read.
    """
    return (score for score, _ in read_figures(path, ()))


def read_figures(path: Path, columns: Sequence[str]) -> Iterator[tuple[Score, list[float | None]]]:
    """Yield each row with its numbers in these columns, which may be the user's own."""
    if path.is_dir() or is_tar(path.name):
        words = command("foveal", "score", path, "--out", "scores.csv")
        raise FovealError(f"{path} is not a file of scores. Run `{words}`, and give scores.csv.")
    if not path.is_file():
        raise FovealError(f"There is no file {path}. Give the file that `foveal score` wrote.")
    previous = None  # The first row with a `model_id`, and until then the latest row.
    try:
        for line, record in _records(path):
            try:
                score = _to_score(record)
                figures = [] if score.error else [_figure(score, record, c) for c in columns]
            except ValueError as problem:
                raise FovealError(f"{path}, row {line}: {problem}. Fix or delete it.") from None
            if not score.error:
                if previous and _is_other_model(previous, score):
                    raise FovealError(
                        f"{path} has scores by {_model_name(previous)} and by {_model_name(score)},"
                        " which cannot be ranked together. Score all the photos with one model."
                    )
                if not (previous and previous.model_id):
                    previous = score
            yield score, figures
    except UnicodeError:
        raise FovealError(f"Cannot read {path} as UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _is_other_model(one: Score, other: Score) -> bool:
    """A row with no `model_id` goes with another only by the name of a built-in model."""
    if one.model_id and other.model_id:
        return one.model_id != other.model_id
    return one.model != other.model or (not one.model and one.model_id != other.model_id)


def _model_name(score: Score) -> str:
    if not score.model_id:
        return score.model or "an unnamed model"
    return f"{score.model or 'a run'} ({score.model_id})"


class ScoredFiles:
    """Finds the files that a file of scores names, wherever the user is now.

    Relative paths all start in one folder: the current one, or else the nearest at or above the
    file of scores that has them. If those two hold different files of one name, it is an error.
    """

    def __init__(self, scores: Path) -> None:
        self._scores = scores

    def resolve(self, path: str) -> str:
        """Where a row's `path` leads: a path or a URL. The file may be gone since."""
        return str(self._root / path) if _is_relative(path) else path

    @cached_property
    def _root(self) -> Path:
        folders = list(Path(os.path.abspath(self._scores)).parents)  # noqa: PTH100 - keeps links
        paths = filter(_is_relative, (str(score.path) for score in read_scores(self._scores)))
        while names := set(islice(paths, PATHS_TO_TRY)):
            beside = next((folder for folder in folders if _found(folder, names)), None)
            if not (here := _found(Path(), names)):
                if beside:
                    return beside
                continue
            if beside and _found(beside, names) != here:
                raise FovealError(
                    f"The paths in {self._scores} fit files in both {Path.cwd()} and {beside}. "
                    "Move it to the folder where `foveal score` ran, and run this command there."
                )
            break
        return Path()


def _is_relative(path: str) -> bool:
    return "://" not in path and not os.path.isabs(path)  # noqa: PTH117 - a Path is slow to make


def _found(folder: Path, names: Iterable[str]) -> set[str]:
    """The real paths of those names that exist in the folder."""
    return set(map(os.path.realpath, filter(os.path.exists, (folder / name for name in names))))


def _records(path: Path) -> formats.NumberedObjects:
    """The format is told by content, since a redirected `--format json` can have any name."""
    with path.open("rb") as file:
        start = file.read(64).removeprefix(codecs.BOM_UTF8).lstrip()
        file.seek(0)
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        if start.startswith(b"PAR1"):
            rows = formats.parquet_rows(path, file, without="features")  # They take gigabytes.
            yield from _table_records(path, rows, ESCAPED_BYTE)
        elif path.suffix.lower() in formats.WORKBOOKS + formats.OTHER_SPREADSHEETS:
            yield from _table_records(path, formats.read_rows(path, None)[0], ESCAPED_IN_EXCEL)
        elif start.startswith((b"[", b"{")):
            yield from formats.json_objects(path, text)
        else:
            yield from _table_records(path, _csv_rows(path, text), ESCAPED_BYTE)


def _csv_rows(path: Path, text: TextIO) -> formats.NumberedRows:
    separator = formats.find_separator(text)
    if separator == " ":  # The table for a terminal, whose figures are rounded.
        return
    # A name may start with a space, so spaces are dropped only if the header has them too.
    headers = (row for row in islice(text, SAMPLE_ROWS) if _is_header(row.split(separator)))
    padded = f"{separator} " in next(headers, "")
    text.seek(0)
    for line, row in formats.text_rows(path, text, separator, padded):
        yield line, list(map(unescape_formula, row)) if "'" in "".join(row) else row


def _is_header(row: Sequence[object]) -> bool:
    return {"path", "score"} <= {plain(cell) for cell in row if isinstance(cell, str)}


def _table_records(
    path: Path, rows: Iterator[tuple[int, Sequence[Any]]], escaped: re.Pattern[str]
) -> formats.NumberedObjects:
    header = next((row for _, row in islice(rows, SAMPLE_ROWS) if _is_header(row)), None)
    if header is None:
        raise FovealError(
            f"{path} has no columns `path` and `score`. "
            "Give a .csv, .json, .jsonl, .parquet or .xlsx file that `foveal score --out` wrote."
        )
    names = [cell if SHARE.fullmatch(cell) else _as_name(cell) for cell in header]
    if twice := [name for name in (*NUMBERS, *SIZES, *TEXTS) if names.count(name) > 1]:
        raise FovealError(f"{path} has two columns called `{twice[0]}`. Rename or delete one.")
    # Spreadsheets drop empty cells at the end of a row, but a row with a score has its shares.
    shortest = max((n for n, name in enumerate(header, 1) if SHARE.fullmatch(name)), default=0)
    for line, row in rows:
        record = dict(zip(names, row, strict=False))
        label = str(record.get("path") or "").strip()
        is_summary = label.lower() in SUMMARY_ROWS and not Path(label).is_file()
        # Files that were joined repeat the header.
        if row == header or is_summary or not (label or any(str(c or "").strip() for c in row)):
            continue
        if record.get("score") == "score":
            raise FovealError(
                f"{path}, row {line}: it joins files with different columns. "
                "Score all the photos with one model and the same options."
            )
        if any(row[len(names) :]) or (len(row) < shortest and record.get("score")):
            problem = f"has {len(row)} cells under {len(names)} headings"
            raise FovealError(f"{path}, row {line}: it {problem}. Fix or delete it.")
        for name in "path", "key":
            if isinstance(cell := record.get(name), str) and "\\" in cell:
                record[name] = escaped.sub(lambda m: m[0].encode().decode("unicode_escape"), cell)
        yield line, record


def _to_score(record: dict[str, Any]) -> Score:
    fields: dict[str, Any] = {n: str(c) for n in TEXTS if (c := record.get(n)) not in (None, "")}
    path = fields.get("path")
    if not path or "\0" in path:
        raise ValueError("it has no `path`")
    fields |= {n: fields[n].strip().lower() or None for n in LETTERS if n in fields}
    error = fields.pop("error", NO_SCORE)
    score, beauty, quality = map(_number, map(record.get, NUMBERS))
    if score is None:
        return Score(path, error=error, model=fields.get("model"), key=fields.get("key"))
    width, height = map(_size, map(record.get, SIZES))
    return Score(score=score, beauty=beauty, quality=quality, width=width, height=height, **fields)


@cache
def _as_name(heading: str) -> str:
    return plain(heading).replace(" ", "_")


def _figure(score: Score, record: dict[str, Any], column: str) -> float | None:
    if (name := _as_name(column)) in NUMBERS or name in SIZES:
        return getattr(score, name)
    cell = record.get(column, record.get(name))
    is_foveals = hasattr(score, name) or SHARE.fullmatch(column)
    if not is_foveals and isinstance(cell, str) and THOUSANDS.fullmatch(cell.strip()):
        has_decimal_commas = "," in str(record["score"])
        if "," in cell or has_decimal_commas:
            raise ValueError(f"the mark in `{column}`, {cell}, may be for decimals or thousands")
    return _number(cell)


def _size(cell: Any) -> int | None:
    """A whole number, which a spreadsheet may have saved as `4,032` or `4032.00`."""
    if cell is None or isinstance(cell, int):
        return cell
    if not (digits := str(cell)).isdecimal():
        digits = re.sub(r"[.,]00?$|[.,'’\s]", "", digits.strip())  # noqa: RUF001 - a Swiss mark
    return int(digits) if digits.isdecimal() and len(digits) < 10 else None


def _number(cell: Any) -> float | None:
    """No figure reaches the thousands, so a comma is a decimal mark."""
    if cell is None or cell == "":
        return None
    try:
        number: float | None = float(cell)
    except (ValueError, TypeError):
        number = to_number(str(cell), "comma" if "," in str(cell) else "point")
    if number is None or math.isinf(number):
        raise ValueError(f"{str(cell)[:60]!r} is not a number")
    return None if math.isnan(number) else number
