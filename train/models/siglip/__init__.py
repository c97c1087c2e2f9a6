"""The recommended model: shallow and deep features of SigLIP, and a head fitted by ridge."""

from typing import Any

import torch
from safetensors import safe_open
from timm import create_model
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from foveal.runtime.weights import PINS, Origin, find_weights
from foveal.train.models.ridge.features import block_widths
from foveal.train.models.ridge.model import RidgeModel
from foveal.train.models.siglip.int8 import quantize
from foveal.train.models.timm_model import timm_config
from foveal.train.settings import Settings

SIGLIP = "google/siglip-base-patch16-224"
ARCHITECTURE = "vit_base_patch16_siglip_224"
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
        return timm_config(f"{ARCHITECTURE}.webli" if self.backbone == SIGLIP else self.backbone)

    def create_trunk(self, **options: Any) -> Any:
        if self.backbone != SIGLIP:
            return super().create_trunk(**options)
        with torch.device("meta"):  # Random first weights would take a second.
            trunk = create_model(
                ARCHITECTURE, num_classes=0, img_size=self.input_size, act_layer="gelu_tanh"
            )
        return trunk.to_empty(device="cpu").eval()

    def load_pretrained(self) -> list[Origin]:
        if self.backbone != SIGLIP:
            return super().load_pretrained()
        weights = find_weights(SIGLIP.partition("/")[2], SIGLIP)
        with (
            self._explain_errors(f"cannot load {weights.file}"),
            safe_open(weights.file, "pt") as file,
        ):
            state = _in_timms_layout(file, len(self.trunk.blocks))
            grid = self.trunk.patch_embed.grid_size  # At 224 px, the embeddings stay as they are.
            state["pos_embed"] = resample_abs_pos_embed(
                state["pos_embed"], grid, num_prefix_tokens=0
            )
            self.trunk.load_state_dict(state)
        self.backbone_is_pretrained = True
        origin = weights.origin()
        self.has_pinned_weights = origin.sha256 == PINS[SIGLIP].sha256
        return [origin]

    def feature_widths(self) -> list[int]:
        # SigLIP's trunk has no weights yet, so it cannot be measured.
        return block_widths(self.trunk) if self.backbone == SIGLIP else super().feature_widths()

    def quantize(self) -> bool:
        # The loss of accuracy is known only for this network.
        return type(self) is Siglip and self.backbone == SIGLIP and quantize(self.trunk)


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
