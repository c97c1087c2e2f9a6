"""Walks the parts of JPEG, PNG and WebP files, without decoding them."""

import re
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from foveal.shards.codec import PNG_SIGNATURE

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION = 0x0112
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
# Not a stuffed 0xFF, a fill byte or a restart marker, which are all part of a scan.
JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
JPEG_END_MARKER = re.compile(JPEG_END)
JPEG_SCAN = 0xDA
JPEG_CODING = {*range(0xC0, 0xD0), *range(0xDA, 0xE0)}
PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP")


class JpegSegment(NamedTuple):
    """A JPEG marker, its header, and the data that follows it."""

    marker: int
    body: bytes
    data: slice  # Of the file, up to the next marker. After a scan's header, it is the scan.


def orientation(image: "Image") -> int:
    """The EXIF orientation, from 1 for upright to 8. Pillow also looks for it in XMP."""
    try:
        number = int(image.getexif().get(ORIENTATION, 1))
    except MemoryError:
        raise
    except Exception:  # noqa: BLE001 - Broken metadata does not make the photo unusable.
        return 1
    return number if 1 <= number <= 8 else 1


def jpeg_segments(content: bytes, *, join_scans: bool = False) -> Iterator[JpegSegment]:
    """The segments of a JPEG's first frame, stopping at any that is truncated.

    With `join_scans`, the first scan runs to the end marker, which is much quicker to find.
    """
    match = JPEG_MARKER.search(content, len(JPEG_START))
    while match and match[0] not in (JPEG_END, JPEG_START):
        marker, start = match[0][1], match.end()
        end = start + int.from_bytes(content[start : start + 2])
        if not start + 2 <= end <= len(content):
            return
        is_last = join_scans and marker == JPEG_SCAN
        match = (JPEG_END_MARKER if is_last else JPEG_MARKER).search(content, end)
        data = slice(end, match.start() if match else len(content))
        yield JpegSegment(marker, content[start + 2 : end], data)


def png_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each complete chunk before IEND: its name, and its bytes with length and checksum."""
    start = len(PNG_SIGNATURE)
    while (name := content[start + 4 : start + 8]) != b"IEND":
        end = start + 12 + int.from_bytes(content[start : start + 4])
        if end > len(content):
            return
        yield name, content[start:end]
        start = end


def webp_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's name and body."""
    start, end = 12, 8 + struct.unpack_from("<I", content, 4)[0]
    while start < end:
        name, length = struct.unpack_from("<4sI", content, start)
        yield name, content[start + 8 : start + 8 + length]
        start += 8 + length + length % 2


def riff_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(body)) + body + bytes(len(body) % 2)
