"""An input is the image that a column takes: a view, or `a*b` for view a weighted by map b."""

from collections.abc import Callable, Iterable

import numpy as np

from foveal.runtime.errors import FovealError
from foveal.shards.codec import Array
from foveal.shards.recipe import Recipe


def views_of(columns: Iterable[Iterable[str]]) -> list[str]:
    """The views that these columns need, each once."""
    return list(dict.fromkeys(v for column in columns for name in column for v in name.split("*")))


def input_size(recipe: Recipe, views: list[str]) -> int:
    """The side of these views, which must be images or maps of one size."""
    specs = {view: recipe.view(view) for view in views}
    for view, spec in specs.items():
        if spec.kind not in ("image", "map"):
            raise FovealError(
                f"The view {view} is not an image or a map, so it cannot be an input."
            )
    side, *others = {length for spec in specs.values() for length in spec.shape[:2]}
    if others or side is None:
        raise FovealError(f"The views {', '.join(views)} must be squares of one size.")
    return side


def model_input(name: str, read: Callable[[str], Array]) -> Array:
    """One photo's input as (H, W, 3) uint8, from a function that gives its views."""
    pixels, *weights = (np.atleast_3d(read(view)) for view in name.split("*"))
    for weight in weights:
        pixels = np.rint(pixels * (weight / 255)).astype(np.uint8)
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))
