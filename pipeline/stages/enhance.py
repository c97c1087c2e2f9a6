"""FF-VEN's input: the photo, sharpened where it is of interest and blurred elsewhere."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foveal.pipeline.stages.base import Stage, require

if TYPE_CHECKING:
    from torch import Tensor

    from foveal.pipeline.stages.batch import Batch


@dataclass(frozen=True)
class Enhance(Stage):
    """Applies the adaptive filter to `resized`, guided by the interest map."""

    reads = ("resized", "interest")
    writes = ("enhanced",)

    neighbours: int = 8  # Of the Laplacian.
    brightness: float = 2.0  # Grey levels added for each unit of interest above the threshold.

    def __post_init__(self) -> None:
        require(self.neighbours in (4, 8), "enhance.neighbours must be 4 or 8.")
        require(math.isfinite(self.brightness), "enhance.brightness must be a finite number.")

    def __call__(self, batch: Batch) -> list[Tensor]:
        from foveal.pipeline.ops.adaptive_filter import adaptive_filter

        images, interest = batch.views["resized"], batch.views["interest"]
        return [adaptive_filter(images, interest, self.neighbours, self.brightness)]
