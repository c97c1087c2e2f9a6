"""A photo's signature: a perceptual hash that survives resizing, recompression and small shifts."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

Signatures = NDArray[np.uint8]  # (N, SIGNATURE_BYTES), with two numbers in each byte.

GRID = 17
SIGNATURE_BYTES = GRID * (GRID - 1)
LEVELS = 7  # Each number runs from -7 to 7, and so fits four bits.
FLAT_SIGNATURE = bytes([LEVELS << 4 | LEVELS]) * SIGNATURE_BYTES  # It matches no photo.
FLAT = 0.05  # In grey levels. Weaker gradients than this are rounding errors.
THUMBNAIL = 4 * GRID
BLUR = 0.6  # In grid cells. Without it, a shift of 2% of the width would often hide a copy.


def _blur_and_reduce() -> NDArray[np.float64]:
    """The (GRID, THUMBNAIL) matrix that blurs and downsamples one axis."""
    distances = (np.arange(THUMBNAIL) + 0.5) * GRID / THUMBNAIL - (np.arange(GRID) + 0.5)[:, None]
    weights = np.exp(-0.5 * (distances / BLUR) ** 2)
    return weights / weights.sum(axis=1, keepdims=True)


REDUCE = _blur_and_reduce()


def signature(pixels: NDArray[np.uint8]) -> bytes:
    """The signed square roots of the gradients in a 17x17 grey thumbnail of grey or RGB pixels."""
    import cv2  # Here, so that commands which read no image do not wait for it.

    grey = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    grey = cv2.resize(grey, (4 * THUMBNAIL, 4 * THUMBNAIL))
    thumbnail = cv2.resize(grey, (THUMBNAIL, THUMBNAIL), interpolation=cv2.INTER_AREA)
    grid = REDUCE @ thumbnail @ REDUCE.T
    gradients = np.concatenate([np.diff(grid, axis=0), np.diff(grid, axis=1)], axis=None)
    peak = np.abs(gradients).max()
    if peak < FLAT:
        return FLAT_SIGNATURE
    roots = np.sign(gradients) * np.sqrt(np.abs(gradients) / peak)
    high, low = np.rint(LEVELS * roots + LEVELS).astype(np.uint8).reshape(2, -1)
    return (high << 4 | low).tobytes()


def from_bytes(content: bytes) -> Signatures:
    return np.frombuffer(content, np.uint8).reshape(-1, SIGNATURE_BYTES)


def as_vectors(signatures: Signatures) -> NDArray[np.float32]:
    """Unpack signatures to whole numbers, whose dot products are exact on every machine."""
    vectors = np.concatenate([signatures >> 4, signatures & 15], axis=1).astype(np.float32)
    vectors -= LEVELS
    return vectors


def likeness(first: Signatures, second: Signatures, shift: int = 0) -> float:
    """The cosine of two photos' details, at the best offset of up to `shift` grid cells.

    What runs the whole width or height is left out, since any two horizons match in that.
    """
    down, across = np.split(as_vectors(np.stack([first, second])), 2, axis=1)
    grids = np.stack(
        [down.reshape(2, GRID - 1, GRID)[:, :, 1:], across.reshape(2, GRID, GRID - 1)[:, 1:]], 1
    )

    def details(grid: NDArray[np.float32], y: int, x: int) -> NDArray[np.float32]:
        part = grid[:, max(y, 0) : GRID - 1 + min(y, 0), max(x, 0) : GRID - 1 + min(x, 0)]
        part = part - part.mean(axis=1, keepdims=True)
        part -= part.mean(axis=2, keepdims=True)
        return part.ravel() / max(1, np.linalg.norm(part))

    offsets = product(range(-shift, shift + 1), repeat=2)
    return max(float(details(grids[0], y, x) @ details(grids[1], -y, -x)) for y, x in offsets)
