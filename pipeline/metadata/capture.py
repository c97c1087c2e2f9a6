"""Reads when and how a photo was taken, and by which camera, without decoding it."""

import io
import math
import re
import struct
import warnings
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from numbers import Real
from typing import Any, BinaryIO

from PIL.ExifTags import Base as Tag

from foveal.pipeline.photos.decoding.exif import SEARCHED_BYTES, read_exif
from foveal.runtime.storage import Url
from foveal.shards.copies.shots import Capture

CAMERA_TAGS = (Tag.Make, Tag.Model, Tag.BodySerialNumber)
AUTO_BRACKET = 2


def read_capture(path: str | Url) -> Capture | None:
    """None if the file has no valid capture time, or cannot be read."""
    with (
        suppress(OSError, ValueError, TypeError, OverflowError, SyntaxError, struct.error),
        warnings.catch_warnings(action="ignore"),  # Pillow warns of damaged tags.
        _open(path) as file,
    ):
        tags = read_exif(file)
        clock = map(int, re.findall(r"\d+", tags.get(Tag.DateTimeOriginal, ""))[:6])
        year, month, day, hour, minute, second = clock
        time = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
        camera = " ".join(str(tags.get(tag, "")).strip("\0 ") for tag in CAMERA_TAGS)
        return Capture(camera.strip(), int(time.timestamp()), *_exposure(tags))
    return None


def _open(path: str | Url) -> BinaryIO:
    if isinstance(path, Url):
        return io.BytesIO(path.read_start(SEARCHED_BYTES))
    return open(path, "rb")  # noqa: PTH123 - a Path is slow to make


def _exposure(tags: Mapping[int, Any]) -> tuple[float, float, bool]:
    """The last three fields of a Capture. A missing ISO or aperture counts as unchanged."""

    def number(tag: int, default: float) -> float:
        value = tags.get(tag)
        return float(value) if isinstance(value, Real) and math.isfinite(value) else default

    light = number(Tag.ExposureTime, 0) * number(Tag.ISOSpeedRatings, 1)
    light /= number(Tag.FNumber, 1) ** 2 or 1
    stops = math.log2(light) if light > 0 else math.nan
    return number(Tag.ExposureBiasValue, 0), stops, tags.get(Tag.ExposureMode) == AUTO_BRACKET
