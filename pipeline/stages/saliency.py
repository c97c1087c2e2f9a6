"""OpenCV's two static saliency maps, of the whole photo at working size."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from PIL import Image

from foveal.pipeline.stages.base import SIDE, Stage, require
from foveal.pipeline.stages.ingest import Photo

if TYPE_CHECKING:
    from torch import Tensor

    from foveal.pipeline.batch import Batch
    from foveal.pipeline.ops.canvas import Canvas


@dataclass(frozen=True)
class Saliency(Stage):
    opencv_factory: ClassVar[str]

    @abstractmethod
    def on_canvas(self, canvas: Canvas) -> Canvas:
        """The maps that OpenCV would give, for a whole batch at once."""

    def __call__(self, batch: Batch) -> list[Tensor]:
        from foveal.pipeline.ops.lanczos import lanczos

        if batch.use_canvas:
            return [lanczos(self.on_canvas(batch.canvas), SIDE).squeeze(3)]
        return [batch.stack_resized(map(self._from_opencv, batch.photos))]

    def check_ready(self, *, use_canvas: bool) -> None:
        import cv2

        require(
            use_canvas or hasattr(getattr(cv2, "saliency", None), self.opencv_factory),
            "This OpenCV has no saliency module, which happens when another OpenCV wheel is "
            "installed beside the contrib one. Uninstall every opencv-* package, then run: "
            "pip install opencv-contrib-python-headless",
        )

    def _from_opencv(self, photo: Photo) -> Image.Image:
        import cv2

        detector = getattr(cv2.saliency, self.opencv_factory)()
        _, saliency = detector.computeSaliency(cv2.cvtColor(photo.pixels, cv2.COLOR_RGB2BGR))
        levels = np.rint(np.nan_to_num(saliency) * 255)  # A flat photo gives NaN.
        return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


@dataclass(frozen=True)
class Spectral(Saliency):
    writes = ("spectral",)
    bytes_per_photo = 17_000
    opencv_factory = "StaticSaliencySpectralResidual_create"

    def on_canvas(self, canvas: Canvas) -> Canvas:
        from foveal.pipeline.ops.spectral import spectral_residual

        return spectral_residual(canvas)


@dataclass(frozen=True)
class FineGrained(Saliency):
    writes = ("finegrained",)
    bytes_per_photo = 35_000
    opencv_factory = "StaticSaliencyFineGrained_create"

    def on_canvas(self, canvas: Canvas) -> Canvas:
        from foveal.pipeline.ops.fine_grained import fine_grained

        return fine_grained(canvas)
