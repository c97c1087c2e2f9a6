"""Joins a store's views and labels into WebDataset tars that need no Foveal to read."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
from PIL import Image

from foveal.runtime.files import whole_file
from foveal.runtime.terminal import progress
from foveal.runtime.threads import core_count, map_ahead
from foveal.runtime.urls import Location
from foveal.shards.codec import Member, decode, tar_key
from foveal.shards.labels import Rows
from foveal.shards.pack_folder import Record, replacing_pack, tar_name
from foveal.shards.reader import Reader
from foveal.shards.recipe import PHOTO, digest
from foveal.shards.splits import SPLITS
from foveal.shards.store import Store
from foveal.shards.tars import TarWriter

SAMPLES_PER_TAR = 1000
# webdataset unpickles some others, and the store may be a stranger's.
HARMLESS_EXTENSIONS = ("png", "npy", "jpg", "webp", "tiff", "bmp", "gif", "avif", "heic")


def pack(
    store: Store,
    views: Sequence[str],
    out: Location,
    *,
    jpeg_quality: int | None = None,
    overwrite: bool = False,
) -> Record:
    """Write each split's tars to `out`, and give back what its `pack.json` says."""
    reader = store.reader(views)
    tars = _deal(reader.labels.splits)
    record = {
        "dataset": store.manifest.dataset,
        "scale": asdict(store.manifest.scale),
        "protocol": store.manifest.protocol,
        "views": list(views),
        "jpeg_quality": jpeg_quality,
        "recipe": store.manifest.recipe.parameters_for(views),
        "data": digest([reader.digests, reader.labels.to_json().decode()]),
        "tars": {name: len(rows) for name, rows in tars.items()},
    }
    sample = partial(_sample, reader, views, jpeg_quality)
    threads = min(8, core_count())
    with (
        replacing_pack(out, record, overwrite) as missing,
        progress("Packing", sum(len(tars[name]) for name in missing)) as advance,
    ):
        for name in missing:
            with whole_file(out / name) as file:
                tar = TarWriter(file, [])
                for members in map_ahead(sample, tars[name], threads, 2 * threads):
                    for member_name, content in members.items():
                        tar.write_member(member_name, content)
                    advance(1)
                tar.finish()
    return record


def _deal(splits: list[str]) -> dict[str, Rows]:
    """A split's tars are of even length, since a short one leaves a loader's worker idle."""
    tars: dict[str, Rows] = {}
    for split in SPLITS:
        rows = np.flatnonzero(np.isin(splits, split))
        if len(rows):
            parts = np.array_split(rows, -(-len(rows) // SAMPLES_PER_TAR))
            tars |= {tar_name(split, number): part for number, part in enumerate(parts)}
    return tars


def _sample(
    reader: Reader, views: Sequence[str], jpeg_quality: int | None, row: int
) -> dict[str, bytes]:
    key = tar_key(reader.labels.ids[row])
    members = {f"{key}.json": json.dumps(reader.labels.row(row), default=list).encode()}
    for view in views:
        member = reader.member(view, row)
        if jpeg_quality and view != PHOTO and member.extension == "png":
            member = _as_jpeg(member, jpeg_quality)
        extension = member.extension if member.extension in HARMLESS_EXTENSIONS else "bin"
        members[f"{key}.{view}.{extension}"] = member.content
    return members


def _as_jpeg(member: Member, quality: int) -> Member:
    picture = decode(member.content)
    if picture.ndim == 2:  # A map, whose levels are measurements.
        return member
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=quality, subsampling="4:4:4")
    return Member("jpg", buffer.getvalue())
