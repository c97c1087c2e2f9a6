"""The base class of every model, and its training phases."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from foveal.runtime.devices import has_fast_bfloat16
from foveal.runtime.weights import Origin
from foveal.shards.labels import Floats, Labels
from foveal.train.settings import Settings

# For each column, the inputs that it takes. Training draws one of them; evaluation averages.
Columns = tuple[tuple[str, ...], ...]
Features = list[list[Tensor]]  # For each input of each column, (N, width).

CROPS = ("crop0", "crop1", "crop2")


@dataclass(frozen=True)
class Phase:
    """One part of a model's training, with its defaults. The user's options override them.

    Args:
        name: Shown in progress lines and stored with each epoch's results.
        epochs: Passes over the training photos.
        optimizer: "sgd" or "adamw".
        lr: The learning rate.
        weight_decay: The optimizer's weight decay.
        unfrozen: The modules that train besides the head. With none, features are cached.
        anneals: Whether the learning rate falls linearly to zero. If so, only the phase's last
            epoch can be the best one.
    """

    name: str
    epochs: int
    optimizer: str
    lr: float
    weight_decay: float
    unfrozen: Sequence[nn.Module] = ()
    anneals: bool = False


class FeatureRows(Protocol):
    """An (N, D) array that can be read in slices of rows."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> Any: ...


@dataclass(frozen=True)
class HeadData:
    """The training photos, for a head that is fitted in one step."""

    features: FeatureRows  # A row for each photo, then as many again for each augmented variant.
    labels: Labels
    targets: Floats  # (N, outputs) probabilities.
    seen: NDArray[np.bool_]  # The photos that the --init run trained on.
    is_classifier: bool = False
    loss: str | None = None


class Model(nn.Module, ABC):
    """Encodes one image for each column, and turns the joined features into logits.

    A subclass sets `columns`, creates `head`, whose last layer is linear, and implements `phases`
    and `encode`.

    Args:
        settings: The run's options, of which a model reads those in its `options`.
        outputs: The number of logits: one for each rating, or two for low and high.
    """

    columns: Columns
    default_backbone: ClassVar[str] = "none"
    options: ClassVar[tuple[str, ...]] = ()  # Among backbone, tap, views and fine_tune.
    is_classifier: ClassVar[bool] = False
    parents: ClassVar[tuple[str, ...]] = ()  # Models that are trained first, to start from.
    can_replay = False  # Whether a CUDA graph can hold a step, and pad its batch with zeros.
    allows_bfloat16: ClassVar[bool] = True
    # For a model that has `fit_head`: its solver for each --loss, and under None the default one.
    head_solvers: ClassVar[Mapping[str | None, str]] = {}
    head_modules: ClassVar[tuple[str, ...]] = ("head", "whiten")  # `encode` uses none of these.
    features_version: ClassVar[int] = 1  # Raise it when `encode` changes, to drop cached features.
    backbone_is_pretrained = False  # And unchanged, so that other runs can share its features.
    features_precision: str | None = None  # Set if it trains on features that a scorer computed.

    head: nn.Module

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__()
        self.backbone = self.backbone_for(settings)
        self.columns = self.columns_for(settings)
        self.input_size = settings.input_size
        chosen = {"backbone": self.backbone, "tap": str(settings.tap)}
        self.encoder_options = [value for name, value in chosen.items() if name in self.options]

    @classmethod
    def resolve(cls, settings: Settings) -> Settings:
        """`settings` with the backbone, and the tap or views if the model takes them, filled in."""
        return replace(settings, backbone=cls.backbone_for(settings))

    @classmethod
    def backbone_for(cls, settings: Settings) -> str:
        return settings.backbone or cls.default_backbone

    @classmethod
    def columns_for(cls, settings: Settings) -> Columns:
        """The model's own columns, unless --views gives one view to each."""
        return tuple((view,) for view in settings.views) if settings.views else cls.columns

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs of all columns, each once."""
        return list(dict.fromkeys(name for column in self.columns for name in column))

    @property
    def output_layer(self) -> nn.Linear:
        return [layer for layer in self.head.modules() if isinstance(layer, nn.Linear)][-1]

    def dropout_layers(self) -> list[nn.Dropout]:
        """The layers that --dropout sets: the model's own and its head's, but no backbone's."""
        layers = *self.children(), *self.head.modules()
        return [layer for layer in layers if isinstance(layer, nn.Dropout)]

    def load_pretrained(self) -> list[Origin]:
        """Load the backbone's pretrained weights, and return where they came from."""
        return []

    @abstractmethod
    def phases(self) -> list[Phase]:
        """The phases of training, in order."""

    @abstractmethod
    def encode(self, column: int, images: Tensor) -> Tensor:
        """The features of the column with this index: (N, H, W, 3) uint8 -> (N, features)."""

    def warm_start(self, parents: Sequence["Model"]) -> None:
        """Copy weights from the trained models that `parents` names, in that order."""

    def calibrate(self, batches: Iterable[Sequence[Tensor]]) -> None:
        """Fit any statistics to batches of training features, before a frozen first phase."""

    def fit_head(self, data: HeadData) -> tuple[dict[str, Tensor], Floats]:
        """Return the head's weights, and each photo's cross-validated probabilities."""
        raise NotImplementedError

    def reset_head(self, outputs: int) -> None:
        """Replace the head that `fit_head` fills in, to fit another on the same backbone."""
        raise NotImplementedError

    def replays(self, *, frozen: bool) -> bool:
        """Whether a CUDA graph can hold a step, which runs only the head if `frozen`."""
        return self.can_replay

    def quantize(self) -> bool:
        """Switch to int8 for scoring on a CPU, if this model can, and say whether it did."""
        return False

    def merge_tokens(self) -> bool:
        """After `quantize`, give up a little more accuracy for speed, if this model can."""
        return False

    def weights(self) -> dict[str, Tensor]:
        """What a checkpoint holds."""
        return self.state_dict()

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict(weights)

    def load_for_new_scale(self, weights: dict[str, Tensor]) -> None:
        """Load an earlier run's weights, interpolating its output layer to this run's ratings."""
        weights = dict(weights)
        layer = self.output_layer
        for name, parameter in self.named_parameters():
            if parameter is layer.weight or parameter is layer.bias:
                by_rating = weights[name].reshape(len(weights[name]), -1).T[None]
                stretched = functional.interpolate(
                    by_rating, len(parameter), mode="linear", align_corners=True
                )
                weights[name] = stretched[0].T.reshape(parameter.shape)
        self.load_state_dict(weights)

    def init_output_layer(self, distribution: Tensor) -> None:
        """Predict `distribution` for every photo, so that no steps are spent learning the mean."""
        with torch.no_grad():
            self.output_layer.weight.zero_()
            if self.output_layer.bias is not None:
                self.output_layer.bias.copy_(distribution.clamp(min=1e-4).log())

    def features(self, column: int, images: Tensor) -> Tensor:
        """`encode`, in bfloat16 where that is fast. The head and the loss stay in fp32."""
        device = images.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.uses_bfloat16(device)):
            return self.encode(column, images).float()

    @classmethod
    def uses_bfloat16(cls, device: torch.device) -> bool:
        return cls.allows_bfloat16 and has_fast_bfloat16(device)

    def encode_inputs(self, images: Mapping[str, Tensor], *, in_fp32: bool = False) -> Features:
        """The features of every input of every column. `images` holds each input's batch."""
        encode = self.encode if in_fp32 else self.features
        return [[encode(n, images[name]) for name in names] for n, names in enumerate(self.columns)]

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.head(torch.cat(list(features), dim=1))

    def predict(self, features: Sequence[Sequence[Tensor]]) -> Tensor:
        """Probabilities, averaged over every draw of one input for each column."""
        return torch.stack([self(draw).softmax(dim=1) for draw in product(*features)]).mean(dim=0)

    def to_device(self, device: torch.device) -> None:
        """Move to `device`, in channels-last layout and in eval mode."""
        self.to(device)
        for weights in self.parameters():
            if weights.ndim == 4:  # `to` would also try this on 3D convolutions, and fail.
                weights.data = weights.data.to(memory_format=torch.channels_last)
        # Also for training, so that no result depends on its batch. A step turns dropout on.
        self.eval()
