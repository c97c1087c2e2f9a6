"""Crops of the photo at working size, which keep its fine detail."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from foveal.pipeline.ops.crop_placement import Layout, Point, best_layout, centre_of, place_crops
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages.base import IMAGE, IMAGE_BYTES, SizedStage, require
from foveal.shards.recipe import ViewSpec

if TYPE_CHECKING:
    from torch import Tensor

    from foveal.pipeline.stages.batch import Batch


@dataclass(frozen=True)
class CenterCrop(SizedStage):
    """The square at the centre of the photo."""

    writes = ("center",)

    def __call__(self, batch: Batch) -> list[Tensor]:
        boxes = [[centre_box(photo, self.side)] for photo in batch.photos]
        return list(batch.crop(boxes, self.side))


@dataclass(frozen=True)
class RandomCrops(SizedStage):
    """Three crops that do not overlap and are `distance` pixels off centre, where there is room."""

    writes = ("crop0", "crop1", "crop2", "boxes")
    specs = (IMAGE, IMAGE, IMAGE, ViewSpec("array", (3, 4), "int32"))
    bytes_per_photo = 3 * IMAGE_BYTES

    seed: int = 0
    distance: int = 100

    def __post_init__(self) -> None:
        require(0 <= self.distance <= self.side, f"random-crops.distance must be 0 to {self.side}.")

    def __call__(self, batch: Batch) -> list[Tensor]:
        boxes = [self.boxes(photo) for photo in batch.photos]
        return [*batch.crop(boxes, self.side), batch.stack(np.array(boxes, np.int32))]

    def outcomes(self, batch: Batch) -> list[str]:
        return [self._layout(photo).name for photo in batch.photos]

    def boxes(self, photo: Photo) -> list[list[int]]:
        """Each crop's (left, top, right, bottom), which the seed and the pixels alone decide."""
        rng = random.Random(f"{self.seed}:{photo.digest}")
        corners = place_crops(_room(photo, self.side), self._layout(photo), rng)
        return [_box(corner, self.side) for corner in corners]

    def _layout(self, photo: Photo) -> Layout:
        return best_layout(_room(photo, self.side), self.side, self.distance)


def centre_box(photo: Photo, side: int) -> list[int]:
    """The centre crop's (left, top, right, bottom)."""
    return _box(centre_of(_room(photo, side)), side)


def _room(photo: Photo, side: int) -> Point:
    """The largest x and y that a crop's top left corner can have."""
    height, width, _ = photo.at_least(side).shape
    return width - side, height - side


def _box(corner: Sequence[int], side: int) -> list[int]:
    left, top = corner
    return [left, top, left + side, top + side]
