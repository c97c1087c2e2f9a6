"""Joins a store's views and labels into WebDataset tars that need no Foveal to read."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from foveal.pipeline.packs.conversion import packed_photo, packed_view, photo_extension
from foveal.pipeline.packs.folder import RECORD_NAME, PackRecord, replacing_pack, tar_name
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location, storage
from foveal.runtime.terminal import progress, say
from foveal.runtime.text import pluralize
from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.codec import tar_key
from foveal.shards.labels import Labels, Rows
from foveal.shards.reader import Reader
from foveal.shards.recipe import PHOTO, digest
from foveal.shards.splits import SPLITS
from foveal.shards.store import Store
from foveal.shards.tars import TarWriter

SAMPLES_PER_TAR = 1000
# webdataset unpickles some others, and the store may be untrusted.
SAFE_EXTENSIONS = ("png", "npy", "jpg", "webp")


def pack(
    store: Store,
    views: Sequence[str],
    out: Location,
    *,
    jpeg_quality: int | None = None,
    overwrite: bool = False,
    keep_copies: bool = False,
) -> PackRecord:
    """Write each split's tars to `out`, and return the content of its `pack.json`.

    Args:
        store: The store to read.
        views: The views that each sample holds, beside its labels.
        out: A new or empty folder or URL, or one that holds an earlier pack.
        jpeg_quality: If given, colour images, and photos that need converting, become JPEGs.
        overwrite: Whether to replace a finished pack in `out`.
        keep_copies: Whether to keep the training photos that are copies of held-out ones.
    """
    folders = [store.folder, *(store.folder / stage for stage in store.manifest.recipe.stages)]
    if out.resolve() in [folder.resolve() for folder in folders]:
        raise FovealError(f"{out} is for the store's own files. Give --out a new or empty folder.")
    reader = store.reader(views)
    splits = {split: store.rows(reader, split, keep_copies) for split in SPLITS}
    tars = _assign_tars(splits)
    record: PackRecord = {
        "dataset": store.manifest.dataset,
        "scale": asdict(store.manifest.scale),
        "protocol": store.manifest.protocol,
        "views": list(views),
        "jpeg_quality": jpeg_quality,
        "photo_extension": photo_extension(reader, jpeg_quality) if PHOTO in views else None,
        "recipe": store.manifest.recipe.parameters_for(views),
        "data": digest([reader.digests, reader.labels.to_json().decode()]),
        "tars": {name: len(rows) for name, rows in tars.items()},
    }
    if reader.labels.pairs:
        record["pairs"] = {name: _pairs(reader.labels.take(rows)) for name, rows in splits.items()}
        total, packed = len(reader.labels.pairs), sum(map(len, record["pairs"].values()))
        say(
            f"{RECORD_NAME} lists {packed:,} of the {pluralize(total, 'pair')}: those with both "
            "photos in one split of the pack."
        )
    sample = partial(_sample_members, reader, _placeholder_labels(reader.labels), record)
    threads = min(8, core_count())
    with (
        replacing_pack(out, record, overwrite) as missing,
        progress("Packing", sum(len(tars[path.name]) for path in missing)) as advance,
    ):
        for path in missing:
            with storage(path).write() as file:
                tar = TarWriter(file, [])
                for members in map_ahead(sample, tars[path.name], threads, 2 * threads):
                    for member_name, content in members.items():
                        tar.write_member(member_name, content)
                    advance(1)
                tar.finish()
    return record


def _assign_tars(splits: dict[str, Rows]) -> dict[str, Rows]:
    """The rows of each tar. Tars are of even length, as a short one idles a loader's worker."""
    tars: dict[str, Rows] = {}
    for split, rows in splits.items():
        if len(rows):
            parts = np.array_split(rows, -(-len(rows) // SAMPLES_PER_TAR))
            tars |= {tar_name(split, number): part for number, part in enumerate(parts)}
    return tars


def _pairs(labels: Labels) -> list[list[str | float]]:
    """Each pair's two ids, and the votes for each."""
    pairs = zip(labels.pairs.rows.tolist(), labels.pairs.votes.tolist(), strict=True)
    return [[labels.ids[first], labels.ids[second], *votes] for (first, second), votes in pairs]


def _placeholder_labels(labels: Labels) -> dict[str, Any]:
    """Values for missing labels, since a batch needs the same keys and shapes in every sample."""
    votes = [0.0] * labels.votes.shape[1] if labels.votes.any() else []
    return {"votes": votes} if np.isnan(labels.scores).all() else {"votes": votes, "score": np.nan}


def _sample_members(
    reader: Reader, defaults: dict[str, Any], record: PackRecord, row: int
) -> dict[str, bytes]:
    """One photo's tar members, by name: its labels as JSON, then each view."""
    key, jpeg_quality = tar_key(reader.labels.ids[row]), record["jpeg_quality"]
    known = {name: value for name, value in reader.labels.row(row).items() if value is not None}
    labels = json.dumps(defaults | known, default=list, sort_keys=True)
    members = {f"{key}.json": labels.encode()}
    for view in record["views"]:
        if view == PHOTO:
            member = packed_photo(reader, row, record["photo_extension"], jpeg_quality)
        else:
            member = packed_view(reader.member(view, row), jpeg_quality)
        extension = member.extension if member.extension in SAFE_EXTENSIONS else "bin"
        members[f"{key}.{view}.{extension}"] = member.content
    return members
