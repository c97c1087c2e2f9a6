"""The chosen photo files, laid out as they are below the folder that they share."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from foveal.pipeline.listing import SIDECAR_SUFFIXES
from foveal.runtime.errors import FovealError
from foveal.tools.selection.sources import Item, photo_item

Row = tuple[str, float]  # A photo's `path` and `score`.


class Photos:
    """Chosen photos on a disk, by folder, so that each folder is searched for sidecars once."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[str, Row]] = defaultdict(dict)

    def add(self, file: str, row: Row) -> None:
        folder, name = os.path.split(file)
        # After a link, only the file system knows where `..` leads.
        absolute = os.path.realpath if ".." in folder.split(os.sep) else os.path.abspath  # noqa: PTH206
        self._folders[absolute(folder)][name] = row

    def copy(self, out: Path, advance: Callable[[int], None], *, as_links: bool) -> None:
        """Sidecars are always copied, since an editor would write through a link to one."""
        shared: set[Path] = set()  # `a.xmp` belongs to both `a.nef` and `a.jpg`.
        for photo, _, name, sidecars in self._walk():
            target = out / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if as_links:
                _unused(target, photo).symlink_to(photo)
            else:
                shutil.copy2(photo, _unused(target, photo))
            for sidecar in set(sidecars) - shared:
                shutil.copy2(sidecar, _unused(target.with_name(sidecar.name), sidecar))
            shared.update(sidecars)
            advance(1)

    def items(self) -> Iterator[Item]:
        for photo, row, name, sidecars in self._walk():
            yield photo_item(photo, *row, name, sidecars)

    def _walk(self) -> Iterator[tuple[Path, Row, Path, list[Path]]]:
        """Each photo with its row, its path below the shared folder, and its sidecars."""
        root = os.path.commonpath(list(self._folders)) if self._folders else ""
        for name, rows in self._folders.items():
            folder = Path(name)
            sidecars, below = _sidecars(folder, rows), folder.relative_to(root)
            for photo, row in rows.items():
                found = [folder / sidecar for sidecar in sorted(sidecars.get(photo, ()))]
                yield folder / photo, row, below / photo, found


def _sidecars(folder: Path, photos: Collection[str]) -> dict[str, list[str]]:
    """For each photo's name, the likes of `a.xmp`, `a.jpg.xmp` and `a.txt` in its folder."""
    owners, sidecars = defaultdict(list), defaultdict(list)
    for photo in photos:
        for stem in {photo, photo.rpartition(".")[0] or photo}:
            owners[stem].append(photo)
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.lower().endswith(SIDECAR_SUFFIXES) and name not in photos and entry.is_file():
                for photo in owners.get(name.rpartition(".")[0], ()):
                    sidecars[photo].append(name)
    return sidecars


def _unused(target: Path, source: Path) -> Path:
    if os.path.lexists(target):
        raise FovealError(
            f"{source} and another file have names that differ only in case or accents, and the "
            "disk of --out takes them for one. Choose another disk, or add --as tars."
        )
    return target
