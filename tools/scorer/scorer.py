"""Scores photos with a trained run or a built-in model."""

import hashlib
import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from foveal.pipeline.photos.decoding.fingerprint import as_letters
from foveal.pipeline.stages.batch import batch_size_for
from foveal.runtime.devices import backend_of, find_devices
from foveal.runtime.errors import check_choice
from foveal.runtime.threads import core_count
from foveal.runtime.transfers import fetch
from foveal.shards.labels import Floats
from foveal.tools.score_files.row import Score
from foveal.tools.scorer import PRECISIONS
from foveal.tools.scorer.backbone import INT8, Backbone
from foveal.tools.scorer.parallel import GPU_THREADS, map_batches
from foveal.tools.scorer.preprocess import Input, Preprocessed, Preprocessor
from foveal.tools.scorer.recall import recall
from foveal.train.builtin import COMBINED
from foveal.train.checkpoints.builtin import load_heads
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.data.loader import inference_batch_size
from foveal.train.models.base import Model
from foveal.train.models.ridge.head import SavedHead
from foveal.train.runs.lookup import load_run

PIXELS_PER_CORE = 4 * 224**2  # In a CPU's batch. Larger ones only fall out of the cache.
MOST_CACHED = 256  # Photos that join a batch only for its head.
# An open file is refused as one photo. As an iterable, each of its lines would get an error.
ONE_PHOTO = str, bytes, bytearray, memoryview, os.PathLike, Image.Image, io.IOBase


class Scorer:
    """Scores photos with a trained model, after the same preprocessing as in its training.

        scorer = Scorer.load("runs/ffven")  # Or Scorer.load(), for the built-in model.
        scores = scorer(["a.jpg", "a/folder", jpeg_bytes, pil_image, rgb_array])

    Args:
        checkpoint: The model, with the recipe of its views.
        device: Where the views are made and the model runs.
        precision: As for `load`.
        cores: How many cores to use. By default all, within torch's own limit on a CPU.
        cache: As for `load`.
        backbone: One to share with other heads, in place of the checkpoint's own.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        precision: str = "auto",
        cores: int | None = None,
        cache: bool = False,
        backbone: Backbone | None = None,
    ) -> None:
        check_choice("precision", precision, PRECISIONS)
        self._arguments = checkpoint, device, precision, cores, cache
        self.card, self.device, self.builtin = checkpoint.card, device, checkpoint.builtin
        self.backbone = backbone or Backbone(checkpoint, device, precision, cache)
        # In float64, a head gives the same score among cached photos as in any other batch.
        self._heads, self._head = load_heads(checkpoint).double(), None
        if self.backbone.has_ridge_head:
            self._head = SavedHead(checkpoint.weights, ()).double()
        self._preprocessor = Preprocessor(
            self.card.recipe, self.card.views, device, keep_photos=False
        )
        self.card.check_stages(self._preprocessor.recipe)
        self.model_id = model_id(checkpoint)
        self._is_int8 = self.backbone.precision.startswith(INT8)
        self._validation_scores = np.sort(checkpoint.validation_scores)

        side = self.card.settings.input_size
        if backend_of(device).is_accelerator:
            self._cores = cores or core_count()
            self._batch_size = min(
                batch_size_for(device, self._preprocessor.ingest.working_size, GPU_THREADS),
                inference_batch_size(device, side, GPU_THREADS),
            )
        else:
            self._cores = cores or min(core_count(), torch.get_num_threads())
            # Rounding to int8 would magnify the slight effect of a batch's size on fp32 sums.
            self._batch_size = 1 if self._is_int8 else max(1, PIXELS_PER_CORE // side**2)

    @property
    def model(self) -> Model:
        return self.backbone.load()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self._arguments  # int8 weights are packed for one kind of CPU.

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str] = COMBINED,
        device: str | torch.device = "auto",
        precision: str = "auto",
        cache: bool = False,
    ) -> Self:
        """Load a trained run or a built-in model.

        Args:
            run: A run's folder, which means its best checkpoint, or a checkpoint file. Unless a run
                has that name, "builtin", "beauty", "quality" and "fast" are the built-in models.
            device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
            precision: "auto" is int8 for SigLIP on a CPU, and else bfloat16 where that is fast.
                "fp32" is the slower reference.
            cache: Whether to keep features in the cache that `foveal score` uses, and reuse them.
        """
        return cls(load_run(run), find_devices(str(device))[0], precision, cache=cache)

    def __call__(
        self,
        photos: Input | Iterable[Input],
        keys: Iterable[str] | None = None,
        *,
        features: bool = False,
    ) -> list[Score]:
        """Return one `Score` for each photo, in order. An unreadable photo's has an `error`.

        Args:
            photos: A file, a folder (meaning every photo below it), a file's bytes, a Pillow image,
                a uint8 array (HxW, HxWx3 RGB or HxWx4 RGBA), or an iterable of any of these.
            keys: One for each photo, which its `Score` then has as `key`.
            features: Whether each `Score` also gets the features that the head read.
        """
        return list(self.stream(photos, keys, features=features))

    def stream(
        self,
        photos: Input | Iterable[Input],
        keys: Iterable[str] | None = None,
        *,
        signatures: bool = False,
        features: bool = False,
    ) -> Iterator[Score]:
        """Like calling the scorer, but yield each `Score` and hold only a few photos in memory."""
        inputs: Any = [photos] if _is_one_photo(photos) else photos
        # Beside a network that needs int8, a signature is cheap, and saves a later decode.
        signs = signatures or bool(self.backbone.cache and self._is_int8)
        through = partial(recall, self.backbone, self._preprocessor.ingest, signatures)
        items = self._preprocessor.decode(
            inputs, self._batch_size, self._cores, signatures=signs, through=through
        )
        work = partial(self._score, signatures, features)
        # Features that are kept must not depend on how many photos came with them.
        batches, may_share = self._batches(items), not self.backbone.cache
        results = map_batches(work, batches, self.device, self._cores, may_share=may_share)
        scores = chain.from_iterable(results)
        if keys is None:
            yield from scores
            return
        ended: Any = object()
        names = [keys] if isinstance(keys, str) else keys
        for score, key in zip_longest(scores, names, fillvalue=ended):
            if score is ended or key is ended:
                raise ValueError(
                    f"The list of keys is {'shorter' if key is ended else 'longer'} than that of "
                    "photos. Give one for each photo, and so for each photo in a folder."
                )
            yield replace(score, key=key)

    def _batches(self, items: Iterator[Preprocessed]) -> Iterator[list[Preprocessed]]:
        """Cached photos do not count toward a batch, so a few new ones still fill every core."""
        batch, fresh = [], 0
        for item in items:
            batch.append(item)
            fresh += item.features is None
            if item.photo:
                self.backbone.load()  # Here, where it has every core.
            if fresh == self._batch_size or len(batch) - fresh == MOST_CACHED:
                yield batch
                batch, fresh = [], 0
        if batch:
            yield batch

    def _score(self, signatures: bool, features: bool, batch: list[Preprocessed]) -> list[Score]:
        readable = [item for item in batch if not item.error]
        figures, scores = iter(self._predict(readable, features) if readable else []), []
        for item in batch:
            fields: dict[str, Any] = {"error": item.error}
            if not item.error:
                width, height = item.size or (None, None)
                fields = next(figures) | {"width": width, "height": height}
                fields |= {"signature": item.signature if signatures else None}
                fields |= {"fingerprint": item.fingerprint}
            scores.append(Score(item.path, model=self.builtin, model_id=self.model_id, **fields))
        return scores

    def _predict(self, items: list[Preprocessed], features: bool) -> list[dict[str, Any]]:
        """Run the model on a batch, and return each photo's fields of `Score`."""
        if fresh := [item for item in items if item.photo]:
            encoded = self.backbone(self._preprocessor.make_views(fresh))
            if self._head or features:
                (joined,) = fetch([torch.cat([each.flatten(1) for each in chain(*encoded)], 1)])
                for item, row in zip(fresh, joined.astype(np.float32, copy=False), strict=True):
                    item.features = row
                    if self.backbone.cache:
                        self.backbone.cache.put(item.key, row.tobytes())
        columns = {"features": [np.array(item.features) for item in items]} if features else {}
        if self._head:
            values = torch.from_numpy(np.array([item.features for item in items], np.float64))
            probabilities = self._head.head(self._head.whiten(values)).softmax(1).float().numpy()
            columns |= {
                name: head([[values]]).float().tolist() for name, head in self._heads.items()
            }
        else:
            (probabilities,) = fetch([self.model.predict(encoded)])
        columns |= self._figures(probabilities.astype(float))
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _figures(self, probabilities: Floats) -> dict[str, list[Any]]:
        task = self.card.task
        scores = task.scores(probabilities)
        figures = {
            "score": scores.tolist(),
            "distribution": list(map(tuple, probabilities.tolist())),
        }
        if not task.is_classifier:
            squares = (np.array(task.scale.ratings) - scores[:, None]) ** 2
            figures["spread"] = np.sqrt((probabilities * squares).sum(axis=1)).tolist()
        if count := len(self._validation_scores):
            figures["percentile"] = (
                100 * self._validation_scores.searchsorted(scores) / count
            ).tolist()
        return figures


def model_id(checkpoint: Checkpoint) -> str:
    """The model's identity, as rows of scores give it."""
    return as_letters(hashlib.sha256(checkpoint.identity().encode()).digest())


def _is_one_photo(photos: object) -> bool:
    if isinstance(photos, np.ndarray):  # A table's column of paths or bytes is an array too.
        return photos.ndim < 4 and photos.dtype.kind not in "OU"
    return isinstance(photos, ONE_PHOTO)
