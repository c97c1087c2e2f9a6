"""An input is the picture that a column sees: a view, or `a*b` for view a weighted by map b."""

from collections.abc import Callable

import numpy as np

from foveal.shards.codec import Array
from foveal.train.models.base import Columns


def views_of(columns: Columns) -> list[str]:
    return list(dict.fromkeys(v for column in columns for name in column for v in name.split("*")))


def picture(name: str, read: Callable[[str], Array]) -> Array:
    """One photo's input as (224, 224, 3) uint8, from a function that gives its views."""
    view, _, weights = name.partition("*")
    pixels = read(view)
    if pixels.ndim == 2:
        pixels = np.repeat(pixels[..., None], 3, axis=2)
    if weights:
        pixels = np.rint(pixels * (read(weights)[..., None] / 255)).astype(np.uint8)
    return pixels
