"""Makes the views of photos that are in no store: files, folder trees and images in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image

from foveal.pipeline.batch import Batch, batch_size_for, prefers_canvas
from foveal.pipeline.decoding import BROKEN, DECODER_ERRORS, Rejected
from foveal.pipeline.listing import find_photos, walk
from foveal.pipeline.photo import Photo
from foveal.pipeline.stages.base import run_stages
from foveal.pipeline.stages.config import Stages
from foveal.runtime.terminal import say
from foveal.runtime.text import pluralize
from foveal.runtime.threads import core_count, in_batches, map_ahead
from foveal.runtime.transfers import fetch
from foveal.shards.codec import Array
from foveal.shards.recipe import Parameters
from foveal.tools.scoring.decoder_pool import DecoderPool

Input = str | bytes | os.PathLike[str] | Image.Image | Array
Item = TypeVar("Item", bound=Input)


@dataclass
class Preprocessed:
    """A photo and its views, or the reason why it has none."""

    path: str | None
    photo: Photo | None = None
    error: str | None = None
    views: dict[str, Array] = field(default_factory=dict)


def expand(inputs: Iterable[Item], *, report: bool = False) -> Iterator[Item | Path]:
    """Replace each folder with the photos below it. `report` counts other files on stderr."""
    other_files, example = 0, None
    for item in inputs:
        if isinstance(item, str | os.PathLike) and os.path.isdir(item):  # noqa: PTH112 - it never raises
            unreadable: list[Path] = []
            for prefix, names in walk(Path(item), unreadable.append):
                folder = Path(item, prefix)
                photos = find_photos(folder, names)
                if len(photos) < len(names):
                    other_files += len(names) - len(photos)
                    example = example or folder / min(set(names).difference(photos))
                yield from (folder / name for name in photos)
            yield from unreadable  # So that they get an error, as unreadable files do.
        else:
            yield item
    if report and other_files:
        say(f"Left out {pluralize(other_files, 'other file')} (not photos), such as {example}.")


class Preprocessor:
    """Runs the build's own stages, so a model sees here what it saw in training.

    It makes `views` and those that they depend on, or every view if `views` is None.
    """

    def __init__(
        self, recipe: Mapping[str, Parameters], views: Sequence[str] | None, device: torch.device
    ) -> None:
        stages = Stages.configure(recipe)
        self.ingest, self.device = stages.ingest, device
        self.decoders = DecoderPool(self.ingest)
        self.stages = stages.among(stages.recipe.needed_for(views)) if views else stages.later
        for stage in self.stages.values():
            stage.check_ready(use_canvas=prefers_canvas(device))

    def batches(self, inputs: Iterable[Input]) -> Iterator[list[Preprocessed]]:
        """Yield batches that hold one result for each photo, in order."""
        size = batch_size_for(self.device, self.ingest.working_size)
        items = map(_snapshot, expand(inputs))
        decoded = map_ahead(self._try_decode, items, min(core_count(), size), size)
        for batch in in_batches(decoded, size):
            if photos := [item.photo for item in batch if item.photo]:
                views = run_stages(self.stages, Batch.of(photos, self.device))
                arrays = dict(zip(views, fetch(views.values()), strict=True))
                for row, item in enumerate(item for item in batch if item.photo):
                    item.views = {view: arrays[view][row] for view in views}
            yield batch

    def _try_decode(self, item: str | bytes | Image.Image | Rejected) -> Preprocessed:
        if isinstance(item, Rejected):
            return Preprocessed(None, error=str(item))
        path = item if isinstance(item, str) else None
        try:
            if isinstance(item, str | bytes):
                return Preprocessed(path, self.decoders.decode(item))
            return Preprocessed(path, self.ingest.from_image(item))
        except Rejected as reason:
            return Preprocessed(path, error=str(reason))


def _snapshot(item: Input) -> str | bytes | Image.Image | Rejected:
    """Copy an image now, since its owner may close or reuse it before a thread gets to it."""
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or item.shape[2:] not in ((), (3,), (4,)) or item.ndim < 2:
            raise TypeError(f"An array must be HxW or HxWx3 uint8, not {item.shape} {item.dtype}.")
        item = Image.fromarray(item)
    if not isinstance(item, Image.Image):
        return os.fspath(item)
    try:
        return item.copy() if min(item.size) else Rejected("no pixels")
    except DECODER_ERRORS:
        return Rejected(BROKEN)
