"""Works out the rating scale of a user's own labels."""

import math
import re

import numpy as np

from foveal.pipeline.datasets.columns import heading_number
from foveal.pipeline.datasets.table import Table
from foveal.runtime.errors import FovealError
from foveal.shards.labels import Floats, Scale

BINARY = Scale("binary", (0.0, 1.0))
SCORE_STEPS = 10
Range = tuple[float, float]


def parse_range(text: str) -> Range:
    match = re.fullmatch(r"(-?\d{1,12}(?:\.\d+)?) ?(?:-|\.\.|:|to) ?(-?\d{1,12}(?:\.\d+)?)", text)
    if not match or float(match[1]) >= float(match[2]):
        raise FovealError(f"--scale {text!r} is not LOW-HIGH. Write it like 1-5, 0-100 or -3-3.")
    return float(match[1]), float(match[2])


def histogram_scale(table: Table, columns: list[int], given: Range | None) -> Scale:
    """Ratings from --scale, else from the numbers in the headings, else 1, 2, 3, ..."""
    headings = [table.header[column] for column in columns]
    numbers = [number for number in map(heading_number, headings) if number is not None]
    if given or not table.has_header or len(numbers) < len(columns):
        return Scale("votes", _even_steps(given or (1, len(columns)), len(columns)))
    ratings = _even_steps((numbers[0], numbers[-1]), len(numbers))
    if numbers[0] >= numbers[-1] or not np.allclose(ratings, numbers, atol=0.01):
        raise FovealError(
            f"{table.path}: the ratings of {', '.join(headings)} do not rise in even steps. "
            "Give each rating one column, or give --scale LOW-HIGH."
        )
    if ratings[0] > 1 and ratings[1] - ratings[0] == 1:
        raise FovealError(
            f"{table.path}: the votes start at {headings[0]!r}, which may mean rating 1. "
            f"Give --scale 1-{len(ratings)} or --scale {ratings[0]:g}-{ratings[-1]:g}."
        )
    return Scale("votes", ratings)


def score_scale(bounds: Range) -> Scale:
    low, high = bounds
    whole = low % 1 == high % 1 == 0 and 2 <= high - low <= SCORE_STEPS
    return Scale("score", _even_steps(bounds, 1 + (int(high - low) if whole else SCORE_STEPS)))


def rounded_range(scores: Floats) -> Range:
    """Round numbers around the scores: 1 to 5 for 1.2 to 4.8, and 0 to 100 for 3 to 97."""
    low, high = float(np.nanmin(scores)), float(np.nanmax(scores))
    digits = -math.floor(math.log10((high - low) / 2))
    step = 10.0**-digits
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    return min(low, round(first * step, digits)), max(high, round(last * step, digits))


def _even_steps(bounds: Range, count: int) -> tuple[float, ...]:
    low, high = map(float, bounds)
    return (low, *(float(f"{step:.15g}") for step in np.linspace(low, high, count)[1:-1]), high)
