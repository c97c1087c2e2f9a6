"""Keeps a frozen backbone's features on disk, so that each photo's are computed once."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from foveal.runtime import plugins
from foveal.runtime.errors import FovealError
from foveal.runtime.files import atomic_write, inside
from foveal.runtime.storage import storage
from foveal.runtime.transfers import as_bytes, send
from foveal.shards.cache import cache_folder
from foveal.shards.labels import Rows
from foveal.shards.recipe import CLASS, digest
from foveal.shards.store import Store
from foveal.train import distributed
from foveal.train.data.augmentation import ORIGINAL, Variant
from foveal.train.data.loader import FeatureArray, Loader
from foveal.train.data.sampler import BatchPlan
from foveal.train.models.base import Features, Model
from foveal.train.models.inputs import views_of

PHOTOS_PER_FILE = 256
STORE_FOLDER, RUN_FOLDER = "features", ".features"

open_file = partial(safe_open, framework="numpy")


class FeatureCache:
    """A folder of files that each hold some photos' (N, inputs, width) features, by digest.

    Files are only ever added, and each appears whole, so any number of processes can share it.
    """

    def __init__(self, folder: Path, *, read: bool = True) -> None:
        """Without `read`, it only adds files, and skips the time that listing the others takes."""
        self.folder = folder
        self._places: dict[str, tuple[Path, int]] = {}
        for path in sorted(folder.glob("*.safetensors")) if read else ():
            # A damaged file's photos are computed again.
            with suppress(SafetensorError, KeyError, TypeError), open_file(path) as file:
                self._index(path, file.metadata()["digests"].split())

    def missing(self, digests: Sequence[str], rows: Rows, variant: Variant = ORIGINAL) -> Rows:
        """A row for each photo among `rows` that has no features yet."""
        keys = ((variant.key(digests[row]), row) for row in rows[::-1])
        firsts = {key: row for key, row in keys if key not in self._places}
        return np.array(sorted(firsts.values()), np.intp)

    def fill(self, source: Loader, rows: Rows, variant: Variant = ORIGINAL) -> None:
        """Compute these rows' features. A killed run keeps the files that it has finished."""

        def join_inputs(features: Features) -> Tensor:
            return torch.stack([batch for column in features for batch in column], 1).flatten(1)

        remaining = (variant.key(source.reader.digests[row]) for row in rows)
        inputs = sum(map(len, source.model.columns))
        title = "Computing features" + ("" if variant == ORIGINAL else " of augmented photos")
        for joined in _in_files(source.map_features(title, join_inputs, rows, variant)):
            features = joined.reshape(len(joined), inputs, -1)
            self.add([next(remaining) for _ in features], features)

    def add(self, digests: list[str], features: FeatureArray) -> None:
        """Write one file. Every rank does, as each may have a disk of its own."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"{digest(digests)}.safetensors"
        with atomic_write(path, shared=True) as file:
            file.write(save({"features": features}, {"digests": " ".join(digests)}))
        self._index(path, digests)

    def read(self, digests: Sequence[str], opener: Callable[[Path], Any]) -> FeatureArray:
        places = map(self._places.__getitem__, digests)
        return np.concatenate([opener(p).get_slice("features")[n : n + 1] for p, n in places])

    def _index(self, path: Path, digests: list[str]) -> None:
        self._places.update((photo, (path, row)) for row, photo in enumerate(digests))


def _in_files(batches: Iterable[FeatureArray]) -> Iterator[FeatureArray]:
    """Join batches until they fill a file."""
    group: list[FeatureArray] = []
    for batch in batches:
        group.append(batch)
        if sum(map(len, group)) >= PHOTOS_PER_FILE:
            yield np.concatenate(group)
            group = []
    if group:
        yield np.concatenate(group)


class FeatureTable:
    """Some photos' features as an (N, width) array that is read in slices, in flat memory."""

    def __init__(self, features: FeatureCache, digests: list[str]) -> None:
        self._features, self._digests = features, digests

    def __len__(self) -> int:
        return len(self._digests)

    def __getitem__(self, rows: slice) -> FeatureArray:
        features = self._features.read(self._digests[rows], cache(open_file))
        return features.reshape(len(features), -1)


class CachedFeatureLoader(Loader):
    """Serves the features of `rows` in place of images, and computes those that are missing."""

    def __init__(self, source: Loader, rows: Rows, folder: Path) -> None:
        super().__init__(source.model, source.reader, source.device)
        self._features, self._open = FeatureCache(folder), cache(open_file)
        self._starts = np.cumsum([0, *map(len, self.model.columns)])
        self._source = source
        if len(kinds := set(distributed.all_gather(precision_on(self.device, self.model)))) > 1:
            raise FovealError(
                f"The processes compute in {' and '.join(sorted(kinds))}, and cached features "
                "need one precision. Run them on devices of one kind."
            )
        self.add(rows, [ORIGINAL])

    def add(self, rows: Rows, variants: Sequence[Variant]) -> None:
        """Serve these variants of `rows` too."""
        for variant in variants:
            own = self._features.missing(self.reader.digests, rows, variant)
            if len(missing := np.unique(np.concatenate(distributed.all_gather(own)))):
                self._features.fill(self._source, missing, variant)

    def train_batches(self, steps: Sequence[BatchPlan]) -> Iterator[list[Tensor]]:
        for rows, draws, variants in steps:
            if not len(rows):
                yield []
                continue
            features, photos = self._read(rows, variants), np.arange(len(rows))
            yield [send(features[photos, n], self.device) for n in self._starts[:-1, None] + draws]

    def eval_features(self, batches: Sequence[Rows], variant: Variant) -> Iterator[Features]:
        for rows in batches:
            inputs = send(self._read(rows, [variant] * len(rows)), self.device).unbind(dim=1)
            yield [list(inputs[start:end]) for start, end in pairwise(self._starts)]

    def table(self, rows: Rows, variants: Sequence[Variant] = (ORIGINAL,)) -> FeatureTable:
        """The features of all the `rows` in the first variant, then in the next, and so on."""
        keys = [variant.key(self.reader.digests[row]) for variant in variants for row in rows]
        return FeatureTable(self._features, keys)

    def _read(self, rows: Rows, variants: Sequence[Variant]) -> FeatureArray:
        keys = [v.key(self.reader.digests[row]) for row, v in zip(rows, variants, strict=True)]
        return self._features.read(keys, self._open)


def precision_on(device: torch.device, model: Model | type[Model]) -> str:
    """How a device computes features. A CPU and a GPU round bfloat16 differently."""
    return f"bfloat16-{device.type}" if model.uses_bfloat16(device) else "fp32"


def features_name(model: Model, views: list[str], precision: str | None = None) -> str:
    """The name of a cache of this backbone's features. `views` are digests of how those are made.

    Each precision has its own. By default, it is that of the model's device.
    """
    checksum = 0
    for name, tensor in model.state_dict().items():
        if name.partition(".")[0] not in model.head_modules:
            checksum = crc32(as_bytes(tensor), checksum)
    code = plugins.digests_of(type(model))  # A user may edit their own `encode`.
    if code:  # An option may change their features and no weights.
        code += model.encoder_options
    key = digest([model.features_version, checksum, model.columns, views, *code])[:16]
    device = next(model.parameters()).device
    precision = precision or model.features_precision or precision_on(device, model)
    return f"{type(model).__name__.lower()}-{key}-{precision}"


def shared_folder(model: Model, store: Store, precision: str | None = None) -> Path:
    """Where every run finds this backbone's features: in the store, if it can be written to."""
    recipe, views = store.manifest.recipe, views_of(model.columns)
    digests = [recipe.digests[recipe.writer_of(view)] for view in views]
    key = features_name(model, digests + _own_views_checksums(store, views), precision)
    if (local := storage(store.folder).local) and os.access(local, os.W_OK):
        return inside(local, f"{STORE_FOLDER}/{key}")
    return cache_folder() / STORE_FOLDER / key


def _own_views_checksums(store: Store, views: list[str]) -> list[str]:
    """The checksums of the tars of a user's stages, whose data files may have changed."""
    stages = store.manifest.recipe.parameters_for(views).items()
    own = [stage for stage, parameters in stages if CLASS in parameters]
    receipts = (shard.receipt(stage) for stage in own for shard in store.shards)
    return [str(receipt.checksum) for receipt in receipts if receipt]


def with_shared_features(source: Loader, store: Store, rows: Rows) -> Loader:
    """A loader that reuses the features which training has cached, if it has for this backbone."""
    folder = shared_folder(source.model, store)
    is_cached = distributed.run_on_rank_zero(folder.exists)
    return CachedFeatureLoader(source, rows, folder) if is_cached else source


@contextmanager
def cached_features(
    source: Loader, store: Store, rows: Rows, run: Path
) -> Iterator[CachedFeatureLoader]:
    """For a frozen phase. Features that no other run could use go in the `run` folder."""
    folder = shared_folder(source.model, store)
    if not distributed.run_on_rank_zero(
        lambda: source.model.backbone_is_pretrained or folder.exists()
    ):
        folder = inside(run, f"{RUN_FOLDER}/{folder.name}")
    yield CachedFeatureLoader(source, rows, folder)
    distributed.barrier()  # On a network disk, deleting a file breaks its readers.
    if distributed.is_rank_zero():
        shutil.rmtree(run / RUN_FOLDER, ignore_errors=True)
