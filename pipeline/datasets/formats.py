"""Turns delimited text, JSON and Excel files into numbered rows of text."""

import csv
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from typing import Any

from foveal.runtime.errors import FovealError
from foveal.runtime.urls import Location, file_size

MAX_BYTES = 512 * 2**20
SAMPLE_ROWS = 50
# In order of preference: a comma may be a decimal mark, and the others cannot.
SEPARATORS = "\t;,|"

NumberedRows = Iterator[tuple[int, list[str]]]


def read_text(path: Location, encoding: str | None) -> str:
    try:
        return io.TextIOWrapper(_load(path), encoding or "utf-8").read().removeprefix("\ufeff")
    except LookupError:
        raise FovealError(f"Unknown --encoding {encoding!r}. Try cp1252 or utf-16.") from None
    except UnicodeError as error:
        undecoded = getattr(error, "object", b"")[: getattr(error, "start", 0)]
        line = undecoded.count(b"\n") + 1
        raise FovealError(
            f"{path}, line {line}: this is not {encoding or 'UTF-8'} text. Save the table as "
            "'CSV UTF-8', or give its --encoding, such as cp1252 or utf-16."
        ) from None


def find_separator(text: str) -> str:
    """The separator on the longest run of lines, so that a title does not count; else a space."""
    unquoted = re.sub(r'"[^"]*"', "x", text[: 2**16])
    lines = list(islice(filter(str.strip, unquoted.split("\n")), SAMPLE_ROWS))

    def longest_run(separator: str) -> int:
        runs = groupby(separator in line for line in lines)
        return max((len(list(run)) for present, run in runs if present), default=0)

    best = max(SEPARATORS, key=longest_run)
    return best if longest_run(best) >= min(2, len(lines)) else " "


def text_rows(path: Location, text: str, separator: str) -> NumberedRows:
    lines: Iterator[str] = io.StringIO(text)
    if separator == " ":
        lines = map(str.strip, lines)
    # Strict, because a quote left open would swallow the rows below it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise FovealError(
            f"{path}, line {line}: cannot read this row ({error}). Check its quotation marks."
        ) from None


def json_rows(path: Location, text: str) -> NumberedRows:
    """A header, then a row for each object. A list under `key` becomes `key_1`, `key_2`, ..."""
    try:
        items = json.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise FovealError(f"{path} is not valid JSON ({error}). Mend it or use CSV.") from None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise FovealError(f"{path} must hold a list of objects, one for each photo.")
    lengths: dict[str, int] = {}
    for item in items:
        for key, value in item.items():
            lengths[key] = max(lengths.get(key, 0), len(value) if isinstance(value, list) else 0)
    yield 0, [f"{key}_{n + 1}" if k else key for key, k in lengths.items() for n in range(k or 1)]
    for number, item in enumerate(items, 1):
        row: list[str] = []
        for key, length in lengths.items():
            value = item.get(key)
            cells = list(map(_cell, value)) if isinstance(value, list) else [_cell(value)]
            row += cells + [""] * ((length or 1) - len(cells))
        yield number, row


def excel_rows(path: Location, is_about_photos: Callable[[str], bool]) -> NumberedRows:
    """The only sheet with data, or the only one with a cell about photos near its top."""
    import openpyxl  # Slow to import, and most tables are text.

    try:
        with _load(path) as file:
            _check_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            book: Any = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs record a wrong size.
            filled = [sheet for sheet in book.worksheets if any(map(any, sheet.values))]
            filled = [s for s in filled if any(map(is_about_photos, _top_cells(s)))] or filled
            if len(filled) > 1:
                raise FovealError(
                    f"{path} has data on the sheets {filled[0].title!r} and {filled[1].title!r}. "
                    "Save the one with the labels as a file of its own."
                )
            for number, row in enumerate(filled[0].values if filled else (), 1):
                yield number, list(map(_cell, row))
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, TypeError, ValueError):
        raise FovealError(f"{path} is not a readable workbook. Save it as 'CSV UTF-8'.") from None


def _top_cells(sheet: Any) -> list[str]:
    return [_cell(value) for row in islice(sheet.values, SAMPLE_ROWS) for value in row]


def _cell(value: object) -> str:
    return "" if value is None else str(value)


def _load(path: Location) -> io.BytesIO:
    if (size := file_size(path)) is None:
        raise FovealError(f"There is no file {path}. Check the path.")
    _check_size(path, size)
    return io.BytesIO(path.read_bytes())


def _check_size(path: Location, size: int) -> None:
    if size > MAX_BYTES:
        raise FovealError(
            f"{path} holds {size / 2**20:,.0f} MiB, and the limit for a label file is "
            f"{MAX_BYTES >> 20} MiB. Check that it is the right file, or drop unused columns."
        )
