"""Works out what a photo's sidecars should hold, and writes them."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from foveal.pipeline.metadata import stars as tags
from foveal.pipeline.metadata.stars import CERTAIN, UNRATED, Kind, Metadata
from foveal.pipeline.metadata.xmp import Xmp
from foveal.runtime.files import atomic_write
from foveal.tools.stars.new_sidecar import new_sidecar

# A rejection is not recorded, since taking it back brings Foveal's stars back.
RECORDED = (Kind.STARS, Kind.CLEARED)


def plan_sidecars(photo: Path, metadata: Metadata, stars: int) -> dict[Path, bytes]:
    """The files to write, so that the photo has these stars unless a person has rated it."""
    rating, inside = metadata.rating, metadata.embedded.xmp
    if rating.kind in UNRATED:
        return _plan_own_stars(photo, metadata, stars)
    changed: dict[Path, Xmp] = {}
    for sidecar in (sidecar for sidecar in metadata.sidecars if not sidecar.is_shared):
        xmp, (kind, seen, _) = sidecar.xmp, sidecar.rating
        if kind in RECORDED and tags.YOURS not in xmp:
            # Without a record, stars that the person sets back to Foveal's would pass as Foveal's.
            if tags.OWN_STARS in xmp or (tags.DARKTABLE in xmp and tags.OWN_STARS in inside):
                xmp.update({tags.YOURS: f"{seen:g}"})
                changed[sidecar.path] = xmp
        # Foveal's stars in one file would hide the person's rating in another.
        elif (
            kind is Kind.FOVEAL and rating.kind in CERTAIN and _set_stars(xmp, f"{rating.stars:g}")
        ):
            changed[sidecar.path] = xmp
    if rating.kind in RECORDED and _is_changed_in_photo(metadata):
        for path, xmp in _packets(photo, metadata).items():
            if tags.YOURS_IN_PHOTO not in xmp:
                _set_stars(xmp, f"{rating.stars:g}")
                xmp.update({tags.YOURS_IN_PHOTO: f"{rating.stars:g}"})
                changed[path] = xmp
    return {path: bytes(xmp) for path, xmp in changed.items()}


def _plan_own_stars(photo: Path, metadata: Metadata, stars: int) -> dict[Path, bytes]:
    changed = {}
    for path, xmp in _packets(photo, metadata).items():
        # Otherwise a later rejection by the person would be taken for the one from the gallery.
        if was_rejected := xmp.get(tags.CHOSEN) == "-1":
            xmp.update({tags.CHOSEN: tags.UNDONE_REJECTION})
        if _set_stars(xmp, f"{stars}") or was_rejected:
            changed[path] = bytes(xmp)
    return changed


def plan_claim(photo: Path, metadata: Metadata) -> dict[Path, bytes]:
    """The files to write, so that the stars that the photo shows count as the person's."""
    stars, packets = f"{metadata.rating.stars:g}", _packets(photo, metadata)
    for xmp in packets.values():
        xmp.update({tags.RATING: stars, tags.YOURS: stars})
    return {path: bytes(xmp) for path, xmp in packets.items()}


def takes_choice(metadata: Metadata, stars: int) -> bool:
    """A choice replaces Foveal's stars or an earlier choice, but no rating that was set elsewhere.

    Nothing tells which of those two is the later.
    """
    rating, raws = metadata.rating, metadata.raws_sidecar
    if earlier := {sidecar.xmp.get(tags.CHOSEN) for sidecar in metadata.sidecars} - {""}:
        if rating.kind in CERTAIN and f"{rating.stars:g}" in earlier:
            return True
        # It was written once, and the person has undone it.
        if f"{stars}" in earlier or (stars == -1 and tags.UNDONE_REJECTION in earlier):
            return False
    is_raws = bool(raws and rating is raws.rating)
    return rating.kind in UNRATED or is_raws or rating[:2] == (Kind.STARS, stars)


def plan_choice(photo: Path, metadata: Metadata, stars: int) -> dict[Path, bytes]:
    """The files to write, so that the photo has these stars as the person's. -1 rejects it."""
    changed = {}
    for path, xmp in _packets(photo, metadata).items():
        if not xmp.get(tags.RATING) == xmp.get(tags.CHOSEN) == f"{stars}":
            if stars > 0:
                _set_stars(xmp, f"{stars}")
                xmp.update({tags.YOURS: f"{stars}"})
            xmp.update({tags.RATING: f"{stars}", tags.CHOSEN: f"{stars}"})
            changed[path] = bytes(xmp)
    return changed


def plan_undo(photo: Path, metadata: Metadata, stars: int) -> dict[Path, bytes]:
    """The files to write, to replace a rejection with the person's earlier stars, or else these."""
    packets = _packets(photo, metadata)
    for xmp in packets.values():
        _set_stars(xmp, xmp.get(tags.YOURS) or f"{stars}")
        xmp.update({tags.CHOSEN: xmp.get(tags.YOURS)})
    return {path: bytes(xmp) for path, xmp in packets.items()}


def _is_changed_in_photo(metadata: Metadata) -> bool:
    """Whether the person's rating replaced Foveal's stars inside the photo, as in an export."""
    if any(sidecar.rating.kind not in UNRATED for sidecar in metadata.sidecars):
        return False
    xmp = metadata.embedded.xmp
    return xmp.get(tags.OWN_STARS) not in ("", xmp.get(tags.RATING))


def _packets(photo: Path, metadata: Metadata) -> dict[Path, Xmp]:
    """darktable reads photo.jpg.xmp, and digiKam reads photo.xmp if there is one."""
    packets = {sidecar.path: sidecar.xmp for sidecar in metadata.sidecars if not sidecar.is_shared}
    if not any(path.stem == photo.name for path in packets):
        packets[photo.with_name(f"{photo.name}.xmp")] = new_sidecar(metadata)
    return packets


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
        if os.name == "posix":  # On Windows, a file takes its folder's permissions.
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
