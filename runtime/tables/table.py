"""A table of photos, found among the titles and empty rows that a spreadsheet leaves around it."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import is_photo
from foveal.runtime.storage import Location
from foveal.runtime.tables import cells, formats
from foveal.runtime.text import summarize_names


class NotLabels(FovealError):
    """The table is about something other than labels."""


@dataclass(frozen=True)
class Table:
    """The cells of one or more files, with the line that each row came from."""

    paths: Sequence[Location]
    header: list[str]
    has_header: bool
    separator: str | None
    grid: NDArray[np.object_]  # (rows, columns) of text.
    origins: NDArray[np.intp]  # (rows, 2): each row's index in `paths`, and its line.
    decimal: str | None  # "point" or "comma", if the user said which.

    def __str__(self) -> str:
        return " and ".join(map(str, self.paths))

    def take(self, rows: NDArray[np.intp | np.bool_] | list[int]) -> Self:
        return replace(self, grid=self.grid[rows], origins=self.origins[rows])

    def has_headings(self, headings: Iterable[str]) -> bool:
        return set(headings).issubset(map(cells.plain, self.header))

    def file_columns(self) -> list[int]:
        """The columns that hold the names of photo files."""
        return [n for n in range(len(self.header)) if any(map(is_photo, self.sample(n)))]

    def column(self, column: int) -> list[str]:
        self.check_calculated([column])
        return list(map(str.strip, self.grid[:, column].tolist()))

    def check_calculated(self, columns: list[int]) -> None:
        advice = "is a formula that was never calculated. Open the workbook and save it."
        self.refuse(self.grid[:, columns] == cells.UNCALCULATED, columns, advice)

    def sample(self, column: int) -> list[str]:
        filled = filter(None, map(str.strip, self.grid[:, column]))
        return list(islice(filled, formats.SAMPLE_ROWS))

    def numbers(self, columns: list[int], option: str = "--label-column") -> NDArray[np.float64]:
        """A (rows, columns) array. One decimal mark must fit every cell, and leave no doubt."""
        block, decimal = self.grid.take(columns, axis=1), self.decimal
        distinct = set(flat := block.ravel().tolist())
        self.check_calculated(columns)

        def refuse(faulty: set[str], advice: str) -> None:
            self.refuse([cell in faulty for cell in flat] if faulty else [], columns, advice)

        # A locale that writes 1.234 for a thousand separates its cells with semicolons or tabs.
        either = self.separator in (";", "\t") or any("," in cell for cell in distinct)
        marks = [decimal] if decimal else ["point", "comma"] if either else ["point"]
        readings = [{cell: cells.to_number(cell, mark) for cell in distinct} for mark in marks]
        best = min(readings, key=lambda reading: list(reading.values()).count(None))
        misfits = {cell for cell in distinct if best[cell] is None}
        words = {cell for cell in misfits if not cells.is_number(cell)}
        refuse(words, f"is not a number. Fix or empty the cell, or give another {option}.")
        refuse(misfits, "has another decimal mark. Use one mark throughout, or check --decimal.")
        if None not in (other := readings[-1]).values():
            doubtful = {cell for cell in distinct if best[cell] not in (other[cell], math.nan)}
            refuse(doubtful, "can be read two ways. Give --decimal point or --decimal comma.")
        return np.fromiter(map(best.__getitem__, flat), float, len(flat)).reshape(block.shape)

    def place(self, row: int, *, private: bool = False) -> str:
        """A row's file and line. `private` leaves out the folder, as a store may be shared."""
        path = self.paths[self.origins[row, 0]]
        unit = {".json": "item", ".parquet": "row"}.get(path.suffix.lower(), "line")
        return f"{path.name if private else path}, {unit} {self.origins[row, 1]}"

    def refuse(self, faulty: ArrayLike, columns: list[int], advice: str) -> None:
        """Stop at the first faulty cell of these columns, if any. The mask runs row by row."""
        if len(places := np.flatnonzero(faulty)):
            row, n = divmod(int(places[0]), len(columns))
            cell, heading = self.grid[row, columns[n]].strip(), self.header[columns[n]]
            raise FovealError(f"{self.place(row)}: {cell[:60]!r} in {heading!r} {advice}")

    def matching(self, pattern: str) -> list[int]:
        """The columns whose headings, as lower-case words, match the pattern."""
        return [n for n, name in enumerate(self.header) if re.fullmatch(pattern, cells.plain(name))]

    def named(self, name: str, option: str) -> int:
        """The column that an option names, by its heading or its position from 1."""
        for key in (str.strip, cells.plain):
            if equal := [n for n, heading in enumerate(self.header) if key(heading) == key(name)]:
                return self.only(equal, f"{option} and its position, from 1")
        if name.strip().isdecimal() and 1 <= int(name) <= len(self.header):
            return int(name) - 1
        headings = summarize_names(self.header, 20)
        raise FovealError(f"{self} has no column {name!r}. Give {option} one of: {headings}.")

    def listed(self, names: str, option: str) -> list[int]:
        parts = [names] if names in self.header else names.split(",")
        return [self.named(part, option) for part in parts]

    def only(self, columns: list[int], option: str) -> int:
        """The one column of these. If there are several or none, stop and name the option."""
        names = summarize_names([repr(self.header[n]) for n in columns] or self.header, 20)
        if len(columns) > 1:
            raise FovealError(f"{self}: several columns fit ({names}). Choose with {option}.")
        if not columns:
            raise NotLabels(f"{self}: no column ({names}) is known to fit. Name one with {option}.")
        return columns[0]

    def photo_column(self, name: str | None) -> int:
        if name:
            return self.named(name, "--photo-column")
        files = self.file_columns()
        named, vague = self.matching(cells.PHOTO_HEADING), self.matching("id|name")
        both = [column for column in files if column in named]
        return self.only(both or files or named or vague, "--photo-column")

    def numbered_columns(self) -> dict[str, list[int]]:
        """Columns such as `vote_1` ... `vote_5` in rising order, by the words of their headings."""
        groups = defaultdict(list)
        for column, heading in enumerate(self.header if self.has_header else ()):
            if match := cells.NUMBERED.fullmatch(heading):
                stem = cells.plain(f"{match[1]} {match[3]}").removesuffix("s")  # 1 star, 2 stars
                groups[stem].append((float(match[2]), column))
        return {stem: [column for _, column in sorted(group)] for stem, group in groups.items()}


def read_table(
    path: Location,
    encoding: str | None,
    decimal: str | None,
    photo_column: str | None,
    inspect: Callable[[list[list[str]]], None] = lambda _: None,
) -> Table:
    """Read one file. `inspect` sees its first rows, and may refuse it before the rest is read."""
    rows, separator = formats.read_rows(path, encoding)
    rows = (item for item in rows if item[1] and (item[1][0].strip() or "".join(item[1]).strip()))
    top = [(line, list(map(str.strip, row))) for line, row in islice(rows, formats.SAMPLE_ROWS)]
    inspect([row for _, row in top])
    header, start = _find_header([row for _, row in top], cells.plain(photo_column or "id"))
    if start >= len(top):
        raise FovealError(f"{path} has no rows of labels. Check that it is the right file.")
    width = len(header) or max(_filled_width(row) for _, row in top[start:])
    # One flat list: a list for each row would keep the garbage collector busy for seconds.
    flat, lines = [], []
    for line, row in chain(top[start:], rows):
        if len(row) != width and (last := _filled_width(row)) > width:
            problem = f"{row[last - 1][:60]!r} lies beyond the {width} columns."
            advice = f"Put quotes around any cell with {separator!r} in it."
            raise FovealError(f"{path}, line {line}: {problem} {advice}")
        flat += row if len(row) == width else row[:width] + [""] * (width - len(row))
        lines.append(line)
        if len(flat) > formats.MAX_CELLS:
            formats.check_size(path, cells=len(flat))
    names = [name or f"column {n}" for n, name in enumerate(header or [""] * width, 1)]
    grid = np.fromiter(flat, object, len(flat)).reshape(len(lines), width)
    # A spreadsheet saves the empty columns that were once in use.
    while header and not header[len(names) - 1] and not "".join(grid[:, -1]).strip():
        names, grid = names[:-1], grid[:, :-1]
    return Table([path], names, bool(header), separator, grid, np.outer(lines, (0, 1)), decimal)


def _find_header(top: list[list[str]], wanted: str) -> tuple[list[str], int]:
    """The headings (empty if the table has none), and the index of the first row of labels."""
    wanted = "" if wanted.isdecimal() else wanted  # A position would fit a label of that value.
    pattern = re.compile(f"{cells.PHOTO_HEADING}|id|name|{wanted or 'id'}")
    headed = [any(pattern.fullmatch(cells.plain(cell)) for cell in row) for row in top]

    def is_data(index: int) -> bool:
        numbers = [bool(re.fullmatch(r"[-+]?\d[\d.,]*", cell)) for cell in top[index] if cell]
        numeric = numbers[0] and 2 * sum(numbers) >= len(numbers) > 1
        return any(map(is_photo, top[index])) or (numeric and not headed[index])

    first = next(filter(is_data, range(len(top))), len(top))
    # A title is narrower than the rows below it.
    least = max(2, _filled_width(top[first]) // 2 + 1) if first < len(top) else 1
    filled = [sum(map(bool, row)) for row in top]
    # Among equals, the nearest to the labels.
    above = sorted((n for n in range(first) if filled[n] >= least), reverse=first < len(top))
    best = max(above, key=lambda n: (filled[n] > 1 and headed[n], filled[n]), default=None)
    return ([], first) if best is None else (top[best], best + 1)


def _filled_width(row: list[str]) -> int:
    return max((index for index, cell in enumerate(row, 1) if cell.strip()), default=0)
