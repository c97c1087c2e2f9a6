"""The recommended model: shallow and deep features of SigLIP, and a head fitted by ridge."""

from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from foveal.runtime.weights import PINS, Origin, find_weights
from foveal.train.models.ridge.features import DEPTHS, STATISTICS_WIDTH, image_statistics
from foveal.train.models.ridge.model import RidgeModel
from foveal.train.models.siglip.int8 import quantize
from foveal.train.models.siglip.transformer import PATCH, Transformer
from foveal.train.settings import Settings

SIGLIP = "google/siglip-base-patch16-224"
# timm's name for each layer, and that in Google's file.
BLOCK_LAYERS = {
    "norm1": "layer_norm1",
    "attn.proj": "self_attn.out_proj",
    "norm2": "layer_norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}
OTHER_LAYERS = {
    "patch_embed.proj": "embeddings.patch_embedding",
    "norm": "post_layernorm",
    "attn_pool.proj": "head.attention.out_proj",
    "attn_pool.norm": "head.layernorm",
    "attn_pool.mlp.fc1": "head.mlp.fc1",
    "attn_pool.mlp.fc2": "head.mlp.fc2",
}


class Siglip(RidgeModel):
    """Google's SigLIP at a pinned revision, or any timm backbone that --backbone names."""

    default_backbone = SIGLIP

    @classmethod
    def backbone_for(cls, settings: Settings) -> str:
        return SIGLIP if settings.backbone in (None, SIGLIP) else super().backbone_for(settings)

    def backbone_config(self) -> Any:
        if self.backbone != SIGLIP:
            return super().backbone_config()
        return SimpleNamespace(mean=(0.5,) * 3, std=(0.5,) * 3)

    def create_trunk(self, **options: Any) -> Any:
        if self.backbone != SIGLIP:
            return super().create_trunk(**options)
        return Transformer(self.input_size).eval()

    def load_pretrained(self) -> list[Origin]:
        if self.backbone != SIGLIP:
            return super().load_pretrained()
        weights = find_weights(SIGLIP.partition("/")[2], SIGLIP)
        with (
            self._explain_errors(f"cannot load {weights.file}"),
            safe_open(weights.file, "pt") as file,
        ):
            state = _in_timms_layout(file, len(self.trunk.blocks))
            if state["pos_embed"].shape != self.trunk.pos_embed.shape:
                from timm.layers import resample_abs_pos_embed  # Slow to import.

                grid = [self.input_size // PATCH] * 2
                state["pos_embed"] = resample_abs_pos_embed(
                    state["pos_embed"], grid, num_prefix_tokens=0
                )
            self.trunk.load_state_dict(state)
        self.backbone_is_pretrained = True
        origin = weights.origin()
        self.has_pinned_weights = origin.sha256 == PINS[SIGLIP].sha256
        return [origin]

    def extract(self, images: Tensor) -> Tensor:
        if self.backbone != SIGLIP:
            return super().extract(images)
        statistics = image_statistics(images.permute(0, 3, 1, 2) / 255, self.filters)
        return torch.cat([statistics, self.trunk(self.normalise(images))], dim=1)

    def feature_widths(self) -> list[int]:
        if self.backbone != SIGLIP:
            return super().feature_widths()
        return [STATISTICS_WIDTH, *[self.trunk.pos_embed.shape[2]] * (len(DEPTHS) + 1)]

    def quantize(self) -> bool:
        # The loss of accuracy is known only for this network.
        return type(self) is Siglip and self.backbone == SIGLIP and quantize(self.trunk)

    def merge_tokens(self) -> bool:
        self.trunk.merges = True
        return True


def _in_timms_layout(file: Any, depth: int) -> dict[str, Tensor]:
    def read(name: str) -> Tensor:
        return file.get_tensor(f"vision_model.{name}")

    state = {"pos_embed": read("embeddings.position_embedding.weight")[None]}
    state["attn_pool.latent"] = read("head.probe")
    for kind in "weight", "bias":
        state |= {
            f"{ours}.{kind}": read(f"{theirs}.{kind}") for ours, theirs in OTHER_LAYERS.items()
        }
        query, key, value = read(f"head.attention.in_proj_{kind}").chunk(3)
        state |= {f"attn_pool.q.{kind}": query, f"attn_pool.kv.{kind}": torch.cat([key, value])}
        for n in range(depth):
            for ours, theirs in BLOCK_LAYERS.items():
                state[f"blocks.{n}.{ours}.{kind}"] = read(f"encoder.layers.{n}.{theirs}.{kind}")
            parts = [read(f"encoder.layers.{n}.self_attn.{part}_proj.{kind}") for part in "qkv"]
            state[f"blocks.{n}.attn.qkv.{kind}"] = torch.cat(parts)
    return state
