"""Scores photos with a trained run or a built-in model."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from foveal.runtime.devices import find_devices
from foveal.runtime.transfers import send_stacked
from foveal.shards.codec import Array
from foveal.shards.labels import Floats
from foveal.shards.signatures import signature
from foveal.tools.scoring.preprocess import Input, Preprocessor
from foveal.tools.scoring.score import Score
from foveal.train.builtin import COMBINED, heads_of
from foveal.train.models.base import Features
from foveal.train.models.inputs import model_input
from foveal.train.runs.checkpoint import Checkpoint
from foveal.train.runs.lookup import load_run


class Scorer:
    """Scores photos with a trained model, after the same preprocessing as in its training.

        scorer = Scorer.load("runs/ffven")  # Or Scorer.load(), for the built-in model.
        scores = scorer(["a.jpg", "a/folder", pil_image, rgb_array])

    Args:
        checkpoint: The model, with the recipe of its views.
        device: Where the views are made and the model runs.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.card, self.device = checkpoint.card, device
        self.builtin, self._checkpoint = checkpoint.builtin, checkpoint
        self.model = checkpoint.model(device)
        self._preprocessor = Preprocessor(self.card.recipe, self.card.views, device)
        self._validation_scores = np.sort(checkpoint.validation_scores)

    @classmethod
    def load(cls, run: str | os.PathLike[str] = COMBINED, device: str = "auto") -> Self:
        """Load a trained run or a built-in model.

        Args:
            run: A run's folder, which means its best checkpoint, or a checkpoint file. Unless a run
                has that name, "builtin", "beauty" and "quality" are the built-in models.
            device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        """
        return cls(load_run(run), find_devices(device)[0])

    def __call__(
        self, photos: Input | Iterable[Input], keys: Iterable[str] | None = None
    ) -> list[Score]:
        """Return one `Score` for each photo, in order. An unreadable photo's has an `error`.

        Args:
            photos: A file, a folder (meaning every photo below it), a Pillow image, a uint8 array
                (HxW, HxWx3 RGB or HxWx4 RGBA), or an iterable of any of these.
        """
        return list(self.stream(photos, keys))

    def stream(
        self,
        photos: Input | Iterable[Input],
        keys: Iterable[str] | None = None,
        *,
        signatures: bool = False,
    ) -> Iterator[Score]:
        """Like calling the scorer, but yield each `Score` and hold only a few photos in memory."""
        is_one_array = isinstance(photos, np.ndarray) and photos.ndim < 4
        is_one = is_one_array or isinstance(photos, str | bytes | os.PathLike | Image.Image)
        names = repeat(None) if keys is None else iter(keys)
        for batch in self._preprocessor.batches([photos] if is_one else photos):  # type: ignore[arg-type, list-item]
            readable = [item.views for item in batch if item.photo]
            predictions = iter(self._predict(readable) if readable else ())
            for item in batch:
                if item.photo:
                    score = self._to_score(item.path, *next(predictions))
                    signed = signature(item.photo.pixels) if signatures else None
                    yield replace(score, key=next(names), signature=signed)
                else:
                    yield Score(item.path, error=item.error, model=self.builtin, key=next(names))

    @torch.no_grad()
    def _predict(self, photos: list[dict[str, Array]]) -> list[tuple[Floats, dict[str, float]]]:
        """Run the model on photos' views. Each gets probabilities, and built-in heads' scores."""
        images = {
            name: send_stacked(
                [model_input(name, views.__getitem__) for views in photos], self.device
            )
            for name in self.model.inputs
        }
        features = self.model.encode_inputs(images)
        probabilities = self.model.predict(features).double().cpu().numpy()
        heads = {k: v.tolist() for k, v in head_scores(self._checkpoint, features).items()}
        return [(row, {k: v[n] for k, v in heads.items()}) for n, row in enumerate(probabilities)]

    def _to_score(self, path: str | None, probabilities: Floats, heads: dict[str, float]) -> Score:
        task = self.card.task
        score = float(task.scores(probabilities[None])[0])
        spread = percentile = None
        if not task.is_classifier:
            spread = float(np.sqrt(probabilities @ (np.array(task.scale.ratings) - score) ** 2))
        if len(validation := self._validation_scores):
            percentile = 100 * int(np.searchsorted(validation, score)) / len(validation)
        distribution = tuple(probabilities.tolist())
        beauty, quality = heads.get("beauty"), heads.get("quality")
        return Score(
            path, score, spread, percentile, distribution, None, beauty, quality, self.builtin
        )


def head_scores(checkpoint: Checkpoint, features: Features) -> dict[str, Tensor]:
    """The (N,) scores of each head of a built-in model, from features that they all share."""
    scores = {}
    for name in heads_of(checkpoint.builtin):
        head, ((values,),) = checkpoint.parts.get(name, checkpoint), features
        weights = {key: tensor.to(values.device) for key, tensor in head.weights.items()}
        values = (values - weights["whiten.mean"]) / weights["whiten.std"]
        for layer in "head.0", "head.1":
            values = functional.linear(values, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
        scores[name] = values.softmax(dim=1) @ values.new_tensor(head.card.task.scale.ratings)
    return scores
