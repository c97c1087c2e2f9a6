"""Removes private metadata from a photo's file without changing a pixel.

Only what decoding needs is kept: the pixels, the colour profile and the orientation.
"""

import io
import re
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from foveal.shards.codec import PNG_SIGNATURE, Member, png_chunk

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION = 0x0112
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
# Not a stuffed 0xFF, a fill byte or a restart marker, which are all part of a scan.
JPEG_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
JPEG_SCAN = 0xDA
JPEG_CODING = {*range(0xC0, 0xD0), *range(0xDA, 0xE0)}
JPEG_JFIF, JPEG_EXIF, JPEG_PROFILE, JPEG_ADOBE = 0xE0, 0xE1, 0xE2, 0xEE
PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP")
WEBP_CHUNKS = (b"VP8X", b"ICCP", b"ALPH", b"VP8 ", b"VP8L")
WEBP_ANIMATION, WEBP_XMP, WEBP_EXIF = 2, 4, 8


class JpegSegment(NamedTuple):
    """A JPEG marker, its header, and the data that follows it."""

    marker: int
    body: bytes
    data: slice  # Of the file, up to the next marker. After a scan's header, it is the scan.


class _NotRewritable(Exception):
    """The file is malformed or animated, so it cannot be rewritten safely."""


def strip_metadata(member: Member) -> Member | None:
    """The same JPEG, PNG or still WebP without metadata. None for any other or malformed file."""
    content = member.content
    if content.startswith(JPEG_START):
        rewrite = _strip_jpeg
    elif content.startswith(PNG_SIGNATURE):
        rewrite = _strip_png
    elif content.startswith(b"RIFF") and content[8:12] == b"WEBP":
        rewrite = _strip_webp
    else:
        return None
    try:
        stripped = rewrite(content, b"")
        if stripped != content and (exif := _orientation_exif(content)):
            stripped = rewrite(content, exif)
    except (_NotRewritable, struct.error):
        return None
    return Member(member.extension, stripped)


def orientation(image: "Image") -> int:
    """The EXIF orientation, from 1 for upright to 8. Pillow also looks for it in XMP."""
    try:
        number = int(image.getexif().get(ORIENTATION, 1))
    except MemoryError:
        raise
    except Exception:  # noqa: BLE001 - Broken metadata does not make the photo unusable.
        return 1
    return number if 1 <= number <= 8 else 1


def jpeg_segments(content: bytes) -> Iterator[JpegSegment]:
    """The segments of a JPEG's first frame, stopping at any that is truncated."""
    match = JPEG_MARKER.search(content, len(JPEG_START))
    while match and match[0] not in (JPEG_END, JPEG_START):
        marker, start = match[0][1], match.end()
        end = start + int.from_bytes(content[start : start + 2])
        if not start + 2 <= end <= len(content):
            return
        match = JPEG_MARKER.search(content, end)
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


def _orientation_exif(content: bytes) -> bytes:
    """An EXIF block with the file's orientation alone, or nothing if it is upright."""
    from PIL import Image  # Here, so that other commands do not wait for it.

    try:
        number = orientation(Image.open(io.BytesIO(content)))
    except (OSError, ValueError, Image.DecompressionBombError):
        raise _NotRewritable from None
    if number == 1:
        return b""
    return b"MM\0*" + struct.pack(">IHHHIH2xI", 8, 1, ORIENTATION, 3, 1, number, 0)


def _strip_jpeg(content: bytes, exif: bytes) -> bytes:
    parts = []
    segments = list(jpeg_segments(content))
    if not any(segment.marker == JPEG_SCAN for segment in segments):
        raise _NotRewritable
    for marker, body, data in segments:
        if exif and marker in JPEG_CODING:
            parts.append(_jpeg_segment(JPEG_EXIF, b"Exif\0\0" + exif))
            exif = b""
        if marker in JPEG_CODING or (marker == JPEG_PROFILE and body.startswith(b"ICC_PROFILE\0")):
            parts.append(_jpeg_segment(marker, body))
        # Decoders tell the colour space by these two. JFIF may end in a thumbnail.
        elif marker == JPEG_JFIF and body.startswith(b"JFIF\0") and len(body) >= 14:
            parts.append(_jpeg_segment(marker, body[:12] + bytes(2)))
        elif marker == JPEG_ADOBE and body.startswith(b"Adobe"):
            parts.append(_jpeg_segment(marker, body[:12]))
        if marker == JPEG_SCAN:
            parts.append(content[data])
    return b"".join([JPEG_START, *parts, JPEG_END])


def _jpeg_segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _strip_png(content: bytes, exif: bytes) -> bytes:
    """An animation becomes its first frame."""
    chunks = list(png_chunks(content))
    names = [name for name, _ in chunks if name in PNG_CHUNKS]
    cut = len(PNG_SIGNATURE) + sum(len(chunk) for _, chunk in chunks)
    if b"IDAT" not in names or content[cut + 4 : cut + 8] == b"IDAT":
        raise _NotRewritable
    parts = [chunk for name, chunk in chunks if name in PNG_CHUNKS]
    if exif:
        parts.insert(names.index(b"IDAT"), png_chunk(b"eXIf" + exif))
    return b"".join([PNG_SIGNATURE, *parts, png_chunk(b"IEND")])


def _strip_webp(content: bytes, exif: bytes) -> bytes:
    chunks = []
    for kind, body in webp_chunks(content):
        if kind == b"VP8X":
            (flags,) = struct.unpack_from("B", body)
            if flags & WEBP_ANIMATION:
                raise _NotRewritable
            flags = flags & ~(WEBP_XMP | WEBP_EXIF) | (WEBP_EXIF if exif else 0)
            body = bytes([flags]) + body[1:]
        if kind in WEBP_CHUNKS:
            chunks.append(riff_chunk(kind, body))
    if exif:
        chunks.append(riff_chunk(b"EXIF", exif))
    return riff_chunk(b"RIFF", b"".join([b"WEBP", *chunks]))


def riff_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(body)) + body + bytes(len(body) % 2)
