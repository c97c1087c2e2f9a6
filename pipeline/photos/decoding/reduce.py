"""The quick way to the working size: reduce first, then apply the colour and the orientation.

Clipping and colour conversion give other results after averaging than before it, which would shift
the tones of a photo with harsh, fine detail. A sample of its pixels tells such a photo.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from foveal.pipeline.photos.decoding import nclx
from foveal.pipeline.photos.decoding.colour import COLOUR_TAGS, UPRIGHT, to_srgb
from foveal.pipeline.photos.decoding.drafts import (
    DRAFT,
    DRAFT_PIXELS,
    Draft,
    is_large,
    reduced_size,
)
from foveal.pipeline.photos.decoding.nclx import Pixels
from foveal.pipeline.photos.decoding.reasons import rejecting_damage
from foveal.pipeline.photos.decoding.resample import resample
from foveal.shards.photo_files import orientation

PATCHES = 256
PATCH_SIDE = 4  # In pixels at working size, so that a patch is about one pixel of `resized`.
# These steps spread points evenly over a square, and line up with no pattern in it.
STEPS = (0.7548776662, 0.5698402910)
COLOUR_ROUNDING = 0.08  # The shift that any conversion shows, from rounding alone.
# Errors in `resized` for each level that `_measure` gives, fitted on noisy, dark, saturated and
# patterned photos. A draft has lost its finest detail, so what is left of it counts for more.
DRAFT_ERRORS, WHOLE_ERRORS = (0.015, 0.4, 2), (0, 0.06, 1)
MAX_ERROR = 0.27  # Rounding adds up to 0.2, and the promise is 0.5.


@rejecting_damage()
def reduce_quickly(image: Image.Image, working_size: int) -> Image.Image | None:
    """A large photo as upright sRGB at working size. None if it needs the exact way."""
    image.load()
    if not (is_large(image, working_size) and _has_plain_colour(image)):
        return None
    full_size, extent = image.info.get(DRAFT, Draft(image.size, image.size))
    size = reduced_size(full_size, working_size)
    is_huge = image.width * image.height > DRAFT_PIXELS  # A copy of it may not fit in memory.
    if is_huge or min(size) < 2 * PATCH_SIDE:
        return None
    pixels, convert = np.asarray(image), partial(_to_srgb_like, image)
    levels = _measure(pixels, max(2, round(max(extent) / working_size)), convert)
    if np.dot(levels, DRAFT_ERRORS if DRAFT in image.info else WHOLE_ERRORS) > MAX_ERROR:
        return None
    reduced, transpose = convert(resample(pixels, size, extent)), UPRIGHT.get(orientation(image))
    return reduced if transpose is None else reduced.transpose(transpose)


def _has_plain_colour(image: Image.Image) -> bool:
    """Whether it is opaque 8-bit grey or RGB, and each pixel's colour depends on no other's."""
    tags = nclx.Tags.of(image.info.get(COLOUR_TAGS), None)
    return image.mode in ("L", "RGB") and not (
        image.has_transparency_data or (tags and tags.is_hdr)
    )


def _to_srgb_like(source: Image.Image, pixels: Pixels) -> Image.Image:
    """Convert pixels from the colour space of `source`."""
    image = Image.fromarray(pixels)
    image.info = {key: source.info.get(key) for key in ("icc_profile", COLOUR_TAGS)}
    return to_srgb(image)


def _measure(
    pixels: Pixels, factor: int, convert: Callable[[Pixels], Image.Image]
) -> tuple[float, float, float]:
    """Mean levels of fine detail, of detail past black or white, and of shift in colour.

    The shift is that of converting the colours after reducing by `factor`, instead of before.
    """
    side = PATCH_SIDE * factor
    windows = sliding_window_view(np.atleast_3d(pixels), (side, side), axis=(0, 1))
    corners = (np.outer(np.arange(PATCHES) + 0.5, STEPS) % 1 * windows.shape[:2]).astype(int)
    patches = np.moveaxis(windows[*corners.T], 1, -1)  # (PATCHES, side, side, channels)

    levels = patches.astype(np.int16)
    middle = levels[:, 1:-1, 1:-1]
    down = np.abs(2 * middle - levels[:, 2:, 1:-1] - levels[:, :-2, 1:-1])
    across = np.abs(2 * middle - levels[:, 1:-1, 2:] - levels[:, 1:-1, :-2])
    detail = (down + across) / np.float32(4)
    clipped = (detail - np.minimum(middle, 255 - middle)).clip(0)

    strip = patches.reshape(-1, side, *pixels.shape[2:])
    exact, shift = np.asarray(convert(strip)), 0.0
    if (exact != np.atleast_3d(strip)).any():
        quick = np.asarray(convert(np.rint(_means(strip, factor)).astype(np.uint8)))
        shift = np.abs(_means(exact, side) - _means(quick, PATCH_SIDE)).mean()
    return detail.mean(), clipped.mean(), max(0, shift - COLOUR_ROUNDING)


def _means(pixels: Pixels, side: int) -> Pixels:
    """The mean of each square block."""
    rows = pixels.reshape(-1, side, *pixels.shape[1:]).sum(axis=1, dtype=np.int32)
    return rows.reshape(len(rows), -1, side, *pixels.shape[2:]).sum(axis=2) / side**2
