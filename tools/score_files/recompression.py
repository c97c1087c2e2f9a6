"""Tells which of two files of one size was made from the other, by marking it or saving it again.

Saving a JPEG again changes it in a way that can be repeated. Another exposure has other noise.
"""

import io
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foveal.pipeline.photos.decoding import Rejected, read_header
from foveal.pipeline.photos.decoding.colour import UPRIGHT
from foveal.pipeline.photos.decoding.reasons import rejecting_damage
from foveal.shards.photo_files import orientation

BLOCK = 8  # JPEG's own, so that sampled rows of blocks are compressed as they were in the photo.
MOST_ROWS = 64  # Of blocks.
ROUNDING = 0.4  # The error in grey levels that converting colours and rounding can leave.
MARGIN = 1.3  # Over the error of one compression, for a photo that has been through two.
MARK_LEVELS = 8  # What a mark adds to a block's error.


class Greys(NamedTuple):
    """Rows of blocks from all over an upright photo, and its JPEG quantization table if any."""

    levels: NDArray[np.uint8]
    table: list[int] | None


def read_greys(path: str) -> Greys | None:
    """None if the file is unreadable, or needs a decoder that could crash."""
    try:
        with open(path, "rb") as file, rejecting_damage():  # noqa: PTH123 - a Path is slow to make
            if (image := read_header(file)) is None:
                return None
            image.draft("L", None)
            grey, turn = image.convert("L"), UPRIGHT.get(orientation(image))
    except (Rejected, OSError):
        return None
    levels = np.asarray(grey if turn is None else grey.transpose(turn))
    rows, columns = (side // BLOCK for side in levels.shape)
    if not (rows and columns):
        return None
    strips = levels[: rows * BLOCK, : columns * BLOCK].reshape(rows, BLOCK, -1)
    sample = np.concatenate(strips[:: -(-rows // MOST_ROWS)])
    return Greys(sample, getattr(image, "quantization", {}).get(0))


def is_made_from(copy: Greys, source: Greys) -> bool:
    """Whether both are one exposure, and `copy` has been marked or compressed since."""
    if copy.levels.shape != source.levels.shape:
        return False
    fine, coarse = sorted((copy, source), key=_coarseness)
    # Flat blocks are alike in any two frames.
    detail = np.maximum(_edges(fine.levels), _edges(coarse.levels))
    detailed = detail >= np.median(detail[detail > 0] if detail.any() else 0)
    gaps = _errors(fine.levels, coarse.levels)
    losses = _errors(fine.levels, _compressed(fine.levels, coarse.table))
    if np.median(gaps[detailed]) > MARGIN * np.median(losses[detailed]) + ROUNDING:
        return False
    if (marked := gaps > MARK_LEVELS + 2 * losses).any():
        return bool(_edges(copy.levels)[marked].sum() > _edges(source.levels)[marked].sum())
    if _coarseness(fine) == _coarseness(coarse):
        return False
    # A finer file that the coarser one gives again holds nothing more.
    again = np.median(_errors(_compressed(coarse.levels, fine.table), fine.levels)[detailed])
    return copy is (fine if again <= ROUNDING else coarse)


def _coarseness(greys: Greys) -> int:
    return sum(greys.table or ())


def _compressed(levels: NDArray[np.uint8], table: list[int] | None) -> NDArray[np.uint8]:
    if table is None:
        return levels
    Image.fromarray(levels).save(jpeg := io.BytesIO(), "JPEG", qtables=[table])
    return np.asarray(Image.open(jpeg))


def _errors(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> NDArray[np.float32]:
    return _by_block(np.abs(one.astype(np.float32) - other)).mean(axis=(1, 2))


def _edges(levels: NDArray[np.uint8]) -> NDArray[np.float32]:
    blocks = _by_block(levels.astype(np.float32))
    down, across = ((np.diff(blocks, axis=axis) ** 2).sum(axis=(1, 2)) for axis in (1, 2))
    return down + across


def _by_block(levels: NDArray[np.float32]) -> NDArray[np.float32]:
    rows = levels.reshape(len(levels) // BLOCK, BLOCK, -1, BLOCK)
    return rows.swapaxes(1, 2).reshape(-1, BLOCK, BLOCK)
