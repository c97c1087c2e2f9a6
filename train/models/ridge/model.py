"""The base class of a model with a ridge head. A subclass supplies the backbone."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import ClassVar

import torch
from torch import Tensor

from foveal.runtime.terminal import warn
from foveal.runtime.weights import FOLDER_VARIABLE
from foveal.shards.labels import Floats
from foveal.train.models.base import HeadData, Phase
from foveal.train.models.ridge.features import (
    DERIVATIVES,
    STATISTICS_WIDTH,
    block_widths,
    fused_features,
    is_vit,
)
from foveal.train.models.ridge.head import head_layers, layers_for
from foveal.train.models.timm_model import Standardize, TimmModel
from foveal.train.schedule import RIDGE
from foveal.train.settings import Settings


class RidgeModel(TimmModel):
    """Shallow and deep features of a timm backbone, and a head that is fitted in one step.

    A subclass sets `default_backbone`. If its weights are not timm's, it also overrides
    `load_pretrained`. To read other features, it overrides `extract` and `feature_widths`.
    """

    options = (*TimmModel.options, "fine_tune")
    # Each solver has the signature of `fit_ridge`, and is imported late, as SciPy is slow to.
    head_solvers: ClassVar[Mapping[str | None, str]] = {None: "regression:fit_ridge"}
    has_pinned_weights = False  # Set by `load_pretrained`, if it can always get these same ones.
    priors: Tensor | None  # (P, features) weights of the run that it starts from.
    filters: Tensor

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__(settings, outputs)
        filters = torch.tensor(DERIVATIVES, dtype=torch.float32).unsqueeze(1)
        self.register_buffer("filters", filters, persistent=False)
        self.fine_tunes = settings.fine_tune
        self.widths = self.feature_widths() * len(self.columns)
        self.whiten = Standardize(sum(self.widths))
        self.reset_head(outputs)

    def reset_head(self, outputs: int) -> None:
        self.head, self.priors = head_layers(sum(self.widths), outputs), None

    def extract(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2) / 255
        return fused_features(self.trunk, pixels, self.normalise(images), self.filters)

    def feature_widths(self) -> list[int]:
        """The width of each block of features that `extract` joins, shallowest first."""
        width = self.measure_width()
        if is_vit(self.trunk):
            return block_widths(self.trunk)
        return [STATISTICS_WIDTH, width - STATISTICS_WIDTH]

    def phases(self) -> list[Phase]:
        head = Phase("head", 1, RIDGE, lr=0, weight_decay=0)
        return [head, self.fine_tuning()] if self.fine_tunes else [head]

    def fit_head(self, data: HeadData) -> tuple[dict[str, Tensor], Floats]:
        from foveal.train.models.ridge.fit import fit_head  # Scoring does without SciPy.

        solver = self.head_solvers.get(data.loss, self.head_solvers[None])
        priors = None if self.priors is None else self.priors.double().numpy()
        return fit_head(data, self.widths, priors, resolve_name(f"{__package__}.{solver}"))

    def weights(self) -> dict[str, Tensor]:
        """Without the backbone's, while those are pinned and unchanged."""
        if self.has_pinned_weights and self.backbone_is_pretrained:
            return {k: v for k, v in self.state_dict().items() if not k.startswith("trunk.")}
        return self.state_dict()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.head = layers_for(weights)
        has_trunk = any(name.startswith("trunk.") for name in weights)
        if has_trunk or self.backbone != self.default_backbone:
            self.backbone_is_pretrained = False
            self.load_state_dict(weights)
            return
        if not self.backbone_is_pretrained:
            self.load_pretrained()
            if not self.has_pinned_weights:
                warn(
                    f"${FOLDER_VARIABLE} holds other weights for {self.backbone} than this head "
                    "was fitted on, so its scores may be wrong. Remove that file, or replace it."
                )
        self.load_state_dict({**self.trunk.state_dict(prefix="trunk."), **weights})

    def load_for_new_scale(self, weights: dict[str, Tensor]) -> None:
        """The earlier head becomes a prior, which ridge follows as far as the ratings agree."""
        head = self.head
        self.load_weights(weights)
        self.head, self.priors = head, weights["head.0.weight"] / weights["whiten.std"]
