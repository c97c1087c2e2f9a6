"""Which scores `foveal score` writes, in what form, and where."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.files import atomic_write
from foveal.runtime.terminal import say, show
from foveal.tools.score_files.row import Score
from foveal.tools.score_files.writer import EXCEL_ROWS, TEXT_FORMATS, Columns, write_scores


@dataclass(frozen=True)
class Output:
    """The options --format, --out, --overwrite, --sort, --top, --groups and --features."""

    format: str
    file: Path | None
    overwrite: bool
    sort: bool
    top: int | None
    groups: bool | None
    features: bool = False

    def __post_init__(self) -> None:
        if self.features and self.format != "parquet":
            raise FovealError("Only Parquet holds --features. Give --out a .parquet file.")

    @property
    def is_ranked(self) -> bool:
        return self.sort or self.top is not None

    def check_fits(self, rows: int) -> None:
        limit = EXCEL_ROWS - 1  # One row is the header.
        if self.format == "xlsx" and min(rows, self.top or rows) > limit:
            raise FovealError(
                f"An Excel sheet holds {limit:,} photos, and there are more. "
                f"Give --out a .parquet or .csv file, or add --top {limit}."
            )

    def write(self, scores: Iterator[Score], columns: Columns) -> None:
        """Write to the file, or else to stdout. With no rows, nothing is written."""
        if self.top or not columns.data_set:
            scores = (score for score in scores if not score.error)
        if (first := next(scores, None)) is None:
            return
        scores = chain([first], scores)
        if self.file:
            with atomic_write(self.file) as file:
                write_scores(scores, columns, self.format, file)
            say(f"Wrote {self.file}.")
            return
        for piece in TEXT_FORMATS[self.format](scores, columns):
            if self.format == "csv" and sys.stdout.isatty():
                show(piece.removesuffix("\r\n"))  # A terminal would obey its control characters.
            else:
                print(piece, end="", flush=True)
