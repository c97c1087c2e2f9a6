"""Turns delimited text, JSON, Parquet and Excel files into numbered rows of text."""

import csv
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import is_photo
from foveal.runtime.storage import Location, storage
from foveal.runtime.tables.cells import NUMBER, PHOTO_HEADING, UNCALCULATED, plain

MAX_BYTES = 512 * 2**20
MAX_CELLS = 60_000_000
SAMPLE_ROWS = 50
SEPARATORS = "\t;,|"  # In order of preference: a comma may be a decimal mark.

NumberedRows = Iterator[tuple[int, list[str]]]


def read_rows(path: Location, encoding: str | None) -> tuple[NumberedRows, str | None]:
    """The rows, and the separator if the file is delimited text."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise FovealError(f"Foveal does not read {suffix} files. Save {path} as 'CSV UTF-8'.")
    if suffix in (".xlsx", ".xlsm", ".parquet"):
        return _parquet_rows(path) if suffix == ".parquet" else _excel_rows(path), None
    text = read_text(path, encoding)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, text), None
    return _text_rows(path, text, separator := _find_separator(text)), separator


def read_text(path: Location, encoding: str | None) -> str:
    try:
        return io.TextIOWrapper(_load(path), encoding or "utf-8").read().removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        line = getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n") + 1
        advice = "Save it as 'CSV UTF-8', or give its --encoding, such as cp1252 or utf-16."
        problem = f"{path}, line {line}: cannot read this as {encoding or 'UTF-8'} text."
        raise FovealError(f"{problem} {advice}") from None


def _find_separator(text: str) -> str:
    """The separator on the longest run of lines, so that a title does not count; else a space."""
    unquoted = re.sub(r'"[^"]*"', "x", text[: 2**16]).split("\n")
    lines = list(filter(str.strip, unquoted))[:SAMPLE_ROWS]
    marks = {s: "".join("x" if s in line else " " for line in lines) for s in SEPARATORS}
    runs = {s: max(map(len, marks[s].split()), default=0) for s in SEPARATORS}
    return next((s for s in runs if runs[s] == max(runs.values()) >= min(2, len(lines))), " ")


def _text_rows(path: Location, text: str, separator: str) -> NumberedRows:
    """Read with `csv`, since pyarrow has no line numbers and lets an open quote pass."""
    lines = map(str.strip, io.StringIO(text)) if separator == " " else io.StringIO(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            # Two stray quotes make one valid cell of all the rows between them.
            for cell in row if reader.line_num > line else ():
                parts = [part.strip() for part in re.split(f"[\n{separator}]", cell)]
                holds_a_row = "\n" in cell and cell.count(separator) >= max(1, len(row) - 1)
                if holds_a_row and any(is_photo(part) or NUMBER.fullmatch(part) for part in parts):
                    raise csv.Error(f"a quoted cell runs on to line {reader.line_num}")
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        problem = f"cannot read this row ({error}). Check its quotation marks."
        raise FovealError(f"{path}, line {line}: {problem}") from None


def _json_rows(path: Location, text: str) -> NumberedRows:
    """From a list of objects, or from one object on each line."""
    is_list = text.lstrip().startswith("[")
    items = {}
    for line, part in enumerate([text] if is_list else text.split("\n"), 1):
        try:
            items[line] = json.loads(part.strip() or "{}")
        except (ValueError, RecursionError) as error:
            place = f"{path}, line {line - 1 + getattr(error, 'lineno', 1)}"
            raise FovealError(f"{place}: write a JSON list, or one object per line.") from None
    return _object_rows(path, dict(enumerate(items[1], 1)) if is_list else items)


def _parquet_rows(path: Location) -> NumberedRows:
    import pyarrow.parquet  # Slow to import, and most tables are text.

    try:
        file = pyarrow.parquet.ParquetFile(_load(path))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        size = sum(group.total_byte_size for group in groups)
        check_size(path, size, file.metadata.num_rows * file.metadata.num_columns)
        return _object_rows(path, dict(enumerate(file.read().flatten().to_pylist(), 1)))
    except (pyarrow.ArrowException, OSError):
        raise FovealError(f"{path} is not readable Parquet. Save it again.") from None


def _object_rows(path: Location, items: dict[int, Any]) -> NumberedRows:
    """A header, then a row for each object. A list under `key` becomes `key_1`, `key_2`, ..."""
    for item in items.values():
        if not isinstance(item, dict):
            raise FovealError(f"{path} must hold a list of objects, one for each photo.")
        for key in [key for key, value in item.items() if isinstance(value, list)]:
            item.update((f"{key}_{n}", value) for n, value in enumerate(item.pop(key), 1))
    yield 0, (header := list({key: None for item in items.values() for key in item}))
    yield from ((n, list(map(_cell, map(item.get, header)))) for n, item in items.items())


def _excel_rows(path: Location) -> NumberedRows:
    """The only sheet with data, or the only one with a cell about photos near its top."""
    from openpyxl import load_workbook  # Slow to import.

    def relevance(sheet: Any) -> tuple[bool, bool]:
        sheet.reset_dimensions()  # Some programs record a wrong size.
        top = [_cell(v) for row in islice(filter(any, sheet.values), SAMPLE_ROWS) for v in row]
        return any(is_photo(c) or re.fullmatch(PHOTO_HEADING, plain(c)) for c in top), any(top)

    try:
        archive = zipfile.ZipFile(file := _load(path))
        check_size(path, sum(part.file_size for part in archive.infolist()))
        # A program that cannot calculate leaves the result of every formula empty or 0.
        parts = (archive.read(name) for name in archive.namelist() if "sheets/" in name)
        results = {value for xml in parts for value in re.findall(rb"</f>(?:<v>([^<]*))?", xml)}
        book = load_workbook(file, read_only=True, data_only=not results <= {b"", b"0"})
        sheet, *others = sorted(book.worksheets, key=relevance, reverse=True)
        if others and relevance(others[0]) == relevance(sheet) != (False, False):
            names = f"{sheet.title!r} and {others[0].title!r}"
            raise FovealError(f"{path} has data on the sheets {names}. Save one as its own file.")
        for number, row in enumerate(sheet.rows, 1):
            yield number, [UNCALCULATED if c.data_type == "f" else _cell(c.value) for c in row]
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, TypeError, ValueError):
        raise FovealError(f"{path} is not a readable workbook. Save it as 'CSV UTF-8'.") from None


def _cell(value: object) -> str:
    return "" if value is None or isinstance(value, bytes) else str(value)


def _load(path: Location) -> io.BytesIO:
    if (size := storage(path).size()) is None:
        raise FovealError(f"There is no file {path}. Check the path.")
    check_size(path, size)
    return io.BytesIO(path.read_bytes())


def check_size(path: Location, size: int = 0, cells: int = 0) -> None:
    if size > MAX_BYTES or cells > MAX_CELLS:
        limit = f"the limit for a label file is {MAX_BYTES >> 20} MiB and {MAX_CELLS:,} cells"
        raise FovealError(f"{path} is too large: {limit}. Check the path, or drop unused columns.")
