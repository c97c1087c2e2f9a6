"""The store of the pictures, which each built-in model trains on with labels of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.devices import CPU
from foveal.runtime.files import write_csv
from foveal.shards.labels import Floats, Labels, Rows, Scale
from foveal.shards.store import Store
from foveal.train.data.feature_cache import CachedFeatureLoader, shared_folder
from foveal.train.data.loader import Loader
from foveal.train.models.base import Model


def build(ids: list[str], data: Path, work: Path) -> Store:
    """A store of these pictures, with their row numbers for labels."""
    work.mkdir(parents=True, exist_ok=True)
    table = work / "pictures.csv"
    write_csv(table, [["photo", "score"], *([photo, row] for row, photo in enumerate(ids))])
    spec = DatasetSpec("folder", data, [table], keep_scale=False)
    return build_shards(spec, work / "shards", views=["resized"], compute=Compute("cpu"))


@contextmanager
def relabelled(store: Store, labels: Labels, scale: Scale) -> Iterator[Store]:
    """The store with these labels, which may be in any order, in place of its own."""
    given, changed = store.labels(), replace(store, manifest=replace(store.manifest, scale=scale))
    changed.save(labels.take(rows_of(given.ids, labels)))
    try:
        yield changed
    finally:
        store.save(given)


def features_of(model: Model, store: Store, ids: list[str]) -> Floats:
    """The model's features for each id, which training then finds in the store."""
    model.to_device(CPU)
    reader = store.reader(["resized"])
    rows = rows_of(ids, reader.labels)
    loader = CachedFeatureLoader(Loader(model, reader, CPU), rows, shared_folder(model, store))
    return loader.table(rows)[:].astype(float)


def rows_of(ids: list[str], labels: Labels) -> Rows:
    rows = {photo: row for row, photo in enumerate(labels.ids)}
    return np.array([rows[photo] for photo in ids])
