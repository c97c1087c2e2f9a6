"""Converts views for a pack. Photos get one format, upright and with no private metadata.

Readers name a field after its member's extension, and most of them ignore EXIF orientation.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps

from foveal.pipeline.photos.decoding import Rejected, to_srgb
from foveal.runtime.errors import FovealError
from foveal.runtime.process import configure_pillow
from foveal.runtime.terminal import progress, say
from foveal.shards.codec import Member, decode
from foveal.shards.photo_files import orientation
from foveal.shards.private_metadata import strip_metadata
from foveal.shards.reader import Reader
from foveal.shards.recipe import PHOTO

EXTENSIONS = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}
# Not HEIC or AVIF, whose colour tags only ingest reads.
CONVERTIBLE_FORMATS = [*EXTENSIONS, "TIFF", "BMP", "GIF"]
CONVERTIBLE_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")


def photo_extension(reader: Reader, jpeg_quality: int | None) -> str:
    """The photos' own format if all of them can be copied in it, else the one to convert to."""
    configure_pillow()
    extensions: set[str | None] = set()
    with progress("Checking photos", len(reader.labels)) as advance:
        for row in range(len(reader.labels)):
            with _open_photo(reader, row) as (_, copy):
                extensions.add(copy and copy.extension)
            advance(1)
    if len(extensions) == 1 and (extension := extensions.pop()):
        return extension
    if jpeg_quality:
        return "jpg"
    say("The photos cannot all be copied in one format, so they become PNG. --jpeg is smaller.")
    return "png"


def packed_photo(reader: Reader, row: int, extension: str, jpeg_quality: int | None) -> Member:
    """A photo in the pack's format: copied without its metadata if possible, else converted."""
    with _open_photo(reader, row) as (image, copy):
        if copy and copy.extension == extension:
            return copy
        return Member(extension, _convert(image, jpeg_quality if extension == "jpg" else None))


def packed_view(member: Member, jpeg_quality: int | None) -> Member:
    """A view as stored or, given a quality, as a JPEG. Maps hold measurements, so stay lossless."""
    if jpeg_quality and member.extension == "png" and (image := decode(member.content)).ndim == 3:
        return Member("jpg", _convert(Image.fromarray(image), jpeg_quality))
    return member


@contextmanager
def _open_photo(reader: Reader, row: int) -> Iterator[tuple[Image.Image, Member | None]]:
    """Yield a photo, not yet decoded, and its stripped file, or None if it must be converted."""
    stored = reader.member(PHOTO, row)
    stripped = strip_metadata(stored)
    try:
        image = Image.open(io.BytesIO((stripped or stored).content), formats=CONVERTIBLE_FORMATS)
        if not stripped and image.mode not in CONVERTIBLE_MODES:
            raise ValueError(image.mode)
        # For a PNG with no EXIF before its pixels, Pillow would decode them to look for it.
        if stripped and ("exif" not in image.info or orientation(image) == 1):
            yield image, Member(EXTENSIONS[str(image.format)], stripped.content)
        else:
            yield image, None
    except (OSError, ValueError, SyntaxError, Rejected):
        raise FovealError(
            f"The photo {reader.labels.ids[row]!r} is stored in a form whose private metadata "
            "cannot be removed here. Build the store again into a new folder, or leave photo "
            "out of --views."
        ) from None


def _convert(image: Image.Image, jpeg_quality: int | None) -> bytes:
    """Encode an upright JPEG or, with no quality, PNG. Only the colour profile is kept."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "CMYK":  # PNG has none.
        image = to_srgb(image)
        image.info.clear()  # The new profile holds the time, and a pack's bytes never vary.
    profile, buffer = image.info.pop("icc_profile", None), io.BytesIO()
    if jpeg_quality:
        # With its profile taken away, `to_srgb` only makes it opaque and 8-bit.
        opaque = to_srgb(image).convert(Image.getmodebase(image.mode).replace("P", "RGB"))
        options = {"quality": jpeg_quality, "subsampling": "4:4:4", "comment": b"", "xmp": b""}
        opaque.save(buffer, "JPEG", icc_profile=profile, **options)
    else:
        image.save(buffer, "PNG", icc_profile=profile, compress_level=1)
    return buffer.getvalue()
