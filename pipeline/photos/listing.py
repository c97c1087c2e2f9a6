"""Lists the files under a folder, and tells which of them are photos."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import (
    COMMON_SUFFIXES,
    SIDECAR_SUFFIXES,
    SIGNATURE_BYTES,
    format_of,
    is_photo,
    without_suffix,
)
from foveal.runtime.run_files import is_surely_run
from foveal.runtime.storage import Location, ObjectInfo, Url, storage
from foveal.runtime.terminal import say
from foveal.runtime.text import pluralize, summarize_names
from foveal.runtime.threads import map_ahead

# Videos and their thumbnails that start as a photo does.
VIDEO_SUFFIXES = (".thm", ".mjpg", ".mjpeg", ".crm")

# Recycle bins, snapshots and thumbnails, as operating systems and NAS makers name them.
SYSTEM_FOLDER = re.compile(
    r"[#@$]recycle(\.bin)?|(?-i:RECYCLER)|Network (Recycle Bin( \d+)?|Trash Folder)|@sharebin"
    r"|[#@~]snapshots?|~snapsht|@Recently-Snapshot|@sharesnap|@GMT-[\d.-]+"
    r"|@eaDir|@__thumb|@Transcode|__MACOSX|System Volume Information|lost\+found",
    re.IGNORECASE,
)
# Folders that Apple's programs, Capture One and Lightroom manage. Only their originals are photos.
PACKAGE = r"(\.(photos?library|migrated(ap|photo)library|aplibrary|cocatalog)|/iPhoto Library)"
LIBRARY = re.compile(rf"({PACKAGE}|\.lrlibrary)/", re.IGNORECASE)
CACHE = re.compile(
    rf"(({PACKAGE}|\.lrlibrary/[^/]+)/(?!originals/|masters/)[^/]+|\.lrdata|\.lrcat-data"
    r"|/CaptureOne/(Cache|Settings\d*)|/iPod Photo Cache)/",
    re.IGNORECASE,
)

# Sorted file names under each folder's prefix ("", "images/", ...), the shallowest folder first.
Listing = dict[str, list[str]]


def find_photos(root: Location, files: Iterable[str]) -> list[str]:
    """Those of the files under `root` that have a photo's suffix, or else its first bytes.

    A file that cannot be opened counts as a photo, so that it is skipped by name.
    """
    files = list(files)
    photos = set(filter(is_photo, files))
    if len(photos) == len(files):
        return files
    stems = photos | set(map(without_suffix, photos))

    def needs_opening(file: str) -> bool:
        # Some sets have a sidecar for each photo, and opening them all would be slow in a bucket.
        is_sidecar = without_suffix(file) in stems and file.lower().endswith(SIDECAR_SUFFIXES)
        return not (file in photos or is_sidecar or file.lower().endswith(VIDEO_SUFFIXES))

    unknown = list(filter(needs_opening, files))
    paths = (root / file for file in unknown)
    verdicts = map_ahead(_may_be_photo, paths, storage(root).read_threads, ahead=100)
    photos.update(compress(unknown, list(verdicts)))
    return [file for file in files if file in photos]


def list_files(root: Location) -> tuple[Listing, dict[str, ObjectInfo]]:
    """The files under `root` and, in object storage, the size and ETag of each."""
    if isinstance(root, Url) and (listed := root.objects()):
        return list_objects(listed, report=True), listed
    if isinstance(root, Path) and root.is_dir():
        return dict(walk(root, report=True)), {}
    raise FovealError(f"There is no folder {root}. Give the folder that holds the photos.")


def program_folder(path: str | Path) -> str | None:
    """The photo program's cache that holds this file, if one does."""
    text = f"/{path}".replace(os.sep, "/")
    return text[1 : found.end() - 1] if (found := CACHE.search(text)) else None


def list_objects(paths: Iterable[str], *, report: bool = False) -> Listing:
    """What `walk` would give for a folder of these files."""
    folders: Listing = defaultdict(list, {"": []})
    for path in sorted(paths):
        *parents, name = path.split("/")
        if "/." not in f"/{path}" and not any(map(SYSTEM_FOLDER.fullmatch, parents)):
            folders[path.removesuffix(name)].append(name)
    runs = tuple(prefix for prefix, names in folders.items() if _is_run(prefix, names))
    caches = sorted(set(filter(None, map(program_folder, folders))))
    if report:
        _name_caches(caches)
    left_out = (*runs, *(f"{cache}/" for cache in caches))
    prefixes = sorted(folders, key=lambda prefix: (prefix.count("/"), prefix.split("/")))
    return {prefix: folders[prefix] for prefix in prefixes if not prefix.startswith(left_out)}


def walk(
    root: Path, unreadable: Callable[[Path], None] | None = None, *, report: bool = False
) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder's prefix and file names, without hidden files and Foveal's own runs.

    Photo programs' caches are left out too, and `report` names them. Links to folders are followed.
    A link that leads nowhere is listed as a file, so that whoever opens it reports it.
    A folder that cannot be listed is an error, unless `unreadable` is given: it gets the path.
    """
    visited: set[Path] = set()
    caches = []
    is_cache_wanted = program_folder(root.resolve() / "file")
    # Links wait until last, so that a folder with two names is listed under its own.
    folders, links = deque([""]), deque[str]()
    while folders or links:
        prefix = (folders or links).popleft()
        folder = (root / prefix).resolve()
        if folder in visited:
            continue
        visited.add(folder)
        if not is_cache_wanted and program_folder(folder / "file"):
            caches.append(str(root / prefix))
            continue
        try:
            names, subfolders = _scan(folder)
        except OSError:
            if unreadable is None:
                raise
            unreadable(root / prefix)
            continue
        if _is_run(prefix, names):
            continue
        yield prefix, names
        for name in subfolders:
            is_link = os.path.islink(folder / name)  # noqa: PTH114 - it never raises
            (links if is_link else folders).append(f"{prefix}{name}/")
    if report:
        _name_caches(caches)


def find_file(root: Location, listing: Listing, name: str) -> Location | None:
    """The shallowest file of this name, as it is given or in lower case."""
    for prefix, names in listing.items():
        for spelling in (name, name.lower()):
            if spelling in names:
                return root / f"{prefix}{spelling}"
    return None


def find_labels(root: Location, listing: Listing, name: str) -> Location:
    """Like `find_file`, for a label file that must be there."""
    if path := find_file(root, listing, name):
        return path
    raise FovealError(f"There is no {name} under {root}. Put it there, or give --labels FILE.")


def photos_by_stem(photos: list[str], folder_names: tuple[str, ...]) -> dict[str, str]:
    """Map stems to the photos under folders with these names, or under any if those hold none."""
    usual = re.compile(f"(^|/)({'|'.join(folder_names)})/", re.IGNORECASE)
    photos = list(filter(usual.search, photos)) or list(photos)
    # Of two photos with one stem, a JPEG or the like is kept over a raw file, and else the first.
    photos.sort(key=lambda photo: not photo.lower().endswith(COMMON_SUFFIXES))
    return {without_suffix(photo.rpartition("/")[2]): photo for photo in reversed(photos)}


def _name_caches(folders: list[str]) -> None:
    if folders:
        count = pluralize(len(folders), "folder")
        say(f"Left out {count} of photo programs' own files: {summarize_names(folders)}.")


def _may_be_photo(path: Location) -> bool:
    try:
        return bool(format_of(storage(path).read_start(SIGNATURE_BYTES)))
    except OSError:
        return True


def _is_run(prefix: str, names: list[str]) -> bool:
    """A run's folder holds a plot, which is not a photo."""
    return bool(prefix) and is_surely_run(names)


def _scan(folder: Path) -> tuple[list[str], list[str]]:
    """A folder's file names and subfolder names, without hidden and system ones."""
    names, subfolders = [], []
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            if _is_file_or_broken_link(entry):
                names.append(entry.name)
            elif entry.is_dir() and not SYSTEM_FOLDER.fullmatch(entry.name):
                subfolders.append(entry.name)
    return sorted(names), sorted(subfolders)


def _is_file_or_broken_link(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        if entry.is_symlink():
            entry.stat()
        return entry.is_file()
    return True
