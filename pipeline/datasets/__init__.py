"""Reads a data set's labels and finds its photos, without opening them."""

import numpy as np

from foveal.pipeline.datasets.dataset import Dataset, Source
from foveal.runtime.errors import check_choice
from foveal.shards.labels import Labels, Scale, Skip
from foveal.shards.splits import PHOTONET_PROPORTIONS, hash_splits

__all__ = ["DATASETS", "Dataset", "Source", "read_dataset"]

DATASETS = {
    "ava": ("AVA.txt", 2, 10, (0.876, 0.046, 0.078)),
    "photonet": ("photonet_dataset.txt", 5, 7, PHOTONET_PROPORTIONS),
}


def read_dataset(source: Source) -> Dataset:
    check_choice("data set", source.dataset, DATASETS)
    name, first, bins, proportions = DATASETS[source.dataset]
    rows = [line.split() for line in (source.labels or source.root / name).read_text().splitlines()]
    present = {path.name for path in (source.root / "images").iterdir()}
    skipped = [Skip(r[1], f"{r[1]}.jpg", "missing") for r in rows if f"{r[1]}.jpg" not in present]
    rows = [row for row in rows if f"{row[1]}.jpg" in present]
    ids = [row[1] for row in rows]
    scale = Scale("votes", tuple(map(float, range(1, bins + 1))))
    votes = np.array([row[first : first + bins] for row in rows], dtype=float).reshape(-1, bins)
    labels = Labels(ids, hash_splits(ids, proportions), scale.mean(votes), votes)
    return Dataset(scale, labels, [f"images/{i}.jpg" for i in ids], skipped, "hash of the id", [])
