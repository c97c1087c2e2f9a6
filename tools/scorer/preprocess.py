"""Makes the views of photos that are in no store: files, folder trees and images in memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.pipeline.photos.decoding import DECODER_ERRORS, Reason, Rejected
from foveal.pipeline.photos.expand import expand
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages.base import run_stages
from foveal.pipeline.stages.batch import Batch, batch_size_for, gpu_lock, prefers_canvas
from foveal.pipeline.stages.config import Stages
from foveal.runtime.threads import core_count, in_batches, map_ahead
from foveal.runtime.transfers import fetch
from foveal.shards.codec import Array
from foveal.shards.recipe import PHOTO, Parameters
from foveal.tools.scorer.decoding import Decoded, Decoding

Input = str | bytes | bytearray | memoryview | os.PathLike[str] | Image.Image | Array
Snapshot = str | bytes | Image.Image | Rejected

CHUNKS_PER_BATCH = 8


@dataclass
class Preprocessed:
    """A photo and its views, or the reason why it has none."""

    path: str | None
    photo: Photo | None = None
    signature: bytes | None = None
    fingerprint: str | None = None
    size: tuple[int, int] | None = None  # The original's width and height.
    error: str | None = None
    views: dict[str, Array] = field(default_factory=dict)
    features: NDArray[np.float32] | None = None  # If they were cached, there is no `photo`.
    key: bytes = b""  # That of the features in the cache.


class Preprocessor:
    """Runs the build's own stages, so a model sees here what it saw in training.

    It makes `views` and those that they depend on, or every view if `views` is None. Unless
    `keep_photos` is set, a photo may be replaced by its `resized` view as soon as it is decoded.
    """

    def __init__(
        self,
        recipe: Mapping[str, Parameters],
        views: Sequence[str] | None,
        device: torch.device,
        *,
        keep_photos: bool = True,
    ) -> None:
        stages = Stages.configure(recipe)
        self.ingest, self.device, self.recipe = stages.ingest, device, stages.recipe
        self.batch_size = batch_size_for(device, self.ingest.working_size)
        self._decoders, self._side = DecoderPool(), None
        self._stages = stages.among(self.recipe.needed_for(views) if views else stages.later)
        for stage in self._stages.values():
            stage.check_ready(use_canvas=prefers_canvas(device))
        readers = [name for name, stage in self._stages.items() if PHOTO in stage.reads]
        if readers == ["resize"] and not keep_photos:
            # The decoders then resize on every core, and send on a sixth of the bytes.
            self._side = self._stages.pop("resize").side

    def batches(self, inputs: Iterable[Input]) -> Iterator[list[Preprocessed]]:
        """Yield batches that hold one result for each photo, in order, with its views as arrays."""
        decoded = self.decode(inputs, self.batch_size, core_count())
        for batch in in_batches(decoded, self.batch_size):
            if readable := [item for item in batch if item.photo]:
                views = self.make_views(readable)
                arrays = dict(zip(views, fetch(views.values()), strict=True))
                for row, item in enumerate(readable):
                    item.views = {view: arrays[view][row] for view in views}
            yield batch

    def decode(
        self,
        inputs: Iterable[Input],
        batch_size: int,
        cores: int,
        *,
        signatures: bool = False,
        through: Callable[..., list[Preprocessed]] | None = None,
    ) -> Iterator[Preprocessed]:
        """Yield photos that have no views yet, decoded ahead on `cores` cores.

        `through` is given the function that decodes, and the inputs, and may skip some of them.
        """
        decode = partial(self._decode, Decoding(self.ingest, self._side, signatures))
        decode = partial(through, decode) if through else decode
        # Large batches mean a fast model, which an exchange for each photo would hold up.
        chunks = in_batches(map(_snapshot, expand(inputs)), max(1, batch_size // CHUNKS_PER_BATCH))
        decoded = map_ahead(
            decode, chunks, cores, max(2 * cores, min(batch_size, CHUNKS_PER_BATCH))
        )
        return chain.from_iterable(decoded)

    def make_views(self, items: Sequence[Preprocessed]) -> dict[str, torch.Tensor]:
        """The views of the readable photos among `items`, on the device."""
        batch = Batch.of([item.photo for item in items if item.photo], self.device)
        if self._side:
            batch.views["resized"] = batch.stack(photo.pixels for photo in batch.photos)
        with gpu_lock(self.device):
            run_stages(self._stages, batch)
        return batch.views

    def _decode(self, decoding: Decoding, items: list[Snapshot]) -> list[Preprocessed]:
        files = [item for item in items if isinstance(item, str | bytes)]
        results: list[Decoded | Rejected] = self._decoders.map(decoding, files) if files else []
        from_files, decoded = iter(results), []
        for item in items:
            if isinstance(item, str | bytes):
                result = next(from_files)
            else:
                result = _decode_here(decoding, item)
            path = item if isinstance(item, str) else None
            if isinstance(result, Rejected):
                decoded.append(Preprocessed(path, error=str(result)))
            else:
                decoded.append(Preprocessed(path, *result, result.photo.original_size))
        return decoded


def _decode_here(decoding: Decoding, image: Image.Image | Rejected) -> Decoded | Rejected:
    try:
        return image if isinstance(image, Rejected) else decoding(image)
    except Rejected as reason:
        return reason


def _snapshot(item: Input) -> Snapshot:
    """Copy an image now, since its owner may close or reuse it before a thread gets to it."""
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or item.shape[2:] not in ((), (3,), (4,)) or item.ndim < 2:
            raise TypeError(f"An array must be HxW or HxWx3 uint8, not {item.shape} {item.dtype}.")
        item = Image.fromarray(item)
    if isinstance(item, str | bytes | os.PathLike):
        return os.fspath(item)
    if not isinstance(item, Image.Image):
        raise TypeError(
            "A photo must be a path, a file's bytes, a Pillow image or a NumPy array, "
            f"not {type(item).__name__}."
        )
    try:
        return item.copy() if min(item.size) else Rejected("no pixels")
    except DECODER_ERRORS:
        return Rejected(Reason.BROKEN)
