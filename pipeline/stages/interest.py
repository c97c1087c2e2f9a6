"""The interest map, which shows where ResNet50 finds the evidence for its top class."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import TYPE_CHECKING

from foveal.pipeline.stages.base import DEFAULT_SIZE, Stage, require
from foveal.runtime.errors import check_choice
from foveal.runtime.weights import check_weights_name, weights_digest, weights_file
from foveal.shards.recipe import ViewSpec

if TYPE_CHECKING:
    import torch

    from foveal.pipeline.ops.excitation import InterestMaps
    from foveal.pipeline.stages.batch import Batch

LAYERS = ("layer1", "layer2", "layer3", "layer4")

_network_lock = Lock()  # Else each scoring thread would build a network of its own.


@dataclass(frozen=True)
class Interest(Stage):
    """Runs excitation backprop down to `layer`, and gives the raw map at that layer's size."""

    reads = ("resized",)
    writes = ("interest",)
    specs = (ViewSpec("array", (None, None), "float32"),)
    bytes_per_photo = 2_000

    layer: str = "layer3"
    weights: str = "resnet50.tv_in1k"

    def __post_init__(self) -> None:
        check_choice("interest.layer", self.layer, LAYERS)
        check_weights_name(self.weights)
        require(self.weights.startswith("resnet50."), "interest.weights must start with resnet50.")

    def __call__(self, batch: Batch) -> list[torch.Tensor]:
        import torch

        images = batch.views["resized"]
        # The batch's size allows for ResNet50 at the default size, so larger images go in parts.
        parts = images.chunk(math.ceil((self.side / DEFAULT_SIZE) ** 2))
        with _network_lock:
            network = _network(self.weights, self.layer, batch.device)
        return [torch.cat([network(part) for part in parts])]

    def check_ready(self, *, use_canvas: bool) -> None:
        weights_file(self.weights)

    def weights_digest(self) -> str:
        return _digest(self.weights)


_digest = cache(weights_digest)


@cache  # One program may score with several layers, or on several GPUs, by turns.
def _network(weights: str, layer: str, device: torch.device) -> InterestMaps:
    from safetensors.torch import load_file

    from foveal.pipeline.ops.excitation import InterestMaps

    return InterestMaps(load_file(weights_file(weights)), layer, device)
