"""Reduces an image with a Lanczos filter, as matrix products. Pillow takes three times as long.

The weights are multiples of 1 / UNIT, so every sum is exact in float32. The result is therefore
the same with any BLAS on any machine, which matters because crops follow a hash of the pixels.
"""

from functools import lru_cache

import numpy as np

from foveal.pipeline.decoding.nclx import Pixels

LOBES = 3
UNIT = 2**14
BAND_ROWS = 8  # Output rows in one product. With more, most of the weights are zeros.


def resample(pixels: Pixels, size: tuple[int, int], extent: tuple[float, float]) -> Pixels:
    """Reduce HxW or HxWx3 uint8 to `size`. `extent` is the width and height that count."""
    import cv2  # Here, so that planning a build does not wait for it.

    for count, length in (size[1], extent[1]), (size[0], extent[0]):
        rows = pixels.reshape(len(pixels), -1)
        reduced = np.empty((count, rows.shape[1]), np.uint8)
        for band, source, weights in _bands(len(rows), length, count):
            sums = weights @ rows[source].astype(np.float32)
            cv2.add(sums, 0, reduced[band], dtype=cv2.CV_8U)  # Rounds and clips in one pass.
        pixels = cv2.transpose(reduced.reshape(count, *pixels.shape[1:]))
    return pixels


@lru_cache(maxsize=32)
def _bands(rows: int, extent: float, count: int) -> list[tuple[slice, slice, Pixels]]:
    """For each band of the `count` output rows: its rows, the source's rows, and their weights."""
    scale = extent / count
    bands = []
    for first in range(0, count, BAND_ROWS):
        band = slice(first, min(first + BAND_ROWS, count))
        centres = (np.arange(band.start, band.stop) + 0.5) * scale
        start = max(0, int(centres[0] - LOBES * scale))
        stop = min(rows, int(centres[-1] + LOBES * scale) + 1)
        offsets = (np.arange(start, stop) + 0.5 - centres[:, None]) / scale
        weights = np.sinc(offsets) * np.sinc(offsets / LOBES) * (np.abs(offsets) < LOBES)
        # Rounding the running totals keeps each row's sum at exactly 1.
        totals = np.rint(UNIT * weights.cumsum(axis=1) / weights.sum(axis=1, keepdims=True))
        exact = np.diff(totals / UNIT, prepend=0).astype(np.float32)
        bands.append((band, slice(start, stop), exact))
    return bands
