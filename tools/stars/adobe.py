"""photo.xmp beside a raw file, which is the only sidecar that Lightroom and Bridge read."""

import os
from dataclasses import replace
from pathlib import Path

from foveal.pipeline.metadata import stars as tags
from foveal.pipeline.metadata.stars import Kind, Metadata, Rating, Sidecar
from foveal.runtime.photo_formats import RAW_SUFFIXES
from foveal.tools.stars.new_sidecar import new_sidecar

CAUTION = (
    "In Lightroom, Read Metadata from Files also replaces edits that are only in the catalogue. "
    "So first save your metadata to the files, and then run `foveal stars` again."
)
UNSEEN = "Lightroom and Bridge read a sidecar only for a raw file, other than DNG, that has its own"


def with_sidecar(
    photo: Path, metadata: Metadata, namesakes: list[str], create: bool
) -> Metadata | None:
    """The metadata with photo.xmp among the sidecars to write, or None if it is not this photo's.

    Without `create`, that is only a photo.xmp to which Foveal has given stars before.
    """
    if not _has_sidecar(photo.name):
        return None
    if found := [sidecar for sidecar in metadata.sidecars if sidecar.path.stem != photo.name]:
        (sidecar,) = found
    else:
        path = photo.with_suffix(".xmp")
        if not create or any(map(os.path.lexists, (path, path.with_suffix(".XMP")))):
            return None
        sidecar = Sidecar(path, new_sidecar(metadata), Rating(Kind.NONE), is_shared=False)
    if not (create or (tags.OWN_STARS in sidecar.xmp and tags.OWNER_SUFFIX in sidecar.xmp)):
        return None
    if tags.OWNER_SUFFIX not in sidecar.xmp:
        # Two raw files have the same claim to it, and a.jpg.xmp is a.jpg's.
        if any(map(_has_sidecar, namesakes)) or photo.with_suffix("").is_file():
            return None
        sidecar.xmp.update({tags.OWNER_SUFFIX: photo.suffix[1:]})
    others = [each for each in metadata.sidecars if each is not sidecar]
    # As Foveal's, an unrated one gets the rating that the person gave elsewhere.
    rating = Rating(Kind.FOVEAL) if sidecar.rating.kind is Kind.NONE else sidecar.rating
    return replace(metadata, sidecars=[*others, replace(sidecar, rating=rating, is_shared=False)])


def _has_sidecar(name: str) -> bool:
    """Adobe's programs keep a DNG's metadata inside it, as they do a JPEG's."""
    return name.lower().endswith(RAW_SUFFIXES) and not name.lower().endswith(".dng")
