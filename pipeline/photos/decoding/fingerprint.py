"""A short name for the picture in a file, which is found without decoding it.

It covers the coded pixels, the colour profile and the orientation. So a copy keeps it, and so does
a file that is given a rating or keywords. BMP and damaged files are hashed whole.
"""

import hashlib
import io
import re
from collections.abc import Callable, Iterable
from string import ascii_lowercase
from typing import Any, BinaryIO

from PIL import Image
from PIL.ExifTags import Base as Tag

from foveal.pipeline.photos.decoding import boxes, tiff
from foveal.pipeline.photos.decoding.exif import TIFF_MARK, png_info, read_directory, read_exif
from foveal.pipeline.photos.decoding.formats import identify
from foveal.pipeline.photos.decoding.reasons import Rejected, rejecting_damage
from foveal.runtime.photo_formats import RAW
from foveal.shards import photo_files

LETTERS = 16
BLOCK_BYTES = 2**20
# Nobody retouches a raw file, and the sensor's noise makes any part of it unique.
RAW_SAMPLE_BYTES = 2**18
JPEG_PICTURE_NOTES = (b"ICC_PROFILE\0", b"Adobe")
WEBP_PICTURE = (b"ICCP", b"ALPH", b"VP8 ", b"VP8L", b"ANMF")
TIFF_PICTURE = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.PhotometricInterpretation),
    *(Tag.ColorMap, Tag.JPEGTables, Tag.InterColorProfile),
)
GIF_XMP = re.compile(rb"!\xff\x0bXMP DataXMP.*?\x03\x02\x01\0\0", re.DOTALL)

Parts = Iterable[bytes | memoryview]


def fingerprint(file: BinaryIO) -> str:
    """Letters that change when the picture does. Only a fault of the disk or of memory raises."""
    try:
        with rejecting_damage():
            return _digest(PARTS.get(identify(file), _whole), file)
    except Rejected:
        return _digest(_whole, file)


def as_letters(digest: bytes) -> str:
    """A hash as text that no spreadsheet takes for a number, as it would `12e345`."""
    return "".join(ascii_lowercase[byte % len(ascii_lowercase)] for byte in digest[:LETTERS])


def _digest(parts_of: Callable[[BinaryIO], Parts], file: BinaryIO) -> str:
    content = hashlib.sha256()
    file.seek(0)
    for part in parts_of(file):
        content.update(part)
    return as_letters(content.digest())


def _whole(file: BinaryIO) -> Parts:
    return iter(lambda: file.read(BLOCK_BYTES), b"")


def _jpeg(file: BinaryIO) -> Parts:
    content, coding, notes = file.read(), list[bytes](), dict[str, bytes]()
    for marker, body, data in photo_files.jpeg_segments(content, join_scans=True):
        if marker == photo_files.JPEG_SCAN:  # Some programs keep ratings after its end.
            scans = memoryview(content)[data.start - len(body) - 2 : data.stop]
            return [*sorted(coding), scans, _orientation(notes)]
        if marker in photo_files.JPEG_CODING or body.startswith(JPEG_PICTURE_NOTES):
            coding.append(body)
        elif body.startswith(b"Exif\0\0"):
            notes.setdefault("exif", body)
        elif body.startswith(b"http://ns.adobe.com/xap/1.0/\0"):
            notes["xmp"] = body
    raise ValueError


def _png(file: BinaryIO) -> Parts:
    for name, chunk in photo_files.png_chunks(file.read()):
        if name in photo_files.PNG_CHUNKS:
            yield memoryview(chunk)[8:-4]
    yield _orientation(png_info(file))


def _webp(file: BinaryIO) -> Parts:
    chunks = list(photo_files.webp_chunks(file.read()))
    yield from (body for name, body in chunks if name in WEBP_PICTURE)
    named = dict(chunks)
    yield _orientation({"exif": named.get(b"EXIF"), "xmp": named.get(b"XMP ")})


def _heif(file: BinaryIO) -> Parts:
    content = file.read()
    spans = list(boxes.coded_spans(content)) or [(0, len(content))]
    yield from (memoryview(content)[start:end] for start, end in spans)
    yield boxes.properties(content)


def _gif(file: BinaryIO) -> Parts:
    yield GIF_XMP.sub(b"", file.read()[len(b"GIF89a") :])


def _tiff(file: BinaryIO) -> Parts:
    tags = read_directory(file)
    yield repr([tags.get(tag) for tag in TIFF_PICTURE]).encode()
    yield _tiff_orientation(tags)
    for start, length in tiff.coded_spans(tags):
        file.seek(start)
        while length > 0 and (block := file.read(min(length, BLOCK_BYTES))):
            length -= len(block)
            yield block


def _raw(file: BinaryIO) -> Parts:
    """Samples of each image in a TIFF. Other kinds of raw file end in the sensor's data."""
    is_tiff, size = TIFF_MARK.search(file.read(4)), file.seek(0, io.SEEK_END)
    images = map(tiff.coded_spans, tiff.directories(file) if is_tiff else ())
    spans = [image[len(image) // 2] for image in images if image]
    for offset, length in spans or [(max(0, size - 2 * RAW_SAMPLE_BYTES), 2 * RAW_SAMPLE_BYTES)]:
        file.seek(offset + max(0, length - RAW_SAMPLE_BYTES) // 2)
        yield file.read(min(length, RAW_SAMPLE_BYTES))
    yield _tiff_orientation(read_exif(file))


def _tiff_orientation(tags: Any) -> bytes:
    number = tags.get(Tag.Orientation)
    return str(number).encode() if number else _orientation({"xmp": tags.get(Tag.XMLPacket)})


def _orientation(notes: dict[Any, Any]) -> bytes:
    """The orientation that the decoder would find in an image with this `info`."""
    image = Image.Image()
    image.info = {name: note for name, note in notes.items() if note}
    return str(photo_files.orientation(image) if image.info else 1).encode()


PARTS: dict[str, Callable[[BinaryIO], Parts]] = {
    "JPEG": _jpeg,
    "PNG": _png,
    "WEBP": _webp,
    "HEIF": _heif,
    "AVIF": _heif,
    "GIF": _gif,
    "TIFF": _tiff,
    RAW: _raw,
}
