"""Changes to a training photo that leave its rating nearly alone.

Colour jitter, blur, noise and rotation are not among them, since those are what people rate.
"""

from collections.abc import Collection
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.shards.codec import Array

AUGMENTATIONS = ("flip", "crop")
MIN_CROP = 224 / 256  # Of each side, as in NIMA.
# How many framings each photo has. On a frozen backbone, each costs a pass for its features.
FRAMINGS, FROZEN_FRAMINGS = 256, 3


class Variant(NamedTuple):
    """One version of a photo. It applies to all of the photo's views, so that they stay aligned."""

    framing: int = 0  # 0 is the whole view. Any other, with the photo's digest, seeds a crop.
    flipped: bool = False

    def apply(self, image: Array, digest: str) -> Array:
        """(side, side, 3) uint8 -> the same."""
        if self.framing:
            rng, side = np.random.default_rng([self.framing, int(digest, 16)]), len(image)
            kept = side * rng.uniform(MIN_CROP, 1)
            left, top = rng.uniform(0, side - kept, size=2)
            box = left, top, left + kept, top + kept
            cropped = Image.fromarray(image).resize((side, side), Image.Resampling.LANCZOS, box)
            image = np.asarray(cropped)
        return image[:, ::-1] if self.flipped else image

    def key(self, digest: str) -> str:
        """The name of a photo's cached features."""
        return digest if self == ORIGINAL else f"{digest}-{self.framing}-{self.flipped:d}"


ORIGINAL = Variant()


def variants_for(augment: Collection[str], *, frozen: bool) -> list[Variant]:
    """The versions of each photo that training draws from. The original is first."""
    framings = (FROZEN_FRAMINGS if frozen else FRAMINGS) if "crop" in augment else 1
    flips = (False, True) if "flip" in augment else (False,)
    return [Variant(*choice) for choice in product(range(framings), flips)]
