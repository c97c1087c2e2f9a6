"""`foveal features`: fills a store's feature cache, on this machine or on a Dask cluster."""

import uuid
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from foveal.runtime.cluster.compute import Compute
from foveal.runtime.cluster.resources import Task, WorkerResources
from foveal.runtime.devices import find_devices, prepare
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import progress, silence
from foveal.shards import open_shards
from foveal.shards.labels import Rows
from foveal.shards.recipe import digest
from foveal.shards.store import MANIFEST_NAME
from foveal.train.data.feature_cache import (
    PHOTOS_PER_FILE,
    FeatureCache,
    precision_on,
    shared_folder,
)
from foveal.train.data.loader import Loader
from foveal.train.data.sampler import split_rows
from foveal.train.models import model_class
from foveal.train.models.inputs import input_size, views_of
from foveal.train.settings import Settings


@dataclass(frozen=True)
class _Job:
    """What the workers need. `id` keeps one command from using another's loader."""

    id: str
    shards: Path
    photos: str  # A digest of the photos that the command saw.
    settings: Settings
    folder: Path


def compute_features(shards: Path, settings: Settings, compute: Compute) -> Path:
    """Compute the features that the store lacks, and return their folder."""
    loader = _loader(shards, settings, "cpu" if compute.scheduler else compute.device)
    digests = loader.reader.digests

    def open_cache(precision: str | None = None) -> tuple[FeatureCache, Rows]:
        cache = FeatureCache(shared_folder(loader.model, open_shards(shards), precision))
        return cache, cache.missing(digests, np.arange(len(digests)))

    if not compute.scheduler:
        cache, rows = open_cache()
        cache.fill(loader, rows)
        return cache.folder

    shards = shards.absolute()
    on_worker = partial(Task, paths=[shards / MANIFEST_NAME])
    with compute.workers(1) as workers:
        [(_, precision)] = workers.run(
            [partial(_precision, settings)], on_worker, lambda _: "a check"
        )
        cache, rows = open_cache(precision)
        job = _Job(uuid.uuid4().hex, shards, digest(digests), settings, cache.folder.absolute())
        with progress("Computing features", len(rows)) as advance:
            for block, _ in workers.run(
                split_rows(rows, PHOTOS_PER_FILE),
                lambda block: on_worker(partial(_fill_on_worker, job, block)),
                describe=lambda block: f"the block of photo {loader.reader.labels.ids[block[0]]}",
            ):
                advance(len(block))
    return cache.folder


def _precision(settings: Settings, resources: WorkerResources) -> str:
    return precision_on(find_devices(resources.device)[0], model_class(settings))


def _loader(shards: Path, settings: Settings, device_name: str) -> Loader:
    """A loader of the store's photos for the model, with its pretrained backbone."""
    store, model_type = open_shards(shards), model_class(settings)
    views = views_of(model_type.columns_for(settings))
    settings = replace(settings, input_size=input_size(store.manifest.recipe, views))
    reader, model = store.reader(views), model_type(settings, 2)
    if model.parents or model.phases()[0].unfrozen:
        raise FovealError(
            f"{settings.model} never trains on a frozen pretrained backbone, so it has no "
            "features to compute ahead. Choose another --model, such as siglip."
        )
    model.load_pretrained()
    prepare(device := find_devices(device_name)[0])
    model.to_device(device)
    return Loader(model, reader, device)


@lru_cache(maxsize=1)
def _worker_loader(job: _Job, device: str) -> Loader:
    """A loader that is kept between a command's tasks."""
    loader = _loader(job.shards, job.settings, device)
    if not job.folder.name.endswith(precision := precision_on(loader.device, loader.model)):
        raise FovealError(
            f"It computes in {precision}, unlike another worker, and cached features need one "
            "precision. Use workers of one kind."
        )
    folder = shared_folder(loader.model, open_shards(job.shards))
    if digest(loader.reader.digests) != job.photos or folder != job.folder:
        raise FovealError(
            f"It sees other photos or weights, or cannot write to {job.shards}. Every worker "
            "needs the shards at this path, on a shared file system, and the same weights."
        )
    return loader


def _fill_on_worker(job: _Job, rows: Rows, resources: WorkerResources) -> None:
    silence()
    resources.claim()
    FeatureCache(job.folder, read=False).fill(_worker_loader(job, resources.device), rows)
