"""Reads the tags of a TIFF structure, which is also what EXIF and most raw files are."""

from typing import BinaryIO

from PIL.TiffImagePlugin import ImageFileDirectory_v2

TIFF_STARTS = {b"II": b"II*\0", b"MM": b"MM\0*"}


def first_directory(file: BinaryIO) -> ImageFileDirectory_v2 | None:
    """None if the file is no such structure. A tag is decoded only when it is asked for."""
    file.seek(0)
    header = file.read(16)
    if header[:2] not in TIFF_STARTS or len(header) < 16:
        return None
    if b"+" not in header[2:4]:  # That marks a BigTIFF. Olympus and Panasonic have other marks.
        header = TIFF_STARTS[header[:2]] + header[4:8]
    tags = ImageFileDirectory_v2(header)
    file.seek(tags.next)
    tags.load(file)
    return tags
