"""The whole photo at the networks' size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image

from foveal.pipeline.stages.base import SizedStage

if TYPE_CHECKING:
    from torch import Tensor

    from foveal.pipeline.stages.batch import Batch


@dataclass(frozen=True)
class Resize(SizedStage):
    """Warps the photo to a square."""

    writes = ("resized",)

    def __call__(self, batch: Batch) -> list[Tensor]:
        from foveal.pipeline.ops.lanczos import lanczos

        if batch.use_canvas:
            return [lanczos(batch.canvas, self.side)]
        return [batch.stack_resized((photo.image for photo in batch.photos), self.side)]


@dataclass(frozen=True)
class Pad(SizedStage):
    """Centres the photo on a black square and resizes that, which keeps its aspect ratio."""

    writes = ("padded",)
    bytes_per_photo = 80_000

    def __call__(self, batch: Batch) -> list[Tensor]:
        from foveal.pipeline.ops.lanczos import lanczos

        if batch.use_canvas:
            return [lanczos(batch.canvas, self.side, square=True)]
        squares = (_on_black_square(photo.image) for photo in batch.photos)
        return [batch.stack_resized(squares, self.side)]


def _on_black_square(image: Image.Image) -> Image.Image:
    side = max(image.size)
    square = Image.new("RGB", (side, side))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square
