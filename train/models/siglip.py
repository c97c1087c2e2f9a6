"""The recommended model: shallow and deep features of SigLIP, and a head fitted by ridge."""

from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open
from timm import create_model
from timm.layers import resample_abs_pos_embed
from timm.models import VisionTransformer
from torch import Tensor, nn

from foveal.runtime.terminal import warn
from foveal.runtime.weights import FOLDER_VARIABLE, PINS, Origin, find_weights
from foveal.train.models import int8
from foveal.train.models.base import RIDGE, Phase
from foveal.train.models.fused_features import (
    DERIVATIVES,
    STATISTICS_WIDTH,
    block_widths,
    fused_features,
)
from foveal.train.models.timm_model import Standardize, TimmModel, timm_config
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


class Siglip(TimmModel):
    """The head's first layer predicts the mean rating, and its second spreads that into votes.

    A built-in model's first layer has a row for each head that it combines.
    """

    default_backbone = SIGLIP
    options = (*TimmModel.options, "fine_tune")
    head: nn.Sequential
    filters: Tensor

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__(settings, outputs)
        filters = torch.tensor(DERIVATIVES, dtype=torch.float32).unsqueeze(1)
        self.register_buffer("filters", filters, persistent=False)
        self.can_replay = False  # Its fine-tuning is untested as a CUDA graph.
        self._has_pinned_file = False
        self.fine_tunes = settings.fine_tune
        if self.backbone == SIGLIP:
            widths = block_widths(self.trunk)
        else:
            width = self.measure_width()
            is_vit = isinstance(self.trunk, VisionTransformer)
            widths = (
                block_widths(self.trunk) if is_vit else [STATISTICS_WIDTH, width - STATISTICS_WIDTH]
            )
        self.widths = widths * len(self.columns)  # Of each block of features, shallowest first.
        self.whiten = Standardize(sum(self.widths))
        self.head = nn.Sequential(nn.Linear(sum(self.widths), 1), nn.Linear(1, outputs))
        self.priors: Tensor | None = None  # (P, features) weights of the run that it starts from.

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
        self._has_pinned_file = origin.sha256 == PINS[SIGLIP].sha256
        return [origin]

    def weights(self) -> dict[str, Tensor]:
        """Without SigLIP's own 372 MB while they are unchanged, since their revision is pinned."""
        is_pinned = self._has_pinned_file and self.backbone_is_pretrained
        return {
            k: v for k, v in self.state_dict().items() if not (is_pinned and k.startswith("trunk."))
        }

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        shapes = (weights[f"head.{layer}.weight"].shape for layer in range(2))
        with torch.random.fork_rng(devices=[]):
            self.head = nn.Sequential(*(nn.Linear(columns, rows) for rows, columns in shapes))
        self.backbone_is_pretrained = False
        if self.backbone == SIGLIP and not any(name.startswith("trunk.") for name in weights):
            self.load_pretrained()
            if not self._has_pinned_file:
                warn(
                    f"${FOLDER_VARIABLE} holds other SigLIP weights than this head was fitted on, "
                    "so its scores may be wrong. Remove that file, or replace it."
                )
            weights = {**self.trunk.state_dict(prefix="trunk."), **weights}
        self.load_state_dict(weights)

    def load_for_new_scale(self, weights: dict[str, Tensor]) -> None:
        """The earlier head becomes a prior, which ridge follows as far as the ratings agree."""
        head = self.head
        self.load_weights(weights)
        self.head, self.priors = head, weights["head.0.weight"] / weights["whiten.std"]

    def quantize(self) -> bool:
        # The loss of accuracy is known only for this network.
        return type(self) is Siglip and self.backbone == SIGLIP and int8.quantize(self.trunk)

    def phases(self) -> list[Phase]:
        head = Phase("head", 1, RIDGE, lr=0, weight_decay=0)
        return [head, self.fine_tuning()] if self.fine_tunes else [head]

    def extract(self, images: Tensor) -> Tensor:
        return fused_features(
            self.trunk, images.permute(0, 3, 1, 2) / 255, self.normalise(images), self.filters
        )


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
