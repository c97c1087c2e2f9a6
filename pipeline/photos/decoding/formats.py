"""Tells a photo's format by its content."""

from typing import BinaryIO

from foveal.pipeline.photos.decoding import tiff
from foveal.pipeline.photos.decoding.reasons import Rejected
from foveal.runtime.photo_formats import RAW, SIGNATURE_BYTES, UNSUPPORTED, format_of


def identify(file: BinaryIO) -> str:
    """The file's format, as a key of `SUPPORTED`. It calls no decoder that could crash."""
    file.seek(0)
    start = file.read(SIGNATURE_BYTES)
    if not start:
        raise Rejected("empty file")
    if (name := format_of(start)) is None:
        raise Rejected("not a photo in a known format")
    if name in UNSUPPORTED:
        raise Rejected(f"{name} is not supported: export it as JPEG or PNG")
    return RAW if name == "TIFF" and tiff.is_camera_raw(file) else name
