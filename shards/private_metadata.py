"""Removes private metadata from a photo's file without changing a pixel.

Only what decoding needs is kept: the pixels, the colour profile and the orientation.
"""

import io
import struct

from foveal.shards.codec import PNG_SIGNATURE, Member, png_chunk
from foveal.shards.photo_files import (
    JPEG_CODING,
    JPEG_END,
    JPEG_SCAN,
    JPEG_START,
    ORIENTATION,
    PNG_CHUNKS,
    jpeg_segments,
    orientation,
    png_chunks,
    riff_chunk,
    webp_chunks,
)

JPEG_JFIF, JPEG_EXIF, JPEG_PROFILE, JPEG_ADOBE = 0xE0, 0xE1, 0xE2, 0xEE
WEBP_CHUNKS = (b"VP8X", b"ICCP", b"ALPH", b"VP8 ", b"VP8L")
WEBP_ANIMATION, WEBP_XMP, WEBP_EXIF = 2, 4, 8


def strip_metadata(member: Member) -> Member | None:
    """The same JPEG, PNG or still WebP without metadata. None for any other or malformed file."""
    from PIL import Image  # Here, so that other commands do not wait for it.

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
        if stripped != content and (turn := orientation(Image.open(io.BytesIO(content)))) != 1:
            stripped = rewrite(content, _orientation_exif(turn))
    except (OSError, ValueError, struct.error, Image.DecompressionBombError):
        return None
    return Member(member.extension, stripped)


def _orientation_exif(number: int) -> bytes:
    """An EXIF block with this orientation alone."""
    return b"MM\0*" + struct.pack(">IHHHIH2xI", 8, 1, ORIENTATION, 3, 1, number, 0)


def _strip_jpeg(content: bytes, exif: bytes) -> bytes:
    kept = []
    segments = list(jpeg_segments(content))
    if not any(segment.marker == JPEG_SCAN for segment in segments):
        raise ValueError("no scan")
    for marker, body, data in segments:
        if exif and marker in JPEG_CODING:
            kept.append(_jpeg_segment(JPEG_EXIF, b"Exif\0\0" + exif))
            exif = b""
        if marker in JPEG_CODING or (marker == JPEG_PROFILE and body.startswith(b"ICC_PROFILE\0")):
            kept.append(_jpeg_segment(marker, body))
        # Decoders tell the colour space by these two. JFIF may end in a thumbnail.
        elif marker == JPEG_JFIF and body.startswith(b"JFIF\0") and len(body) >= 14:
            kept.append(_jpeg_segment(marker, body[:12] + bytes(2)))
        elif marker == JPEG_ADOBE and body.startswith(b"Adobe"):
            kept.append(_jpeg_segment(marker, body[:12]))
        if marker == JPEG_SCAN:
            kept.append(content[data])
    return b"".join([JPEG_START, *kept, JPEG_END])


def _jpeg_segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _strip_png(content: bytes, exif: bytes) -> bytes:
    """An animation becomes its first frame."""
    chunks = list(png_chunks(content))
    names = [name for name, _ in chunks if name in PNG_CHUNKS]
    cut = len(PNG_SIGNATURE) + sum(len(chunk) for _, chunk in chunks)
    if b"IDAT" not in names or content[cut + 4 : cut + 8] == b"IDAT":
        raise ValueError("cut short")
    kept = [chunk for name, chunk in chunks if name in PNG_CHUNKS]
    if exif:
        kept.insert(names.index(b"IDAT"), png_chunk(b"eXIf" + exif))
    return b"".join([PNG_SIGNATURE, *kept, png_chunk(b"IEND")])


def _strip_webp(content: bytes, exif: bytes) -> bytes:
    chunks = []
    for kind, body in webp_chunks(content):
        if kind == b"VP8X":
            (flags,) = struct.unpack_from("B", body)
            if flags & WEBP_ANIMATION:
                raise ValueError("animated")
            flags = flags & ~(WEBP_XMP | WEBP_EXIF) | (WEBP_EXIF if exif else 0)
            body = bytes([flags]) + body[1:]
        if kind in WEBP_CHUNKS:
            chunks.append(riff_chunk(kind, body))
    if exif:
        chunks.append(riff_chunk(b"EXIF", exif))
    return riff_chunk(b"RIFF", b"".join([b"WEBP", *chunks]))
