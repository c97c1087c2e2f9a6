"""Reduces an image with a Lanczos filter, as matrix products. Pillow takes three times as long.

The weights are multiples of 1 / UNIT, so every sum is exact in float32. The result is therefore
the same with any BLAS on any machine, which matters because crops follow a hash of the pixels.
"""

from functools import lru_cache

import numpy as np

from foveal.pipeline.photos.decoding.nclx import Pixels

LOBES = 3
UNIT = 2**14
BAND_ROWS = 8  # Output rows in one product. With more, most of the weights are zeros.


def resample(pixels: Pixels, size: tuple[int, int], extent: tuple[float, float]) -> Pixels:
    """Reduce HxW or HxWx3 uint8 to `size`. `extent` is the width and height that count."""
    import cv2  # Here, so that planning a build does not wait for it.

    for count, length in (size[1], extent[1]), (size[0], extent[0]):
        rows = pixels.reshape(len(pixels), -1)
        starts, weights = _bands(len(rows), length, count)
        reduced = np.empty((len(starts), BAND_ROWS, rows.shape[1]), np.uint8)
        for band, start, matrix in zip(reduced, starts, weights, strict=True):
            sums = matrix @ rows[start : start + matrix.shape[1]].astype(np.float32)
            cv2.add(sums, 0, band, dtype=cv2.CV_8U)  # It rounds and clips in one pass.
        pixels = cv2.transpose(reduced.reshape(-1, *pixels.shape[1:])[:count])
    return pixels


@lru_cache(maxsize=32)
def _bands(rows: int, extent: float, count: int) -> tuple[Pixels, Pixels]:
    """For each band of the `count` output rows, its first source row and its matrix of weights."""
    scale = extent / count
    numbers = np.arange(count + -count % BAND_ROWS).clip(max=count - 1).reshape(-1, BAND_ROWS, 1)
    centres = (numbers + 0.5) * scale - 0.5
    width = min(rows, int((BAND_ROWS - 1 + 2 * LOBES) * scale) + 1)
    starts = np.ceil(centres[:, 0, 0] - LOBES * scale).astype(int).clip(0, rows - width)
    offsets = (starts[:, None, None] + np.arange(width) - centres) / scale
    weights = np.sinc(offsets) * np.sinc(offsets / LOBES) * (np.abs(offsets) < LOBES)
    # Rounding the running totals keeps each row's sum at exactly 1.
    totals = np.rint(UNIT * weights.cumsum(axis=-1) / weights.sum(axis=-1, keepdims=True))
    return starts, np.diff(totals / UNIT, prepend=0).astype(np.float32)
