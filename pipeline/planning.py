"""Deals photos to shards. The plan only appends, so a new photo disturbs no finished shard."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from foveal.pipeline.datasets import Dataset
from foveal.pipeline.decoding import HAS_HEIC
from foveal.shards.manifest import ShardPlan
from foveal.shards.recipe import digest
from foveal.shards.splits import unit_hashes

SMALLEST_SHARD, LARGEST_SHARD = 16, 1000
SHARDS_TO_AIM_FOR = 64  # Enough to keep every worker busy on a small job.


class Stamp(NamedTuple):
    """Tells that a file may have changed, without reading it."""

    size: int
    modified: int
    changed: int
    decodable: bool


@dataclass(frozen=True)
class Originals:
    """The user's files, by photo id."""

    root: Path
    files: Mapping[str, str]

    @classmethod
    def of(cls, root: Path, dataset: Dataset) -> Self:
        return cls(root.absolute(), dict(zip(dataset.labels.ids, dataset.files, strict=True)))

    def only(self, ids: list[str]) -> "Originals":
        return Originals(self.root, {photo_id: self.files[photo_id] for photo_id in ids})

    def stamp(self, photo_id: str) -> Stamp:
        file = self.files[photo_id]
        try:
            facts = os.stat(f"{self.root}/{file}")  # noqa: PTH116 - pathlib triples the time
        except OSError:
            return Stamp(0, 0, 0, decodable=False)  # Ingest will say why.
        decodable = HAS_HEIC or not file.lower().endswith((".heic", ".heif"))
        return Stamp(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, decodable)


def plan_shards(
    earlier: list[ShardPlan], originals: Originals, limit: int | None
) -> list[ShardPlan]:
    """Keep each photo in its shard, and deal new ones to new shards, up to `limit` in all."""
    groups = [[photo for photo in plan.ids if photo in originals.files] for plan in earlier]
    kept = {photo for group in groups for photo in group}
    new = [photo for photo in originals.files if photo not in kept]
    order = np.argsort(unit_hashes(new, "deal"))
    if limit is not None:
        order = order[: max(0, limit - len(kept))]
    if len(order):
        size = min(LARGEST_SHARD, max(SMALLEST_SHARD, len(order) / SHARDS_TO_AIM_FOR))
        parts = np.array_split(order, math.ceil(len(order) / size))
        groups += [[new[row] for row in part] for part in parts]
    return [ShardPlan(ids, digest([ids, list(map(originals.stamp, ids))])) for ids in groups]
