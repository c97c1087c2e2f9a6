"""A modern backbone from timm, DINOv2 by default, with a linear head on its pooled features."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from foveal.runtime.errors import FovealError
from foveal.runtime.weights import check_weights_name, weights_file
from foveal.train.models.base import Columns, Model, Phase
from foveal.train.models.trunks import Normalise
from foveal.train.settings import Settings

SIDE = 224
BLOCKS_READ = 2  # The last block alone says less about a photo's looks.
SHARE_FINE_TUNED = 1 / 3


class Whiten(nn.Module):
    """Gives each feature mean 0 and variance 1 over the training photos."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        std, self.mean = torch.std_mean(features, dim=0, correction=0)
        if std.any():
            self.std = std.clamp(min=0.1 * std.mean())  # Or a near-constant one would explode.

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


class Dinov2(Model):
    """One backbone serves every view."""

    columns: Columns = (("resized",),)
    default_backbone = "vit_small_patch14_dinov2.lvd142m"
    options = ("backbone", "views")

    def __init__(self, settings: Settings, outputs: int) -> None:
        import timm  # It takes seconds, and the other models do without it.

        super().__init__(settings, outputs)
        self.backbone = self.backbone.removeprefix("timm/")
        check_weights_name(self.backbone)
        try:
            self.config = timm.get_pretrained_cfg(self.backbone, allow_unregistered=False)
        except RuntimeError:
            self.config = None
        if self.config is None or not self.config.hf_hub_id:
            raise FovealError(f"timm has no pretrained backbone {self.backbone!r}.")
        self.normalise = Normalise(self.config.mean, self.config.std)
        self.trunk = self._create()
        self.can_replay = self.backbone == self.default_backbone  # Others may do anything.
        with torch.no_grad():
            width = self.encode(0, torch.zeros(1, SIDE, SIDE, 3)).shape[1] * len(self.columns)
        self.whiten = Whiten(width)
        self.head = nn.Linear(width, outputs)

    def _create(self, **options: Any) -> Any:
        import timm

        assert self.config
        if self.config.fixed_input_size:
            options["img_size"] = SIDE
        return timm.create_model(self.backbone, num_classes=0, **options).eval()

    def load_pretrained(self) -> None:
        assert self.config
        file = weights_file(f"{self.config.architecture}.{self.config.tag}")
        self.trunk = self._create(pretrained=True, pretrained_cfg_overlay={"file": str(file)})

    def calibrate(self, batches: Iterable[Sequence[Tensor]]) -> None:
        self.whiten.fit(torch.cat([torch.cat(list(features), dim=1) for features in batches]))

    def phases(self) -> list[Phase]:
        layers = [layer for layer in self.trunk.modules() if list(layer.parameters(recurse=False))]
        last_layers = layers[-round(len(layers) * SHARE_FINE_TUNED) :]
        if self._reads_blocks:
            # These never get a gradient, and several ranks would wait for one.
            poolers = filter(None, (self.trunk.attn_pool, self.trunk.fc_norm))
            skipped = {layer for pooler in poolers for layer in pooler.modules()}
            last_layers = [layer for layer in last_layers if layer not in skipped]
        return [
            Phase("head", 20, "adamw", lr=3e-4, weight_decay=0.05, anneals=True),
            Phase(
                "fine-tune",
                3,
                "adamw",
                lr=1e-5,
                weight_decay=0.05,
                unfrozen=last_layers,
                anneals=True,
            ),
        ]

    def encode(self, column: int, pictures: Tensor) -> Tensor:
        # On a GPU, the fused kernels for attention give other gradients each time.
        is_learning_on_gpu = pictures.is_cuda and torch.is_grad_enabled()
        with sdpa_kernel(SDPBackend.MATH) if is_learning_on_gpu else nullcontext():
            return self._pooled(self.normalise(pictures))

    @property
    def _reads_blocks(self) -> bool:
        from timm.models import VisionTransformer

        return isinstance(self.trunk, VisionTransformer) and self.trunk.has_class_token

    def _pooled(self, pixels: Tensor) -> Tensor:
        if not self._reads_blocks:
            return self.trunk(pixels)
        blocks = self.trunk.get_intermediate_layers(
            pixels, BLOCKS_READ, return_prefix_tokens=True, norm=True
        )
        pooled = [
            part for patches, prefix in blocks for part in (prefix[:, 0], patches.mean(dim=1))
        ]
        return torch.cat(pooled, dim=1)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.head(self.whiten(torch.cat(list(features), dim=1)))
