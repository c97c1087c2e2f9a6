"""Reads when and how a photo was taken, and by which camera, without decoding it."""

import io
import math
import re
import struct
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from numbers import Real
from typing import Any, BinaryIO

from PIL.ExifTags import Base as Tag

from foveal.pipeline.photos.decoding.exif import TIFF_STARTS, first_directory
from foveal.runtime.storage import Url
from foveal.shards.copies.shots import Capture

SEARCHED_BYTES = 2**17
CAMERA_TAGS = (Tag.Make, Tag.Model, Tag.BodySerialNumber)
EXPOSURE_TAGS = (Tag.ExposureTime, Tag.ISOSpeedRatings, Tag.FNumber)
BRACKET_TAGS = (Tag.ExposureBiasValue, Tag.ExposureMode)
WANTED_TAGS = (*CAMERA_TAGS, *EXPOSURE_TAGS, *BRACKET_TAGS, Tag.DateTimeOriginal)
AUTO_BRACKET = 2


def read_capture(path: str | Url) -> Capture | None:
    """None if the file has no valid capture time, or cannot be read."""
    with (
        suppress(OSError, ValueError, TypeError, OverflowError, SyntaxError, struct.error),
        warnings.catch_warnings(action="ignore"),  # Pillow warns of damaged tags.
        _open(path) as file,
    ):
        tags = _exif(file)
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


def _exposure(tags: dict[int, Any]) -> tuple[float, float, bool]:
    """The last three fields of a Capture. A missing ISO or aperture counts as unchanged."""

    def number(tag: int, default: float) -> float:
        value = tags.get(tag)
        return float(value) if isinstance(value, Real) and math.isfinite(value) else default

    light = number(Tag.ExposureTime, 0) * number(Tag.ISOSpeedRatings, 1)
    light /= number(Tag.FNumber, 1) ** 2 or 1
    stops = math.log2(light) if light > 0 else math.nan
    return number(Tag.ExposureBiasValue, 0), stops, tags.get(Tag.ExposureMode) == AUTO_BRACKET


def _exif(file: BinaryIO) -> dict[int, Any]:
    """EXIF is a small TIFF in any format, so a search finds it without a parser for each."""
    content = file.read(SEARCHED_BYTES)
    if content[:2] in TIFF_STARTS:  # A TIFF, or one of most makers' raw files.
        return _tags(file)
    if len(content) == SEARCHED_BYTES and not content.startswith(b"\xff\xd8"):
        file.seek(-SEARCHED_BYTES, io.SEEK_END)  # WebP, and some PNG and HEIC, keep it last.
        content += file.read()
    tags: dict[int, Any] = {}
    start = -1
    for _ in range(2):  # Canon's CR3 has the camera in one TIFF, and the time in the next.
        found = [at for mark in TIFF_STARTS.values() if (at := content.find(mark, start + 1)) >= 0]
        if found and Tag.DateTimeOriginal not in tags:
            start = min(found)
            tags = _tags(io.BytesIO(content[start:])) | tags
    return tags


def _tags(file: BinaryIO) -> dict[int, Any]:
    """The wanted tags of a TIFF's first directory, and of the EXIF directory that it points to."""
    if (directory := first_directory(file)) is None:
        return {}
    tags: dict[int, Any] = {tag: directory[tag] for tag in WANTED_TAGS if tag in directory}
    if offset := directory.get(Tag.ExifOffset):
        file.seek(offset)
        directory.load(file)
        tags |= {tag: directory[tag] for tag in WANTED_TAGS if tag in directory}
    return tags
