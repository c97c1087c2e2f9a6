"""What the default model says of the pictures that `fast` learns from."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foveal.runtime.devices import CPU
from foveal.runtime.terminal import progress
from foveal.shards.labels import AVA_SCALE
from foveal.tools.scorer.preprocess import Preprocessor
from foveal.train.builtin import COMBINED, PARTS
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.data.feature_cache import PHOTOS_PER_FILE, FeatureCache, FeatureTable
from foveal.train.data.sampler import split_rows
from foveal.train.models.ridge.head import SavedHead

EMBEDDING_WIDTH, COMPONENTS = 768, 128


@torch.no_grad()
def ask(teacher: Mapping[str, Checkpoint], paths: Sequence[Path], folder: Path) -> Tensor:
    """For each picture: its score, each head's first layer, and its embedding's main components."""
    features = _features(teacher[COMBINED], paths, folder)
    heads = {name: SavedHead(teacher[name].weights, AVA_SCALE.ratings) for name in teacher}
    levels = (heads[name].head[0](heads[name].whiten(features)) for name in PARTS)
    embeddings = torch.nn.functional.normalize(features[:, -EMBEDDING_WIDTH:])
    components = embeddings @ torch.linalg.eigh(embeddings.T.cov())[1][:, -COMPONENTS:]
    return torch.column_stack([heads[COMBINED]([[features]]), *levels, components])


def _features(teacher: Checkpoint, paths: Sequence[Path], folder: Path) -> Tensor:
    """(N, D) features, computed in int8. `folder` keeps them for the next call."""
    cache, keys = FeatureCache(folder), [hashlib.sha256(p.read_bytes()).hexdigest() for p in paths]
    if len(missing := cache.missing(keys, np.arange(len(keys)))):
        model, card = teacher.model(CPU), teacher.card
        model.quantize()
        batches = Preprocessor(card.recipe, card.views, CPU).batches(paths[n] for n in missing)
        views = (torch.tensor(item.views["resized"]) for item in chain.from_iterable(batches))
        with progress("Asking the teacher", len(missing)) as advance:
            for rows in split_rows(missing, PHOTOS_PER_FILE):
                features = torch.stack([model.encode(0, next(views)[None]) for _ in rows])
                cache.add([keys[row] for row in rows], features.numpy())
                advance(len(rows))
    return torch.tensor(FeatureTable(cache, keys)[:])
