"""Reads HEIC and AVIF, which share a container, with their colour tags."""

import io
from typing import BinaryIO

import numpy as np
from PIL import Image

from foveal.pipeline.photos.decoding import boxes, nclx
from foveal.pipeline.photos.decoding.colour import COLOUR_TAGS
from foveal.pipeline.photos.decoding.drafts import FULL_SIZE
from foveal.pipeline.photos.decoding.reasons import Reason, import_extra


def open_heic(file: BinaryIO) -> Image.Image:
    """Open a HEIC without registering the plugin, which would change a host program's Pillow."""
    file.seek(0)
    image = import_extra(Reason.NEEDS_HEIC).HeifImageFile(file)
    # The decoder turns the image upright, and the host's Pillow would warn of damaged tags.
    image.info.pop("exif", None)
    return image


def read(image: Image.Image, content: bytes, draft: tuple[int, int] | None) -> Image.Image:
    """Decode an opened image. Pillow does not pass on an AVIF's colour tags."""
    if COLOUR_TAGS not in image.info and (nclx_box := boxes.colour_tags(content)):
        image.info[COLOUR_TAGS] = nclx_box
    tags = nclx.Tags.of(image.info.get(COLOUR_TAGS), image.info.get("icc_profile"))
    if tags and image.format == "HEIF" and image.mode == "RGB" and image.info["bit_depth"] > 8:
        # Rounding to 8 bits before the conversion would show as bands.
        heic = import_extra(Reason.NEEDS_HEIC).open_heif(
            io.BytesIO(content), convert_hdr_to_8bit=False
        )
        return Image.fromarray(nclx.convert(np.asarray(heic[heic.primary_index]), tags))
    image.info[FULL_SIZE] = image.size
    image.draft(None, draft)
    image.load()
    return image
