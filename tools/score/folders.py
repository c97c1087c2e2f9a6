"""Tells a folder that holds a data set from one of photos, and lists the data set's files."""

import json
from collections.abc import Callable
from contextlib import suppress

from foveal.pipeline.packs.folder import FORMAT_VERSION, RECORD_NAME
from foveal.pipeline.photos.listing import Listing, find_photos, list_objects, walk
from foveal.runtime.errors import FovealError, check_format
from foveal.runtime.photo_formats import is_photo
from foveal.runtime.storage import Location, Url, storage
from foveal.runtime.terminal import say, warn
from foveal.runtime.text import pluralize
from foveal.runtime.threads import map_ahead
from foveal.shards.containers import is_container, is_parquet, is_tar
from foveal.shards.containers.parquet import image_columns, open_parquet
from foveal.shards.containers.tar import PHOTO_VIEWS
from foveal.shards.recipe import INGEST, PHOTO
from foveal.shards.store import LABELS_NAME, MANIFEST_NAME, open_shards

MOST_LOOSE_PHOTOS = 100  # A folder with more is not listed to its end to look for tars.
STATS_SUFFIX = "_stats.json"  # img2dataset writes it beside each tar, with a Parquet of metadata.


def data_set_in(root: Location) -> list[str] | None:
    """The files to score in a folder with more containers than photos, or else None.

    So a backup or an earlier file of scores among someone's photos adds no rows.
    """
    unreadable: list[Location] = []
    listing, is_whole = _list(root, unreadable.append)
    stores = tuple(prefix for prefix in listing if _is_store(prefix, listing))
    photo_tars = tuple(f"{store}{INGEST}/" for store in stores)
    files = [
        prefix + name
        for prefix, names in listing.items()
        if prefix in photo_tars or not prefix.startswith(stores)
        for name in names
    ]
    if isinstance(root, Url) or (
        is_whole and sum(map(is_container, files)) > sum(map(is_photo, files))
    ):
        if found := _data_set_files(root, listing, stores):
            if unreadable:
                raise FovealError(f"Cannot list {unreadable[0]}. Make it readable, or move it.")
            return found
        if isinstance(root, Url):
            raise FovealError(f"There is no tar or Parquet file of images in {root}.")
    elif tar := next(filter(is_tar, files), None):
        warn(f"{root} is a folder of photos. To score tars in it, such as {root / tar}, name them.")
    return None


def _list(root: Location, unreadable: Callable[[Location], None]) -> tuple[Listing, bool]:
    """The folder's files, and whether that is all of them."""
    if isinstance(root, Url):
        return list_objects(root.objects()), True
    listing, photos = {}, 0
    for prefix, names in walk(root, unreadable):
        listing[prefix] = names
        if (photos := photos + sum(map(is_photo, names))) > MOST_LOOSE_PHOTOS:
            return listing, False
    return listing, True


def _data_set_files(root: Location, listing: Listing, stores: tuple[str, ...]) -> list[str]:
    """The containers, then any loose photos. With no containers there is nothing."""
    containers: list[str] = []
    others: list[str] = []
    for prefix, names in sorted(listing.items()):
        folder = root / prefix.rstrip("/") if prefix else root
        if prefix in stores:
            containers += _store_tars(folder)
        elif not prefix.startswith(stores):
            if RECORD_NAME in names:
                _check_pack(folder, names)
            names = _without_metadata(names)
            paths = [str(folder / name) for name in names]
            verdicts = map_ahead(_holds_images, paths, storage(root).read_threads, ahead=100)
            for name, path, holds_images in zip(names, paths, verdicts, strict=True):
                if holds_images:
                    containers.append(path)
                else:
                    others.append(prefix + name)
    if not containers:
        return []
    photos = [] if isinstance(root, Url) else find_photos(root, others)
    if left_out := sorted({*others} - {*photos}):
        count = pluralize(len(left_out), "other file")
        say(f"Left out {count} (not tars or Parquet of images), such as {root / left_out[0]}.")
    return containers + [str(root / photo) for photo in photos]


def _without_metadata(names: list[str]) -> list[str]:
    """A folder's names, less a pack's record and what img2dataset writes beside each tar."""
    present = set(names)
    stems = [name.removesuffix(STATS_SUFFIX) for name in names if name.endswith(STATS_SUFFIX)]
    metadata = {RECORD_NAME, *(stem + STATS_SUFFIX for stem in stems)}
    metadata.update(f"{stem}.parquet" for stem in stems if f"{stem}.tar" in present)
    return [name for name in names if name not in metadata]


def _holds_images(path: str) -> bool:
    if not is_parquet(path):
        return is_tar(path)
    with open_parquet(path) as file:
        return bool(image_columns(file))


def _is_store(prefix: str, listing: Listing) -> bool:
    return {MANIFEST_NAME, LABELS_NAME} <= {*listing[prefix]} and f"{prefix}{INGEST}/" in listing


def _store_tars(folder: Location) -> list[str]:
    """The tars of a store's photos. Those of its other views are not scored."""
    store = open_shards(folder)
    if any(shard.unfinished([INGEST]) for shard in store.shards):
        advice = storage(folder).rebuild_advice
        raise FovealError(f"The store {folder} lacks some of its photos. To fix it, {advice}.")
    return [str(folder / shard.tar_name(INGEST)) for shard in store.shards]


def _check_pack(folder: Location, names: list[str]) -> None:
    """Refuse a pack that lacks tars, or has no view that can stand for the photo."""
    with suppress(ValueError, LookupError, TypeError):  # Another program's file of that name.
        record = json.loads((folder / RECORD_NAME).read_bytes())
        check_format(folder, record["foveal_pack"], FORMAT_VERSION)
        if not (record["finished"] and {*record["tars"]} <= {*names}):
            raise FovealError(f"The pack {folder} lacks tars. Run its `pipeline pack` again.")
        if not (view := next((view for view in PHOTO_VIEWS if view in record["views"]), None)):
            raise FovealError(
                f"The pack {folder} has neither of the views {' and '.join(PHOTO_VIEWS)}. "
                f"Score its store, or pack it again with --views {PHOTO}."
            )
        if view != PHOTO:
            say(f"The pack {folder} has no view {PHOTO}, so {view} is scored as the photo.")
