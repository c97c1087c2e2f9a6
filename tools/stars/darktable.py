"""Tells which photos have work in darktable's database that reading a sidecar would erase."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path

from foveal.pipeline.metadata import stars as tags
from foveal.pipeline.metadata.stars import Metadata
from foveal.runtime.errors import FovealError

QUERY = """
    SELECT folder, filename, flags, images.id IN (SELECT imgid FROM color_labels)
    FROM images JOIN film_rolls ON film_id = film_rolls.id WHERE version = 0
"""
STAR_BITS, REJECTED_BIT, OLD_REJECTED_STARS = 7, 8, 6
UNSAVED = "whose stars or labels may be only in darktable's database"
ADVICE = (
    "In darktable, set 'create XMP files' to 'on import', select these photos, and press "
    "'write sidecar files'. Then run this command again."
)
CAUTION = (
    "A photo program that reads these sidecars replaces the stars and colour labels that are only "
    "in its database. If it has any, make it write its own sidecars first."
)


class Darktable:
    """`library` is the database. With None it is looked for, and with "" none is read."""

    def __init__(self, library: str | None, one_star: str | None) -> None:
        self._no_stars = {"0", "1"} if one_star == "unrated" else {"0"}
        self._photos: dict[str, list[tuple[str, bool]]] = defaultdict(list)
        for path in _usual_libraries() if library is None else filter(None, [library]):
            try:
                self._read(Path(path))
            except sqlite3.Error as error:
                raise FovealError(
                    f"Cannot read darktable's database {path} ({error}). Close darktable, or "
                    "give --darktable-library another file, or '' for none."
                ) from None

    def has_unsaved(self, photo: Path, metadata: Metadata) -> bool:
        """Whether darktable has the photo, and its sidecar may lack what was set there."""
        if not self._photos:
            return False
        xmp = next((s.xmp for s in metadata.sidecars if s.path.stem == photo.name), None)
        for stars, has_colour in self._photos.get(str(photo.parent.resolve() / photo.name), ()):
            if xmp is None or tags.DARKTABLE not in xmp:
                return True
            # The database keeps Foveal's earlier stars until darktable reads the sidecar again.
            known = {xmp.get(tags.RATING), xmp.get(tags.OWN_STARS), *self._no_stars}
            if stars not in known and stars not in xmp.get(tags.REPLACED_STARS).split():
                return True
            if has_colour and "darktable:colorlabels" not in xmp:
                return True
        return False

    def _read(self, path: Path) -> None:
        resolve = cache(os.path.realpath)
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            database.text_factory = os.fsdecode
            for folder, name, flags, has_colour in database.execute(QUERY):
                stars = flags & STAR_BITS
                stars = -1 if flags & REJECTED_BIT or stars == OLD_REJECTED_STARS else stars
                self._photos[str(Path(resolve(folder), name))].append((str(stars), has_colour))


def _usual_libraries() -> Iterator[str]:
    """Where darktable keeps its database on Linux, macOS and Windows, and as a Flatpak or Snap."""
    folders = [
        os.environ.get("XDG_CONFIG_HOME") or "~/.config",
        os.environ.get("LOCALAPPDATA"),
        "~/.var/app/org.darktable.Darktable/config",
        "~/snap/darktable/current/.config",
    ]
    paths = (f"{folder}/darktable/library.db" for folder in folders if folder)
    return filter(os.path.isfile, map(os.path.expanduser, paths))
