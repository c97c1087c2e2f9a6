"""Finds and reads TIFF structures: TIFFs, most raw files, and the EXIF inside any other format."""

import io
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, BinaryIO

from PIL import PngImagePlugin, TiffImagePlugin, TiffTags
from PIL.ExifTags import Base as Tag

Tags = TiffImagePlugin.ImageFileDirectory_v2

SEARCHED_BYTES = 2**17
TIFF_STARTS = {b"II": b"II*\0", b"MM": b"MM\0*"}
TIFF_MARK = re.compile(rb"\*(?:(?<=II\*)\0|(?<=MM\0\*))")  # Starting at a literal is quicker.
PNG_NOTES = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")


def read_directory(file: BinaryIO, offset: int = 0) -> Tags:
    """The directory at an offset, or the first. It lacks tags if it is cut short or is no TIFF's.

    A tag is decoded only when it is asked for.
    """
    file.seek(0)
    header = file.read(16)
    if header[:2] not in TIFF_STARTS or len(header) < 16:
        return Tags()
    if b"+" not in header[2:4]:  # That marks a BigTIFF. Olympus and Panasonic have other marks.
        header = TIFF_STARTS[header[:2]] + header[4:8]
    tags = Tags(header)
    file.seek(min(offset or tags.next, file.seek(0, io.SEEK_END)))
    tags.load(file)
    if Tag.IPTCNAA in tags:  # Its bytes are often marked as numbers.
        tags.tagtype[Tag.IPTCNAA] = TiffTags.UNDEFINED
    return tags


def read_exif(file: BinaryIO) -> Mapping[int, Any]:
    """The camera's tags in a photo of any format. A search finds them without a parser for each."""
    directories = []
    # A CR3 has the camera in one structure and the time in the next. An RW2's JPEG has its rating.
    for structure in islice(_structures(file), 2):
        directories.append(first := read_directory(structure))
        if isinstance(offset := first.get(Tag.ExifOffset), int):
            directories.append(read_directory(structure, offset))
            if structure is not file:
                break
    return ChainMap(*directories)


def png_info(file: BinaryIO) -> dict[Any, Any]:
    """A PNG's EXIF and text. Pillow reaches those after the pixels only by decoding the pixels."""
    stream = PngImagePlugin.PngStream(file)
    file.seek(8)
    while (chunk := stream.read())[0] != b"IEND":
        kind, start, length = chunk
        if kind in PNG_NOTES:
            stream.call(kind, start, length)
        file.seek(start + length + 4)
    info = stream.im_info
    for key, name in ("xmp", "xmp"), ("exif", "exif"), ("exif", "APP1"), ("iptc", "iptc"):
        if profile := info.get(f"Raw profile type {name}"):  # As ImageMagick and Exiv2 write it.
            info.setdefault(key, bytes.fromhex(profile.split(maxsplit=2)[2]))
    return {"xmp": info.get("XML:com.adobe.xmp"), **info}


def _structures(file: BinaryIO) -> Iterator[BinaryIO]:
    """The file itself if it is one, and then those inside it, unless it is a standard TIFF."""
    file.seek(0)
    content = file.read(SEARCHED_BYTES)
    if content[:2] in TIFF_STARTS:
        yield file
    if content[:4] in TiffImagePlugin.PREFIXES:
        return
    if len(content) == SEARCHED_BYTES and not content.startswith(b"\xff\xd8"):
        file.seek(-SEARCHED_BYTES, io.SEEK_END)  # WebP, and some PNG and HEIC, keep it last.
        content += file.read()
    for found in TIFF_MARK.finditer(content):
        yield io.BytesIO(content[found.end() - 4 :])
