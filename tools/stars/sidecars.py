"""Works out what a photo's sidecars should hold, and writes them."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL.ExifTags import Base as Tag

from foveal.pipeline.datasets import stars as tags
from foveal.pipeline.datasets.embedded import Embedded
from foveal.pipeline.datasets.stars import CERTAIN, UNRATED, Kind, Metadata
from foveal.pipeline.datasets.xmp import Xmp
from foveal.runtime.files import atomic_write

# An exported photo's edits would be applied again, and a copy of the rest could go out of date.
NOT_COPIED = (
    *("darktable:", "crs:", "foveal:", "tiff:Orientation"),
    *(tags.RATING, tags.ACDSEE_RATING, tags.PERCENT_RATING),
)
# A property's kind of array, its data set in IPTC's second record, and its EXIF tag.
DESCRIPTIONS = {
    "dc:subject": ("Bag", 25, None),
    "dc:title": ("Alt", 5, None),
    "dc:description": ("Alt", 120, Tag.ImageDescription),
    "dc:creator": ("Seq", 80, Tag.Artist),
    "dc:rights": ("Alt", 116, Tag.Copyright),
}
IPTC_CHARSET, IPTC_UTF8 = (1, 90), b"\x1b%G"
NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def plan_sidecars(photo: Path, metadata: Metadata, stars: int) -> dict[Path, bytes]:
    """The files to write, so that the photo has these stars unless a person has rated it."""
    rating = metadata.rating
    # digiKam reads photo.xmp if there is one, and darktable reads photo.jpg.xmp.
    sidecars = [sidecar for sidecar in metadata.sidecars if not sidecar.is_shared]
    if rating.kind in UNRATED:
        value, packets = f"{stars}", {sidecar.path: sidecar.xmp for sidecar in sidecars}
        if not any(path.stem == photo.name for path in packets):
            packets[photo.with_name(f"{photo.name}.xmp")] = _new_sidecar(metadata)
    elif rating.kind in CERTAIN:
        # Foveal's stars in one file would hide the person's rating in another.
        value = f"{rating.stars:g}"
        packets = {s.path: s.xmp for s in sidecars if s.rating.kind is Kind.FOVEAL}
    else:
        return {}
    return {path: bytes(xmp) for path, xmp in packets.items() if _set_stars(xmp, value)}


def check_writable(path: Path) -> None:
    """Replacing a file would ignore its permissions, and would turn a link into a copy."""
    if path.is_symlink():
        raise OSError(errno.EPERM, "a link")
    is_locked = path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))
    if is_locked or not os.access(path.parent, os.W_OK):
        raise OSError(errno.EACCES, "read-only")


def write_sidecar(path: Path, content: bytes, photo: Path) -> None:
    """Write atomically, and keep the permissions and the owner of a file that is there.

    A new one takes the photo's, since it repeats what may be private. Its owner can write to it.
    """
    is_new = not path.exists()
    like = (photo if is_new else path).stat()
    mode = (like.st_mode & 0o666) | stat.S_IWUSR if is_new else stat.S_IMODE(like.st_mode)
    with atomic_write(path) as file:
        with suppress(PermissionError):
            os.fchmod(file.fileno(), mode)
            os.fchown(file.fileno(), like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
        file.write(content)


def _set_stars(xmp: Xmp, stars: str) -> bool:
    """Set the rating and Foveal's record of it. Returns whether that changed anything."""
    old = xmp.get(tags.RATING)
    if old == stars == xmp.get(tags.OWN_STARS):
        return False
    values = {tags.RATING: stars, tags.OWN_STARS: stars}
    if old not in ("", "0", stars):
        values[tags.REPLACED_STARS] = " ".join(sorted({old, *xmp.get(tags.REPLACED_STARS).split()}))
    xmp.update(values)
    return True


def _new_sidecar(metadata: Metadata) -> Xmp:
    """Both programs ignore a photo's own keywords and title once it has a sidecar, so copy them."""
    xmp = Xmp()
    for source in *(sidecar.xmp for sidecar in metadata.sidecars), metadata.embedded.xmp:
        xmp.copy_from(source, lambda name: not name.startswith(NOT_COPIED))
    for name, kind, texts in _descriptions(metadata.embedded):
        if name not in xmp:
            xmp.add_array(name, kind, texts[:1] if kind == "Alt" else texts)
    return xmp


def _descriptions(embedded: Embedded) -> Iterator[tuple[str, str, list[str]]]:
    """The keywords, title and so on in IPTC or else in EXIF, as XMP properties."""
    charset = "utf-8" if embedded.iptc.get(IPTC_CHARSET) == IPTC_UTF8 else "cp1252"
    for name, (kind, number, tag) in DESCRIPTIONS.items():
        values = embedded.iptc.get((2, number))
        values = values if isinstance(values, list) else [values]
        texts = [value.decode(charset, "replace") for value in values if value]
        if not texts and tag and isinstance(text := embedded.exif.get(tag), str):
            texts = [text.encode("latin-1").decode(errors="replace")]  # Pillow assumes Latin-1.
        if texts := list(filter(None, (NOT_XML.sub(" ", text).strip() for text in texts))):
            yield name, kind, texts
