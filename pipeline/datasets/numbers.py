"""Reads cells as numbers, with a decimal point or a decimal comma."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from foveal.pipeline.datasets.table import Table
from foveal.runtime.errors import FovealError
from foveal.shards.labels import Floats

BLANKS = {"", "-", "na", "n/a", "nan", "null", "none", "#n/a", "#div/0!", "#value!", "#ref!"}
POINT_NUMBER = re.compile(
    r"[-+]?(?=\.?\d)(\d*|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?(e[-+]?\d+)?", re.ASCII
)
SWAP_MARKS = str.maketrans(".,", ",.")
# Past this a float no longer holds whole counts.
LARGEST = 1e15


def to_number(cell: str, decimal: str) -> float | None:
    """NaN for a blank, and None for what is not a number when written with this decimal mark."""
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in BLANKS:
        return math.nan
    if decimal == "comma":
        text = text.translate(SWAP_MARKS)
    if not POINT_NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "").replace(" ", "").replace("'", ""))
    return number if abs(number) < LARGEST else None


def is_number(cell: str) -> bool:
    return to_number(cell, "point") is not None or to_number(cell, "comma") is not None


def read_numbers(table: Table, columns: Sequence[int], decimal: str | None) -> Floats:
    """A (rows, columns) array. One decimal mark must fit every cell, and leave no doubt."""
    cells = table.block(columns)

    def fault(faulty: set[str], advice: str) -> FovealError:
        first = next(index for index, cell in enumerate(cells) if cell in faulty)
        return table.fault(first // len(columns), columns[first % len(columns)], advice)

    distinct = set(cells)
    # A locale that writes 1.234 for a thousand separates its cells with semicolons or tabs.
    points_are_decimal = table.separator not in (";", "\t") and not any("," in c for c in distinct)
    marks = [decimal] if decimal else ["point"] if points_are_decimal else ["point", "comma"]
    readings = [{cell: to_number(cell, mark) for cell in distinct} for mark in marks]
    fitting = [reading for reading in readings if None not in reading.values()]
    if not fitting:
        if words := {cell for cell in distinct if not is_number(cell)}:
            raise fault(words, "is not a number. Mend the cell, or empty it to skip the photo.")
        misfits = min(
            ({c for c in distinct if reading[c] is None} for reading in readings), key=len
        )
        cause = f"--decimal {decimal}" if decimal else "the decimal mark of the other cells"
        raise fault(misfits, f"does not fit {cause}. Use one mark throughout.")
    numbers, other = fitting[0], fitting[-1]
    if doubtful := {cell for cell in distinct if numbers[cell] not in (other[cell], math.nan)}:
        raise fault(doubtful, "can be read two ways. Give --decimal point or --decimal comma.")
    flat = np.fromiter(map(numbers.__getitem__, cells), float, len(cells))
    return flat.reshape(len(table), len(columns))
