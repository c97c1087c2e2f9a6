"""What a decoder makes of each photo for the scorer. It imports no torch."""

import io
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from foveal.pipeline.photos.decoding import Rejected
from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.pipeline.photos.decoding.formats import identify
from foveal.pipeline.photos.photo import Photo, to_square
from foveal.pipeline.stages.ingest import Ingest
from foveal.tools.score_files.likeness import signature_and_thumbnail


class Decoded(NamedTuple):
    """What scoring needs of a photo."""

    photo: Photo
    signature: bytes | None
    fingerprint: str | None


@dataclass(frozen=True)
class Decoding:
    """How to decode photos, and what to make of each one before it is sent on."""

    ingest: Ingest
    side: int | None = None  # If given, only the photo's square of this side is kept.
    signatures: bool = False

    def __call__(self, source: Path | bytes | Image.Image) -> Decoded:
        if isinstance(source, Image.Image):
            mark, photo = None, self.ingest.from_image(source)
        else:
            # The fingerprint comes first, so that a file replaced meanwhile shows as changed.
            mark, photo = _fingerprint(source), self.ingest.from_file(source)
        signature = signature_and_thumbnail(photo.pixels) if self.signatures else None
        if self.side:
            photo = replace(photo, pixels=to_square(photo.image, self.side))
        return Decoded(photo, signature, mark)


def _fingerprint(source: Path | bytes) -> str | None:
    with (
        suppress(OSError, MemoryError, Rejected),  # Decoding then gives the reason.
        io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file,
    ):
        identify(file)  # So that a video is not read to its end.
        return fingerprint(file)
    return None
