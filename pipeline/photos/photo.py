"""A decoded photo, as stages take it."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image


@dataclass(frozen=True)
class Photo:
    """A photo's (H, W, 3) pixels: upright 8-bit sRGB, within the working size."""

    pixels: NDArray[np.uint8]
    was_large: bool = False  # Only then can its pixels depend on `ingest.decode`.
    original_size: tuple[int, int] | None = None  # The width and height, before any reduction.
    _enlarged: dict[int, NDArray[np.uint8]] = field(default_factory=dict, init=False)

    @cached_property
    def digest(self) -> str:
        """A hash of the pixels alone, which no file name or metadata changes."""
        content = hashlib.sha256(str(self.pixels.shape).encode())
        content.update(self.pixels.data)
        return content.hexdigest()[:16]

    @cached_property
    def image(self) -> Image.Image:
        return Image.fromarray(self.pixels)

    def at_least(self, side: int) -> NDArray[np.uint8]:
        """The pixels, scaled up if a square crop of this side would not fit in them."""
        height, width, _ = self.pixels.shape
        scale = side / min(height, width)
        if scale > 1 and side not in self._enlarged:
            size = round(width * scale), round(height * scale)
            self._enlarged[side] = np.array(self.image.resize(size, Image.Resampling.LANCZOS))
        return self._enlarged.get(side, self.pixels)


def to_square(image: Image.Image, side: int) -> NDArray[np.uint8]:
    """Warp an image to a square."""
    return np.asarray(image.resize((side, side), Image.Resampling.LANCZOS))
