"""The chosen photo files, laid out as they are below the folder that all scored photos share."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import SIDECAR_SUFFIXES, without_suffix
from foveal.tools.select.output_layout import SPLIT, shared_folder
from foveal.tools.select.samples import Item, add_part, image_suffix

Row = tuple[str, float | None]  # A photo's `path` and `score`.

DARKTABLE_COPY = re.compile(r"(.+)_\d{2,}(\.\w+)\.xmp")  # A duplicate's edits: `a_01.jpg.xmp`.
# Google Takeout cuts `a.jpg.supplemental-metadata` to this length, before any `(1)` and `.json`.
TAKEOUT_LONGEST = 46
TAKEOUT_ENDS = "|".join(re.escape(".supplemental-metadata"[:n]) for n in range(23))
TAKEOUT_JSON = re.compile(rf"(.+?)(?:{TAKEOUT_ENDS})(\(\d+\))?\.json")


class Photos:
    """Chosen photos on a disk, by folder, so that each folder is searched for sidecars once."""

    def __init__(self, scored_folders: Iterable[str]) -> None:
        """It takes every scored folder, so that a class or a split is kept whatever is chosen."""
        places = {Path(_absolute(folder)) for folder in scored_folders if "://" not in folder}
        self._root = shared_folder(places)
        tops = {"".join(place.relative_to(self._root).parts[:1]) for place in places}
        self._has_splits = all(map(SPLIT.fullmatch, tops))
        self._folders: dict[str, dict[str, Row]] = defaultdict(dict)

    def add(self, file: str, row: Row) -> None:
        folder, name = os.path.split(file)
        self._folders[_absolute(folder)][name] = row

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
        """Each photo as a sample, with its sidecars as parts."""
        for photo, (path, score), name, sidecars in self._walk():
            content = photo.read_bytes()
            image = name.suffix[1:].lower() or image_suffix(content)
            parts = {image: content}
            for sidecar in sidecars:
                part = sidecar.name[len(name.stem) :] if sidecar.name.startswith(name.stem) else ""
                add_part(parts, (part or sidecar.suffix).lstrip("._").lower(), sidecar.read_bytes())
            split = Path(name.parts[0] if self._has_splits else "")
            yield Item(path, None, score, name.with_suffix("").as_posix(), image, parts, split)

    def _walk(self) -> Iterator[tuple[Path, Row, Path, list[Path]]]:
        """Each photo with its row, its path below the shared folder, and its sidecars."""
        for name, rows in self._folders.items():
            folder = Path(name)
            sidecars, below = _sidecars(folder, rows), folder.relative_to(self._root)
            for photo, row in rows.items():
                found = [folder / sidecar for sidecar in sorted(sidecars.get(photo, ()))]
                yield folder / photo, row, below / photo, found


def _absolute(folder: str) -> str:
    # After a link, only the file system knows where `..` leads.
    absolute = os.path.realpath if ".." in folder.split(os.sep) else os.path.abspath  # noqa: PTH206
    return absolute(folder)


def _sidecars(folder: Path, photos: Collection[str]) -> dict[str, set[str]]:
    """For each photo's name, the likes of `a.xmp`, `a.jpg.xmp` and `a.txt` in its folder."""
    owners, in_takeout, sidecars = defaultdict(list), defaultdict(list), defaultdict(set)
    for photo in photos:
        for stem in photo, without_suffix(photo):
            owners[stem].append(photo)
        in_takeout[_takeout_name(photo)].append(photo)
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if name.lower().endswith(SIDECAR_SUFFIXES) and name not in photos and entry.is_file():
                found = owners.get(stem := without_suffix(name), [])
                if (copy := DARKTABLE_COPY.fullmatch(name)) and not (folder / stem).exists():
                    found = owners.get(copy[1] + copy[2], [])
                elif takeout := TAKEOUT_JSON.fullmatch(name):
                    stem = takeout[1] + (takeout[2] or "")
                    found = found + in_takeout.get(stem, []) + owners.get(stem, [])
                for photo in found:
                    sidecars[photo].add(name)
    return sidecars


def _takeout_name(photo: str) -> str:
    """Google Takeout calls `a(1).jpg` `a.jpg(1)`, and gives an edited copy no JSON of its own."""
    stem, suffix = os.path.splitext(photo)  # noqa: PTH122 - a Path is slow to make
    stem, number = re.findall(r"(?s)(.*?)(?:-edited)?(\(\d+\))?$", stem)[0]
    return (stem + suffix)[:TAKEOUT_LONGEST] + number


def _unused(target: Path, source: Path) -> Path:
    if os.path.lexists(target):
        raise FovealError(
            f"{source} and another file have names that differ only in case or accents, and the "
            "disk of --out takes them for one. Choose another disk, or add --as tars."
        )
    return target
