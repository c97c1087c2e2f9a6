"""Assigns photos to shards. New photos go into new shards, so finished ones stay fresh."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.storage import Location, ObjectInfo
from foveal.shards.manifest import ShardPlan
from foveal.shards.recipe import digest
from foveal.shards.splits import unit_hashes

SMALLEST_SHARD, LARGEST_SHARD = 16, 1000
TARGET_SHARD_COUNT = 64  # Enough to keep every worker busy on a small job.


@dataclass(frozen=True)
class OriginalFiles:
    """The user's files, by photo id. A stored photo whose file is gone has none."""

    root: Location
    files: Mapping[str, str]
    listed: Mapping[str, ObjectInfo] = field(default_factory=dict)  # By file, in object storage.

    def only(self, ids: list[str]) -> "OriginalFiles":
        files = {photo_id: self.files[photo_id] for photo_id in ids if photo_id in self.files}
        listed = {file: self.listed[file] for file in files.values() if file in self.listed}
        return OriginalFiles(self.root, files, listed)

    def stamp(self, photo_id: str) -> tuple[int | str, ...] | None:
        """A file's size, then its times or ETag: enough to tell that it may have changed."""
        if photo_id not in self.files:
            return None
        if self.listed:
            return self.listed[self.files[photo_id]]
        try:
            stat = os.stat(f"{self.root}/{self.files[photo_id]}")  # noqa: PTH116 - pathlib is slow
        except OSError:
            return None  # Ingest will say why.
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def plan_shards(
    earlier: list[ShardPlan], ids: list[str], originals: OriginalFiles, limit: int | None
) -> list[ShardPlan]:
    """Keep each photo in its shard, and shuffle new ones into new shards, up to `limit` in all."""
    wanted = set(ids)
    groups = [[photo for photo in plan.ids if photo in wanted] for plan in earlier]
    kept = {photo for group in groups for photo in group}
    new = [photo for photo in ids if photo not in kept]
    order = np.argsort(unit_hashes(new, "deal"))
    if limit is not None:
        order = order[: max(0, limit - len(kept))]
    if len(order):
        size = min(LARGEST_SHARD, max(SMALLEST_SHARD, len(order) / TARGET_SHARD_COUNT))
        parts = np.array_split(order, math.ceil(len(order) / size))
        groups += [[new[row] for row in part] for part in parts]
    return [
        ShardPlan(ids, digest([Ingest.version, ids, list(map(originals.stamp, ids))]))
        for ids in groups
    ]
