"""A label table, found among the titles and empty rows that a spreadsheet leaves around it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from foveal.pipeline.datasets import formats
from foveal.pipeline.datasets.dataset import Source
from foveal.pipeline.datasets.listing import is_photo
from foveal.runtime.errors import FovealError
from foveal.runtime.urls import Location
from foveal.shards.labels import Rows

MAX_CELLS = 60_000_000
PHOTO_HEADING = re.compile(
    r"(image|img|photo|picture|pic|file)s? ?(id|num|number|no|name|path|file|file ?name)?|path"
)
# These name the photo only when nothing better does: `id` is often a row number.
VAGUE_PHOTO_HEADINGS = ("id", "name")
NUMBER = re.compile(r"[-+]?\d[\d.,]*")


@dataclass(frozen=True)
class Table:
    """`rows` picks the rows of `cells` and `lines` that are in use, so `take` copies no text."""

    path: Location
    header: list[str]
    has_header: bool
    separator: str | None
    cells: NDArray[np.object_]
    lines: list[int]
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Rows) -> "Table":
        return replace(self, rows=self.rows[rows])

    def column(self, column: int, limit: int | None = None) -> list[str]:
        return list(map(str.strip, self.cells[self.rows[:limit], column].tolist()))

    def sample(self, column: int) -> list[str]:
        return [cell for cell in self.column(column, formats.SAMPLE_ROWS) if cell]

    def block(self, columns: Sequence[int]) -> list[str]:
        """The cells of some columns, row by row."""
        return self.cells[self.rows[:, None], columns].ravel().tolist()

    def place(self, row: int) -> str:
        unit = "item" if self.path.suffix.lower() == ".json" else "line"
        return f"{self.path}, {unit} {self.lines[self.rows[row]]}"

    def fault(self, row: int, column: int, advice: str) -> FovealError:
        cell = self.cells[self.rows[row], column].strip()
        return FovealError(f"{self.place(row)}: {cell[:60]!r} in {self.header[column]!r} {advice}")


def plain(heading: str) -> str:
    """A heading as lower-case words, so that `Image_ID` and `imageId` are both `image id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))


def read_table(path: Location, source: Source) -> Table:
    rows, separator = _open_rows(path, source.encoding)
    rows = (numbered for numbered in rows if "".join(numbered[1]).strip())
    top = list(islice(rows, formats.SAMPLE_ROWS))
    header, start = _find_header([[cell.strip() for cell in row] for _, row in top], source)
    if start >= len(top):
        raise FovealError(f"{path} has no rows of labels. Check that it is the right file.")
    width = len(header) or max(_filled_width(row) for _, row in top[start:])

    # One flat list: a list for each row would keep the garbage collector busy for seconds.
    cells: list[str] = []
    lines: list[int] = []
    for line, row in chain(top[start:], rows):
        if len(row) != width:
            if _filled_width(row) > width:
                raise FovealError(
                    f"{path}, line {line}: {row[_filled_width(row) - 1][:60]!r} lies beyond the "
                    f"table's {width} columns. Put quotes around any cell with {separator!r} in it."
                )
            row = row[:width] + [""] * (width - len(row))
        cells += row
        lines.append(line)
        if len(cells) > MAX_CELLS:
            raise FovealError(f"{path} has over {MAX_CELLS:,} cells. Drop unused columns.")
    names = [name or f"column {n}" for n, name in enumerate(header or [""] * width, 1)]
    grid = np.fromiter(cells, object, len(cells)).reshape(len(lines), width)
    return Table(path, names, bool(header), separator, grid, lines, np.arange(len(lines)))


def _open_rows(path: Location, encoding: str | None) -> tuple[formats.NumberedRows, str | None]:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".jsonl"):
        raise FovealError(f"Foveal does not read {suffix} files. Save {path} as 'CSV UTF-8'.")
    if suffix in (".xlsx", ".xlsm"):
        return formats.excel_rows(path, _is_about_photos), None
    text = formats.read_text(path, encoding)
    if suffix == ".json":
        return formats.json_rows(path, text), None
    separator = formats.find_separator(text)
    return formats.text_rows(path, text, separator), separator


def _is_about_photos(cell: str) -> bool:
    return is_photo(cell) or bool(PHOTO_HEADING.fullmatch(plain(cell)))


def _find_header(top: list[list[str]], source: Source) -> tuple[list[str], int]:
    """The headings, which are none in a bare table, and the index of the first row of labels."""

    def names_photos(row: list[str]) -> bool:
        return any(
            PHOTO_HEADING.fullmatch(name) or name in (*VAGUE_PHOTO_HEADINGS, wanted)
            for name in map(plain, filter(None, row))
        )

    def is_data(row: list[str]) -> bool:
        numbers = [bool(NUMBER.fullmatch(cell)) for cell in row if cell]
        numeric = numbers[0] and 2 * sum(numbers) >= len(numbers) > 1
        return any(map(is_photo, row)) or (numeric and not names_photos(row))

    wanted = plain(source.photo_column) if source.photo_column else None
    first = next((index for index, row in enumerate(top) if is_data(row)), len(top))
    # A title is narrower than the rows below it.
    least = max(2, _filled_width(top[first]) // 2 + 1) if first < len(top) else 1
    filled = [sum(map(bool, row)) for row in top]
    above = [index for index in range(first) if filled[index] >= least]
    if not above:
        return [], first
    if first < len(top):
        above.reverse()  # Among equals, the nearest to the labels.
    best = max(above, key=lambda i: (filled[i] > 1 and names_photos(top[i]), filled[i]))
    return top[best], best + 1


def _filled_width(row: list[str]) -> int:
    return max((index for index, cell in enumerate(row, 1) if cell.strip()), default=0)
