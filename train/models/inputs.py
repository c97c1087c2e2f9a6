"""An input is the image that a column takes: a view, or `a*b` for view a weighted by map b."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from foveal.runtime.errors import FovealError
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


def model_input(name: str, read: Callable[[str], Any], library: Any = np) -> Any:
    """An input as (..., H, W, 3) uint8, from a function that gives the views of a photo or a batch.

    With torch as the `library`, the views are tensors, and stay on their device.
    """
    views = map(read, name.split("*"))
    pixels, *weights = (view if view.shape[-1] == 3 else view[..., None] for view in views)
    for weight in weights:
        pixels = library.asarray((pixels * (weight / 255)).round(), dtype=library.uint8)
    return library.broadcast_to(pixels, (*pixels.shape[:-1], 3))
