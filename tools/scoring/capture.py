"""Reads when a photo was taken, and by which camera, without decoding it."""

import io
import re
import struct
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, BinaryIO, NamedTuple

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

SEARCHED_BYTES = 2**17
# EXIF is a small TIFF, in whatever format holds it.
TIFF_STARTS = {b"II": b"II*\0", b"MM": b"MM\0*"}
CAMERA_TAGS = (Tag.Make, Tag.Model, Tag.BodySerialNumber)


class Capture(NamedTuple):
    """A camera's name, which may be empty, and its clock in seconds."""

    camera: str
    second: int


def read_capture(path: str) -> Capture | None:
    """None if the file has no valid capture time, or cannot be read."""
    with (
        suppress(OSError, ValueError, TypeError, OverflowError, SyntaxError, struct.error),
        warnings.catch_warnings(action="ignore"),  # Pillow warns of damaged tags.
        open(path, "rb") as file,  # noqa: PTH123 - a Path is slow to make
    ):
        tags = _exif(file)
        clock = map(int, re.findall(r"\d+", tags.get(Tag.DateTimeOriginal, ""))[:6])
        year, month, day, hour, minute, second = clock
        time = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
        camera = " ".join(str(tags.get(tag, "")).strip("\0 ") for tag in CAMERA_TAGS)
        return Capture(camera.strip(), int(time.timestamp()))
    return None


def _exif(file: BinaryIO) -> dict[int, Any]:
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
    file.seek(0)
    header = file.read(8)
    # Olympus and Panasonic put their own mark after the byte order.
    directory = ImageFileDirectory_v2(TIFF_STARTS[header[:2]] + header[4:])
    tags: dict[int, Any] = {}
    offset = directory.next
    for _ in range(2):
        if offset:
            file.seek(offset)
            directory.load(file)
            wanted = (*CAMERA_TAGS, Tag.DateTimeOriginal)
            tags |= {tag: directory[tag] for tag in wanted if tag in directory}
            offset = directory.get(Tag.ExifOffset, 0)
    return tags
