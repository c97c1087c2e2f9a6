"""DINOv2, or any other timm backbone, with a linear head that gradient descent trains."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from foveal.train.models.base import Phase
from foveal.train.models.timm_model import Standardize, TimmModel
from foveal.train.settings import Settings

BLOCKS_READ = 2  # The last block alone says less about a photo's looks.


class Dinov2(TimmModel):
    """Reads the last blocks of a ViT with a class token, and the pooled output of any other."""

    default_backbone = "vit_small_patch14_dinov2.lvd142m"
    can_replay = True

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__(settings, outputs)
        width = self.measure_width() * len(self.columns)
        self.whiten = Standardize(width)
        self.dropout = nn.Dropout(0)
        self.head = nn.Linear(width, outputs)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.head(self.dropout(self.whiten(torch.cat(list(features), dim=1))))

    def replays(self, *, frozen: bool) -> bool:
        # Another of timm's backbones may copy values to or from the host.
        return self.can_replay and (frozen or self.backbone == self.default_backbone)

    def calibrate(self, batches: Iterable[Sequence[Tensor]]) -> None:
        self.whiten.fit(torch.cat([torch.cat(list(features), dim=1) for features in batches]))

    def phases(self) -> list[Phase]:
        # These never get a gradient, and several ranks would wait for one.
        poolers = (
            filter(None, (self.trunk.attn_pool, self.trunk.fc_norm)) if self._reads_blocks else ()
        )
        head = Phase("head", 20, "adamw", lr=3e-4, weight_decay=0.05, anneals=True)
        return [head, self.fine_tuning(unused=poolers)]

    @property
    def _reads_blocks(self) -> bool:
        """Whether features come from the last blocks of a ViT, or from the pooled output."""
        from timm.models import VisionTransformer

        return isinstance(self.trunk, VisionTransformer) and self.trunk.has_class_token

    def extract(self, images: Tensor) -> Tensor:
        pixels = self.normalise(images)
        if not self._reads_blocks:
            return self.trunk(pixels)
        blocks = self.trunk.get_intermediate_layers(
            pixels, BLOCKS_READ, return_prefix_tokens=True, norm=True
        )
        pooled = [
            part for patches, prefix in blocks for part in (prefix[:, 0], patches.mean(dim=1))
        ]
        return torch.cat(pooled, dim=1)
