"""The only stage that reads users' files, and the only one that may reject a photo."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, ClassVar

import numpy as np
from PIL import Image

from foveal.pipeline.decoding import Rejected, open_image, open_stored, read_header, to_srgb
from foveal.pipeline.decoding.reasons import NEEDS_RAW, OUT_OF_MEMORY
from foveal.pipeline.photo import Photo
from foveal.pipeline.stages.base import require
from foveal.runtime.storage import Location, storage
from foveal.shards.codec import Member, encode
from foveal.shards.metadata import strip_metadata

EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}
PNG_BYTES_PER_PIXEL = 1.9


@dataclass(frozen=True)
class Ingest:
    """Decodes a photo, and reduces it so that its longer side is at most `working_size`.

    The default is the size of AVA's photos, so crops and saliency see every photo at that scale.
    """

    # Raise it to make builds reread the originals. Views stay fresh if their pixels are the same.
    version: ClassVar[int] = 2

    working_size: int = 800

    def __post_init__(self) -> None:
        require(224 <= self.working_size <= 4096, "ingest.working_size must be 224 to 4096.")

    def from_image(self, image: Image.Image) -> Photo:
        """Convert an open image to upright sRGB within the working size."""
        image = to_srgb(image)
        scale = self.working_size / max(image.size)
        if scale < 1:
            width, height = (max(1, round(length * scale)) for length in image.size)
            image = image.resize((width, height), Image.Resampling.LANCZOS)
        return Photo(np.asarray(image))

    def from_file(self, source: Location | bytes) -> Photo:
        """Decode a user's file or its content. Raises Rejected if it cannot be used."""
        with _opened(source) as file:
            return self.from_image(open_image(file, self.working_size))

    def for_storing(self, path: Location) -> tuple[Photo, Member]:
        """The photo, and the form in which it is stored, which has no private metadata."""
        with _opened(path) as file:
            image = open_image(file, self.working_size)
            photo = self.from_image(image)
            if max(image.size) > self.working_size:
                return photo, encode(photo.pixels)
            file.seek(0)
            return photo, _stripped_file(image, file.read()) or encode(photo.pixels)

    def restore(self, content: bytes) -> tuple[Photo, Member]:
        """Like `for_storing`, for a stored photo. It may be the last copy, so it keeps its size."""
        try:
            image = open_image(io.BytesIO(content), self.working_size)
        except Rejected as reason:
            image = open_stored(content)
            if str(reason) == NEEDS_RAW:  # Its thumbnail must not replace it.
                return self.from_image(image), Member("tiff", content)
        member = _stripped_file(image, content) or encode(np.asarray(to_srgb(image)))
        return self.from_image(image), member

    def from_stored(self, content: bytes) -> Photo:
        """Decode a photo from its member of ingest's tar."""
        return self.from_image(open_stored(content))

    def stored_size(self, path: Path) -> int:
        """Estimate a photo's stored bytes from its header, as only workers may risk decoding it."""
        header = None
        with suppress(Rejected), _opened(path) as file:
            header = read_header(file)
        if header is None:
            return self.reduced_size()
        if max(header.size) > self.working_size:
            return self.reduced_size(*header.size)
        if header.format in EXTENSIONS:
            return path.stat().st_size
        return round(PNG_BYTES_PER_PIXEL * header.width * header.height)

    def reduced_size(self, width: int = 4, height: int = 3) -> int:
        """About how many bytes a photo of this shape takes, once it is reduced."""
        scale = self.working_size / max(width, height)
        return round(PNG_BYTES_PER_PIXEL * width * height * scale**2)


def _stripped_file(image: Image.Image, content: bytes) -> Member | None:
    """The file less its metadata, or None if its pixels have to be stored instead."""
    extension = EXTENSIONS.get(str(image.format))
    return strip_metadata(Member(extension, content)) if extension else None


@contextmanager
def _opened(source: Location | bytes) -> Iterator[BinaryIO]:
    """Open a file, or raise Rejected. An error of object storage stops the build instead."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else storage(source).open() as file:
            yield file
    except FileNotFoundError:
        raise Rejected("missing") from None
    except MemoryError:
        raise Rejected(OUT_OF_MEMORY) from None
    except OSError as error:
        raise Rejected(f"unreadable ({error.strerror})") from None
