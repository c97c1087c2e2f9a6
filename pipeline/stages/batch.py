"""The input of a stage, and how large it is on each device."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock

import numpy as np
import torch
from PIL import Image

from foveal.pipeline.ops.canvas import Canvas
from foveal.pipeline.photos.photo import Photo, to_square
from foveal.runtime.devices import backend_of, batch_memory
from foveal.runtime.transfers import send, send_stacked
from foveal.shards.codec import Array

CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 64
# The limit holds on a large GPU too, since the batch's photos also wait in the host's memory.
MAX_GPU_BYTES, GPU_BYTES_PER_PIXEL = 4 * 10**9, 80

_gpu_lock = Lock()


def batch_size_for(device: torch.device, working_size: int, at_once: int = 1) -> int:
    """How many photos of this working size the stages take, in each of `at_once` batches."""
    if not backend_of(device).is_accelerator:
        return CPU_BATCH_SIZE
    memory = min(MAX_GPU_BYTES, batch_memory(device, at_once))
    # ResNet50 takes its share however small the photos are.
    fits = memory // (GPU_BYTES_PER_PIXEL * max(800, working_size) ** 2)
    return min(GPU_BATCH_SIZE, max(1, fits))


def gpu_lock(device: torch.device) -> AbstractContextManager[object]:
    """Held while the stages run, since a GPU has room for one batch of each process."""
    return _gpu_lock if backend_of(device).is_accelerator else nullcontext()


def prefers_canvas(device: torch.device) -> bool:
    """A GPU takes all sizes at once, on a canvas. On a CPU, Pillow and OpenCV are faster."""
    return backend_of(device).is_accelerator


@dataclass
class Batch:
    """Some photos, the views made of them so far, and the device that holds the views."""

    photos: Sequence[Photo]  # Empty when no stage reads them.
    device: torch.device
    use_canvas: bool
    views: dict[str, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, photos: Sequence[Photo], device: torch.device) -> "Batch":
        return cls(photos, device, prefers_canvas(device))

    @cached_property
    def canvas(self) -> Canvas:
        """The photos as one tensor on the device."""
        return Canvas.of([photo.pixels for photo in self.photos], self.device)

    def stack(self, arrays: Iterable[Array]) -> torch.Tensor:
        """Stack arrays of one shape into a tensor on the device."""
        return send_stacked(list(arrays), self.device)

    def stack_resized(self, images: Iterable[Image.Image], side: int) -> torch.Tensor:
        """Resize images to squares with Pillow, and stack them."""
        return self.stack(to_square(image, side) for image in images)

    def crop(self, boxes: Sequence[Sequence[Sequence[int]]], side: int) -> torch.Tensor:
        """Cut each photo's (left, top, right, bottom) boxes: (boxes, N, side, side, 3)."""
        crops = []
        for number, (photo, photo_boxes) in enumerate(zip(self.photos, boxes, strict=True)):
            spans = [np.s_[y0:y1, x0:x1] for x0, y0, x1, y1 in photo_boxes]
            if self.use_canvas and photo.at_least(side) is photo.pixels:
                crops += [self.canvas.pixels[number][span] for span in spans]
            else:
                crops += [send(photo.at_least(side)[span], self.device) for span in spans]
        return torch.stack(crops).unflatten(0, (len(self.photos), -1)).transpose(0, 1)
