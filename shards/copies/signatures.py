"""A photo's signature: a perceptual hash that survives resizing, recompression and small shifts."""

from functools import cache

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


def mirror_parts(signatures: Signatures) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The part of each vector that mirroring the photo keeps, and the part that it negates.

    Both are whole numbers. Their dot products add up to twice that of the vectors.
    """
    down, across = _grids(as_vectors(signatures))
    half, count = GRID // 2, len(signatures)
    left = np.concatenate([down[..., :half], across[..., :half]], axis=1)
    right = np.concatenate([down[..., :half:-1], -across[..., : half - 1 : -1]], axis=1)
    even, odd = (
        part.reshape(count, (2 * GRID - 1) * half) for part in (left + right, left - right)
    )
    return np.concatenate([even, down[..., half], down[..., half]], axis=1), odd


def likeness(first: Signatures, second: Signatures, shift: int = 0) -> float:
    """The cosine of two photos' details, at the best offset of up to `shift` grid cells."""
    return float((details(first, shift) * details(second, shift)[::-1]).sum(axis=1).max())


def details(signature: Signatures, shift: int) -> NDArray[np.float32]:
    """A unit vector for each offset of a photo. Reversing the rows gives the opposite offsets.

    What runs the whole width or height is left out, since any two horizons match in that.
    """
    down, across = _grids(as_vectors(signature[None]))
    grids, windows = np.concatenate([down[:, :, 1:], across[:, 1:]]), _windows(shift)
    parts = windows[:, None, None] @ grids @ windows[:, None].swapaxes(2, 3)
    parts = parts.reshape(len(windows) ** 2, -1)
    return parts / np.linalg.norm(parts, axis=1, keepdims=True).clip(min=1)


@cache
def _windows(shift: int) -> NDArray[np.float32]:
    """For each offset along an axis, the matrix that takes the overlap and subtracts its mean."""
    windows = np.zeros((2 * shift + 1, GRID - 1, GRID - 1), np.float32)
    for window, offset in zip(windows, range(-shift, shift + 1), strict=True):
        size, start = GRID - 1 - abs(offset), max(offset, 0)
        window[:size, start : start + size] = np.eye(size) - 1 / size
    return windows


def _grids(vectors: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The gradients down and across each photo, as (N, rows, columns)."""
    down, across = np.split(vectors, 2, axis=1)
    return down.reshape(-1, GRID - 1, GRID), across.reshape(-1, GRID, GRID - 1)
