"""Reads camera raw files through LibRaw."""

import io
from contextlib import suppress
from typing import Any, BinaryIO

from PIL import Image

from foveal.pipeline.photos.decoding.damage import read_jpeg
from foveal.pipeline.photos.decoding.drafts import FIRST_SIDEWAYS, FULL_SIZE
from foveal.pipeline.photos.decoding.reasons import (
    Reason,
    Rejected,
    check_size,
    import_extra,
    rejecting_damage,
)
from foveal.shards.photo_files import ORIENTATION, orientation

ORIENTATION_OF_FLIP = (1, 2, 4, 3, 5, 8, 6, 7)
# Exposure is part of what is rated, so it is not corrected. The gamma is sRGB's.
AS_SHOT = {"use_camera_wb": True, "no_auto_bright": True, "gamma": (2.4, 12.92)}
WHOLE = 0.95  # A full-size preview lacks the sensor's margins.
UNSUPPORTED = "camera raw that is damaged, or that LibRaw does not support"


def read(file: BinaryIO, working_size: int, reduce_to: int | None) -> Image.Image:
    """The camera's own preview if it is large enough, else a quick demosaic of the sensor data."""
    rawpy = import_extra(Reason.NEEDS_RAW)
    file.seek(0)
    try:
        with rawpy.imread(file) as raw:
            check_size(raw.sizes.width, raw.sizes.height)
            short_side, long_side = sorted((raw.sizes.width, raw.sizes.height))
            with suppress(Rejected), rejecting_damage():
                preview = _preview(raw, working_size, reduce_to)
                if max(preview.size) >= min(working_size, WHOLE * long_side):
                    return _of_size(preview, short_side, long_side)
        file.seek(0)  # LibRaw forgets the file after a damaged preview.
        with rawpy.imread(file) as raw:
            half_size = long_side >= 2 * working_size
            image = _to_image(raw.postprocess(half_size=half_size, **AS_SHOT))
            return _of_size(image, short_side, long_side)
    except rawpy.LibRawFileUnsupportedError:
        raise Rejected(UNSUPPORTED) from None


def _of_size(image: Image.Image, short: int, long: int) -> Image.Image:
    """Record the sensor's size in an image that may be smaller."""
    image.info[FULL_SIZE] = (long, short) if image.width > image.height else (short, long)
    return image


def _preview(raw: Any, working_size: int, reduce_to: int | None) -> Image.Image:
    """The largest embedded image, tagged with the orientation that turns it upright."""
    data = raw.extract_thumb().data
    if isinstance(data, bytes):
        header = Image.open(io.BytesIO(data), formats=["JPEG"])
        image = read_jpeg(header, data, (2 * working_size, 2 * working_size), reduce_to)
    else:
        image = _to_image(data)
    number = orientation(image)
    if number == 1:
        number = ORIENTATION_OF_FLIP[raw.sizes.flip]
    is_turned = (image.width - image.height) * (raw.sizes.width - raw.sizes.height) < 0
    image.getexif()[ORIENTATION] = 1 if is_turned and number >= FIRST_SIDEWAYS else number
    return image


def _to_image(pixels: Any) -> Image.Image:
    """Copy LibRaw's buffer into an image. A monochrome camera gives one channel."""
    return Image.fromarray((pixels[..., 0] if pixels.shape[2] == 1 else pixels).copy())
