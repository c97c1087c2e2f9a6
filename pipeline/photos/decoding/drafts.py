"""How far libjpeg may reduce a JPEG as it decodes. Pillow calls the result a draft."""

from typing import NamedTuple, cast

from PIL import Image
from PIL.ImageFile import ImageFile

from foveal.shards.photo_files import orientation

Size = tuple[int, int]

DRAFT = "foveal_draft"  # The key of a `Draft` in an image's `info`.
FULL_SIZE = "foveal_full_size"  # Likewise of a raw file's or a HEIC's size, as the image lies.
FIRST_SIDEWAYS = 5  # Of the orientations.
# Past this, even a full decode takes a draft, to spare memory.
DRAFT_PIXELS = 64_000_000
# libjpeg only averages blocks, so a draft leaves this factor to a better filter. A larger draft
# costs little, as most of the time goes on unpacking the file.
MARGIN = 1.75
# `resized` hardly reduces a panorama's short side, so errors along it are not averaged away.
VIEW_SIDE, VIEW_MARGIN = 224, 4
READ_BYTES = 2**24  # libjpeg takes a slower path near the end of each read.


class Draft(NamedTuple):
    """Where a draft came from."""

    full_size: Size
    extent: tuple[float, float]  # The part that the photo fills, less a partial last block.


def is_large(image: Image.Image, working_size: int) -> bool:
    """Whether a decoded photo is large enough to gain much from being reduced first."""
    return DRAFT in image.info or max(image.size) >= 2 * working_size


def original_size(image: Image.Image) -> Size:
    """The upright width and height of the photo that a decoded image shows, at whatever scale."""
    draft = image.info.get(DRAFT)
    width, height = image.info.get(FULL_SIZE) or (draft.full_size if draft else image.size)
    return (height, width) if orientation(image) >= FIRST_SIDEWAYS else (width, height)


def reduced_size(size: Size, working_size: int) -> Size:
    """The size of a photo once it is within the working size."""
    scale = min(1, working_size / max(size))
    width, height = (max(1, round(length * scale)) for length in size)
    return width, height


def smallest_draft(jpeg: Image.Image, working_size: int) -> Size | None:
    """The least that has to be decoded of an opened JPEG. None if it needs every pixel."""
    samplings = [max(across, down) for _, across, down, _ in getattr(jpeg, "layer", ())]
    if jpeg.mode == "CMYK" or max(samplings) > 2:  # Their colours would shift or smear.
        return None
    width, height = (
        int(max(MARGIN * length, VIEW_MARGIN * min(length, VIEW_SIDE)))
        for length in reduced_size(jpeg.size, working_size)
    )
    return (width, height) if 2 * width <= jpeg.width and 2 * height <= jpeg.height else None


def load_draft(image: Image.Image, size: Size | None) -> Image.Image:
    """Decode an opened image at no less than `size`, or whole. A draft records its `Draft`."""
    full_size = image.size
    drafted = image.draft(None, size)
    cast(ImageFile, image).decodermaxblock = READ_BYTES
    image.load()
    if drafted and image.size != full_size:
        image.info[DRAFT] = Draft(full_size, drafted[1][2:])
    return image
