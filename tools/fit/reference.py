"""The scores that a fitted run's percentiles are measured against."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np
import torch

from foveal.pipeline.photos.expand import expand
from foveal.runtime.storage import Location, on_disk
from foveal.runtime.tables.photo_matching import photo_id
from foveal.runtime.terminal import progress, say
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.codec import Array
from foveal.shards.labels import Labels
from foveal.shards.reader import Reader
from foveal.shards.recipe import digest
from foveal.tools.scorer.preprocess import Preprocessor
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.data.feature_cache import CachedFeatureLoader, FeatureCache
from foveal.train.data.loader import Loader
from foveal.train.models.base import Model

MIN_REFERENCE, FULL_REFERENCE = 30, 200
UNRATED = "unrated"


@dataclass(frozen=True)
class _UnratedPhotos:
    """What a loader needs of a `Reader`, for photos that are in no store."""

    digests: list[str]
    views: dict[int, dict[str, Array]]

    def read(self, view: str, row: int) -> Array:
        return self.views[row][view]


def reference_scores(
    fitted: Checkpoint,
    model: Model,
    device: torch.device,
    root: Location,
    rated: Labels,
    features: Path,
) -> list[float]:
    """The cross-validated scores, topped up with those of unrated photos. Empty if too few.

    `model` has the weights of `fitted`, and `features` is the folder of its feature cache.
    """
    scores = list(fitted.validation_scores)
    if len(scores) < FULL_REFERENCE:
        keys = _unrated(on_disk(root), rated)
        # The order of the keys is random but fixed, so the next fit draws the same photos.
        files = {key: keys[key] for key in sorted(keys)[: FULL_REFERENCE - len(scores)]}
        scores += _score(fitted, model, device, files, features / UNRATED)
    if len(scores) >= MIN_REFERENCE:
        return scores
    say(f"The run gives no percentiles, as they need {MIN_REFERENCE} photos, rated or not.")
    return []


def _unrated(root: Path, rated: Labels) -> dict[str, Path]:
    """The unrated photos, by a key that changes with the file and needs no reading of it."""
    ids, files = set(rated.ids), {}
    for file in expand([root]):
        name = photo_id(file.relative_to(root).as_posix())
        if name not in ids and file.is_file():
            stat = file.stat()
            files[digest([name, stat.st_size, stat.st_mtime_ns])] = file
    return files


def _score(
    fitted: Checkpoint, model: Model, device: torch.device, files: dict[str, Path], cache: Path
) -> list[float]:
    photos, paths = _UnratedPhotos(list(files), {}), list(files.values())
    rows = np.arange(len(files))
    if missing := FeatureCache(cache).missing(photos.digests, rows).tolist():
        say(f"Scoring {pluralize(len(missing), 'unrated photo')}, as a reference for percentiles.")
        preprocessor = Preprocessor(fitted.card.recipe, fitted.card.views, device)
        items = chain.from_iterable(preprocessor.batches(paths[row] for row in missing))
        unreadable = {}
        with progress("Reading photos", len(missing)) as advance:
            for row, item in zip(missing, items, strict=True):
                if item.photo:
                    photos.views[row] = item.views
                else:
                    unreadable[row] = f"{item.path} ({item.error})"
                advance(1)
        if unreadable:
            say(f"Left out of the reference: {summarize_names(list(unreadable.values()))}.")
            rows = np.delete(rows, list(unreadable))
    if not len(rows):
        return []
    loader = CachedFeatureLoader(Loader(model, cast(Reader, photos), device), rows, cache)
    return list(map(float, fitted.card.task.scores(loader.predict(rows))))
