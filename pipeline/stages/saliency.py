"""OpenCV's two static saliency maps, of the whole photo at working size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages.base import MAP, SizedStage, require

if TYPE_CHECKING:
    from torch import Tensor

    from foveal.pipeline.stages.batch import Batch


@dataclass(frozen=True)
class Spectral(SizedStage):
    """Spectral-residual saliency (Hou and Zhang, 2007)."""

    writes = ("spectral",)
    specs = (MAP,)
    bytes_per_photo = 21_000

    def __call__(self, batch: Batch) -> list[Tensor]:
        from foveal.pipeline.ops.lanczos import lanczos
        from foveal.pipeline.ops.spectral import spectral_residual

        if batch.use_canvas:
            return [lanczos(spectral_residual(batch.canvas), self.side).squeeze(3)]
        return [batch.stack_resized(map(_spectral_from_opencv, batch.photos), self.side)]

    def check_ready(self, *, use_canvas: bool) -> None:
        import cv2

        require(
            use_canvas
            or hasattr(getattr(cv2, "saliency", None), "StaticSaliencySpectralResidual_create"),
            "This OpenCV has no saliency module, which happens when another OpenCV wheel is "
            "installed beside the contrib one. Uninstall every opencv-* package, then run: "
            "pip install opencv-contrib-python-headless",
        )


@dataclass(frozen=True)
class FineGrained(SizedStage):
    """Fine-grained saliency (Montabone and Soto, 2010)."""

    writes = ("finegrained",)
    specs = (MAP,)
    bytes_per_photo = 35_000

    def __call__(self, batch: Batch) -> list[Tensor]:
        from foveal.pipeline.ops.canvas import Canvas
        from foveal.pipeline.ops.fine_grained import fine_grained
        from foveal.pipeline.ops.lanczos import lanczos

        if batch.use_canvas:
            return [lanczos(fine_grained(batch.canvas), self.side).squeeze(3)]
        # One photo at a time fits a CPU's cache. This gives OpenCV's map in a fifth of its time.
        maps = (fine_grained(Canvas.of([photo.pixels], batch.device)) for photo in batch.photos)
        images = (Image.fromarray(canvas.pixels[0, ..., 0].numpy()) for canvas in maps)
        return [batch.stack_resized(images, self.side)]


def _spectral_from_opencv(photo: Photo) -> Image.Image:
    import cv2

    detector = cv2.saliency.StaticSaliencySpectralResidual.create()
    _, saliency = detector.computeSaliency(cv2.cvtColor(photo.pixels, cv2.COLOR_RGB2BGR))
    levels = np.rint(np.nan_to_num(saliency) * 255)  # A flat photo gives NaN.
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
