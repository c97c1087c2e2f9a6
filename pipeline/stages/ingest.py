"""The only stage that reads users' files, and the only one that may reject a photo."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, ClassVar

import numpy as np
from PIL import Image

from foveal.pipeline.photos.decoding import Rejected, open_image, open_stored, read_header, to_srgb
from foveal.pipeline.photos.decoding.drafts import DRAFT, is_large, original_size, reduced_size
from foveal.pipeline.photos.decoding.reasons import Reason
from foveal.pipeline.photos.decoding.reduce import reduce_quickly
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages.base import require
from foveal.runtime.storage import Location, storage
from foveal.shards.codec import Member, encode
from foveal.shards.private_metadata import strip_metadata
from foveal.shards.recipe import DECODE, FULL, INGEST, REDUCED

EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}
PNG_BYTES_PER_PIXEL = 1.9
# What work starts from when no store or checkpoint gives it a recipe.
NEW_RECIPE = {INGEST: {DECODE: REDUCED}}


@dataclass(frozen=True)
class Ingest:
    """Decodes a photo, and reduces it so that its longer side is at most `working_size`.

    The default is the size of AVA's photos, so crops and saliency see every photo at that scale.

    With `decode="reduced"`, a photo of twice that size or more is reduced before anything else,
    which is several times quicker. Its pixels then differ slightly, and its random crops move.
    """

    # Raise it to make builds reread the originals. Views stay fresh if their pixels are the same.
    version: ClassVar[int] = 2

    working_size: int = 800
    decode: str = FULL

    def __post_init__(self) -> None:
        require(224 <= self.working_size <= 4096, "ingest.working_size must be 224 to 4096.")
        require(self.decode in (REDUCED, FULL), f"ingest.decode must be {REDUCED} or {FULL}.")

    def from_image(self, image: Image.Image) -> Photo:
        """Convert an open image to upright sRGB within the working size."""
        return self._quickly(image) or self._exactly(image)

    def from_file(self, source: Location | bytes) -> Photo:
        """Decode a user's file or its content. Raises Rejected if it cannot be used."""
        with _opened(source) as file:
            return self._read(file)[0]

    def for_storing(self, source: Location | bytes) -> tuple[Photo, Member]:
        """The photo, and the form in which it is stored, which has no private metadata."""
        with _opened(source) as file:
            photo, image = self._read(file)
            if max(image.size) > self.working_size:
                return photo, encode(photo.pixels, find_runs=False)
            file.seek(0)
            return photo, _stripped_file(image, file.read()) or encode(photo.pixels)

    def restore(self, content: bytes) -> tuple[Photo, Member]:
        """Like `for_storing`, for a stored photo. It may be the last copy, so it keeps its size."""
        try:
            image = open_image(io.BytesIO(content), self.working_size)
        except Rejected as rejection:
            image = open_stored(content)
            if rejection.reason is Reason.NEEDS_RAW:  # Its thumbnail must not replace it.
                return self.from_image(image), Member("tiff", content)
        member = _stripped_file(image, content) or encode(np.asarray(to_srgb(image)))
        photo = self.from_stored(member.content)
        # The original's size is lost, so a PNG that fills the working size may have been large.
        fills_size = member.extension == "png" and max(image.size) >= self.working_size
        return replace(photo, was_large=photo.was_large or fills_size), member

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

    def _read(self, file: BinaryIO) -> tuple[Photo, Image.Image]:
        """A file's photo, and the image that it was made from."""
        image = open_image(file, self.working_size, draft=self.decode == REDUCED)
        if self.decode == REDUCED and DRAFT in image.info:
            if photo := self._quickly(image):
                return photo, image
            image = open_image(file, self.working_size)
        return self.from_image(image), image

    def _quickly(self, image: Image.Image) -> Photo | None:
        reduced = reduce_quickly(image, self.working_size) if self.decode == REDUCED else None
        return None if reduced is None else Photo(np.asarray(reduced), True, original_size(image))

    def _exactly(self, image: Image.Image) -> Photo:
        upright = to_srgb(image)
        if (size := reduced_size(upright.size, self.working_size)) != upright.size:
            upright = upright.resize(size, Image.Resampling.LANCZOS)
        return Photo(np.asarray(upright), is_large(image, self.working_size), original_size(image))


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
        raise Rejected(Reason.MISSING) from None
    except MemoryError:
        raise Rejected(Reason.OUT_OF_MEMORY) from None
    except OSError as error:
        raise Rejected(Reason.UNREADABLE, error.strerror) from None
