"""Photos of mixed sizes as one tensor, so that a GPU takes them in one go."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from foveal.runtime.transfers import send


@dataclass(frozen=True)
class Canvas:
    """Each picture sits in the top left corner of its layer, with zeros around it."""

    pixels: torch.Tensor  # (N, H, W, C) uint8
    heights: torch.Tensor  # (N,) int64, on the same device
    widths: torch.Tensor

    @classmethod
    def of(cls, pictures: Sequence[NDArray[np.uint8]], device: torch.device) -> Self:
        """Lay out (h, w, C) pictures."""
        shapes = np.array([picture.shape for picture in pictures])
        pixels = torch.zeros(len(pictures), *shapes.max(axis=0), dtype=torch.uint8, device=device)
        for layer, picture in zip(pixels, pictures, strict=True):
            layer[: picture.shape[0], : picture.shape[1]] = send(picture, device)
        heights, widths, _ = send(shapes, device).unbind(dim=1)
        return cls(pixels, heights, widths)
