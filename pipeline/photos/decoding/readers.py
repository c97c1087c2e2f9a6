"""Hands a file to the decoder for its format."""

import io
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from foveal.pipeline.photos.decoding import damage, heif, raw, tiff
from foveal.pipeline.photos.decoding.colour import COLOUR_TAGS
from foveal.pipeline.photos.decoding.drafts import DRAFT_PIXELS
from foveal.pipeline.photos.decoding.formats import identify
from foveal.pipeline.photos.decoding.reasons import Reason, Rejected, check_size, rejecting_damage
from foveal.runtime.photo_formats import RAW
from foveal.shards.photo_files import jpeg_segments

# These decoders mistake a failed read for damage, so a file up to this size is read beforehand.
BUFFERED_FORMATS, BUFFERED_BYTES = ("TIFF", "HEIF"), 2**27
PYTHON_HEADER_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF")
DEEP_FRAMES = (0xC1, 0xC2, 0xC3)  # These may have more than 8 bits.
DEEP_JPEG = "12-bit or 16-bit JPEG is not supported: export it as 8-bit JPEG or PNG"
LARGEST_WEBP = 16383**2


@rejecting_damage()
def read_header(file: BinaryIO) -> Image.Image | None:
    """Open a photo without decoding it. None if even that needs a decoder that could crash."""
    kind = identify(file)
    return _open(file, kind) if kind in PYTHON_HEADER_FORMATS else None


def open_image(file: BinaryIO, working_size: int, *, draft: bool = False) -> Image.Image:
    """Decode a photo. A bad one raises `Rejected`; `OSError` and `MemoryError` pass through.

    With `draft`, a JPEG or a raw file's preview is decoded at the least that `working_size` needs.
    """
    with rejecting_damage():
        kind = identify(file)
    is_buffered = kind in BUFFERED_FORMATS and file.seek(0, io.SEEK_END) <= BUFFERED_BYTES
    try:
        with rejecting_damage():
            source = io.BytesIO(_content(file)) if is_buffered else file
            return _decode(source, kind, working_size, working_size if draft else None)
    except Rejected as rejection:
        if not is_buffered and rejection.reason is Reason.BROKEN:
            file.seek(0)
            while file.read(2**20):  # Raises if the disk is at fault.
                pass
        raise


@rejecting_damage()
def open_stored(content: bytes) -> Image.Image:
    """Decode a store's member as it was when stored, so that it matches its digest and views.

    A build stores only JPEG, PNG and WebP. Version 1 stores also hold files that `open_image`
    rejects or reads differently.
    """
    file = io.BytesIO(content)
    kind = identify(file)
    image = _open(file, "TIFF" if kind == RAW else kind)
    image.load()
    image.info.pop(COLOUR_TAGS, None)
    return image


def _decode(file: BinaryIO, kind: str, working_size: int, reduce_to: int | None) -> Image.Image:
    if kind == RAW:
        return raw.read(file, working_size, reduce_to)
    if kind == "TIFF":
        return tiff.read(file)
    image = _open(file, kind)
    content = _content(file)
    pixels = image.width * image.height
    draft = (2 * working_size, 2 * working_size) if pixels > DRAFT_PIXELS else None
    with rejecting_damage(pixels):
        if kind == "JPEG":
            return damage.read_jpeg(image, content, draft, reduce_to)
        damage.check_zero_fill(kind, content)
        if kind in ("HEIF", "AVIF"):
            return heif.read(image, content, draft)
        image.load()
    return image


def _open(file: BinaryIO, kind: str) -> Image.Image:
    if kind == "HEIF":
        image = heif.open_heic(file)
    else:
        # WebP's decoder allocates the image before it tells the size.
        with rejecting_damage(LARGEST_WEBP if kind == "WEBP" else 0):
            try:
                image = Image.open(file, formats=[kind])
            except UnidentifiedImageError:
                if kind == "JPEG" and _is_deep_jpeg(_content(file)):
                    raise Rejected(DEEP_JPEG) from None
                raise
    check_size(*image.size)
    return image


def _is_deep_jpeg(content: bytes) -> bool:
    return any(part.marker in DEEP_FRAMES and part.body[0] > 8 for part in jpeg_segments(content))


def _content(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()
