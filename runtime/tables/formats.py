"""Reads delimited text, JSON, Parquet and Excel files as numbered rows, a few at a time.

`read_rows` is for a table that will be held in memory, so it limits the file's size.
"""

import csv
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, BinaryIO, TextIO

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import is_photo
from foveal.runtime.storage import Location, storage
from foveal.runtime.tables.cells import NUMBER, PHOTO_HEADING, UNCALCULATED, plain

MAX_BYTES = 512 * 2**20
MAX_CELLS = 60_000_000
SAMPLE_ROWS = 50
SEPARATORS = "\t;,|"  # In order of preference: a comma may be a decimal mark.
WORKBOOKS, OTHER_SPREADSHEETS = (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods", ".numbers")
CHUNK = 2**16  # Characters.
PARQUET_BATCH_ROWS = 8192
BETWEEN_OBJECTS = re.compile(r"[][,\s]*")

NumberedRows = Iterator[tuple[int, list[str]]]
NumberedObjects = Iterator[tuple[int, dict[str, Any]]]


def read_rows(path: Location, encoding: str | None) -> tuple[NumberedRows, str | None]:
    """The rows as text, and the separator if the file is delimited text."""
    suffix = path.suffix.lower()
    if suffix in OTHER_SPREADSHEETS:
        raise FovealError(f"Foveal does not read {suffix} files. Save {path} as 'CSV UTF-8'.")
    if suffix in WORKBOOKS:
        return _excel_rows(path), None
    if suffix == ".parquet":
        rows = parquet_rows(path, _load(path), is_limited=True)
        _, header = next(rows)
        return _as_rows((n, dict(zip(header, row, strict=True))) for n, row in rows), None
    text = io.StringIO(read_text(path, encoding))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _as_rows(json_objects(path, text)), None
    separator = find_separator(text)
    return text_rows(path, text, separator), separator


def read_text(path: Location, encoding: str | None) -> str:
    try:
        return io.TextIOWrapper(_load(path), encoding or "utf-8").read().removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        line = getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n") + 1
        advice = "Save it as 'CSV UTF-8', or give its --encoding, such as cp1252 or utf-16."
        problem = f"{path}, line {line}: cannot read this as {encoding or 'UTF-8'} text."
        raise FovealError(f"{problem} {advice}") from None


def find_separator(text: TextIO) -> str:
    """The separator on the longest run of lines, so that a title does not count; else a space."""
    unquoted = re.split(r"[\r\n]", re.sub(r'"[^"]*"', "x", text.read(CHUNK)))
    text.seek(0)
    lines = list(filter(str.strip, unquoted))[:SAMPLE_ROWS]
    marks = {s: "".join("x" if s in line else " " for line in lines) for s in SEPARATORS}
    runs = {s: max(map(len, marks[s].split()), default=0) for s in SEPARATORS}
    return next((s for s in runs if runs[s] == max(runs.values()) >= min(2, len(lines))), " ")


def text_rows(path: Location, text: TextIO, separator: str, padded: bool = True) -> NumberedRows:
    """Read with `csv`, since pyarrow has no line numbers and lets an open quote pass.

    If `padded`, the spaces before a cell are dropped.
    """
    lines = map(str.strip, text) if separator == " " else text
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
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


def json_objects(path: Location, text: TextIO) -> NumberedObjects:
    """The objects of a list, each with its place, or else one on each line, with that line."""
    decode, buffer, end = json.JSONDecoder().raw_decode, "", 0
    line, count, open_lists = 1, 0, 0
    while True:
        gap = BETWEEN_OBJECTS.match(buffer, end)[0]  # type: ignore[index]  # It always matches.
        line += gap.count("\n")
        open_lists += gap.count("[") - gap.count("]")
        start = end + len(gap)
        try:
            item, end = decode(buffer, start)
        except (ValueError, RecursionError):
            if more := text.read(max(CHUNK, len(buffer) - start)):
                buffer, end = buffer[start:] + more, 0
                continue
            if start == len(buffer) and not open_lists:
                return
            item = None
        if not isinstance(item, dict):
            advice = "Write a JSON list of objects, or one object per line."
            raise FovealError(f"{path}, line {line}: this is cut short or misshapen. {advice}")
        count += 1
        yield count if open_lists else line, item
        line += buffer.count("\n", start, end)


def parquet_rows(
    path: Location, file: BinaryIO, *, is_limited: bool = False, without: str | None = None
) -> Iterator[tuple[int, Sequence[Any]]]:
    """The header, then each row's values. A struct's fields are columns of their own."""
    import pyarrow.parquet  # Slow to import, and most tables are text.

    try:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        if is_limited:
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            check_size(path, size, parquet.metadata.num_rows * parquet.metadata.num_columns)
        empty, names = parquet.schema_arrow.empty_table(), None
        if without in empty.column_names:
            names = (empty := empty.drop_columns(without)).column_names
        yield 0, empty.flatten().column_names
        batches = parquet.iter_batches(PARQUET_BATCH_ROWS, columns=names, use_threads=False)
        tables = (pyarrow.Table.from_batches([batch]).flatten() for batch in batches)
        columns = ([column.to_pylist() for column in table.columns] for table in tables)
        yield from enumerate((row for batch in columns for row in zip(*batch, strict=True)), 1)
    except (pyarrow.ArrowException, OSError):
        raise FovealError(f"{path} is not readable Parquet. Save it again.") from None


def _as_rows(objects: NumberedObjects) -> NumberedRows:
    """A header, then a row for each object. A list under `key` becomes `key_1`, `key_2`, ..."""
    items = list(objects)
    for _, item in items:
        for key in [key for key, value in item.items() if isinstance(value, list)]:
            item.update((f"{key}_{n}", value) for n, value in enumerate(item.pop(key), 1))
    yield 0, (header := list({key: None for _, item in items for key in item}))
    yield from ((n, list(map(_cell, map(item.get, header)))) for n, item in items)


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
