"""The base class of a model with a timm backbone, and a head on its standardized features."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from foveal.runtime.devices import backend_of
from foveal.runtime.errors import FovealError
from foveal.runtime.weights import Origin, check_weights_name, find_weights
from foveal.train.models.base import Columns, Model, Phase
from foveal.train.models.normalize import Normalize
from foveal.train.settings import Settings

SHARE_FINE_TUNED = 1 / 3


class Standardize(nn.Module):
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


def timm_config(backbone: str) -> Any:
    """timm's configuration of a pretrained backbone. It needs no download."""
    import timm  # It takes seconds, and the other models do without it.

    name = backbone.removeprefix("timm/")
    check_weights_name(name)
    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        config = None
    if config is None or not config.hf_hub_id:
        raise FovealError(
            f"timm has no pretrained backbone {name!r} on the Hugging Face hub. "
            "Choose another --backbone."
        )
    return config


def full_name(backbone: str) -> str:
    """The name with its tag, since timm may change which tag is the default."""
    config = timm_config(backbone)
    return f"{config.architecture}.{config.tag}" if config.tag else config.architecture


class TimmModel(Model):
    """One timm backbone, shared by every view, and a head that a subclass adds."""

    columns: Columns = (("resized",),)
    options: ClassVar[tuple[str, ...]] = ("backbone", "views")
    whiten: Standardize

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__(settings, outputs)
        self.config = self.backbone_config()
        self.normalise = Normalize(self.config.mean, self.config.std)
        with self._explain_errors(f"does not work at {self.input_size} px"):
            self.trunk = self.create_trunk()

    def backbone_config(self) -> Any:
        return timm_config(self.backbone)

    def measure_width(self) -> int:
        """The number of features of one image, by running the backbone."""
        with self._explain_errors(f"does not work at {self.input_size} px"), torch.no_grad():
            _, width = self.encode(0, torch.zeros(1, self.input_size, self.input_size, 3)).shape
        return width

    @classmethod
    def resolve(cls, settings: Settings) -> Settings:
        views = tuple(view for (view,) in cls.columns_for(settings))
        return replace(super().resolve(settings), views=views)

    @classmethod
    def backbone_for(cls, settings: Settings) -> str:
        return full_name(super().backbone_for(settings))

    @contextmanager
    def _explain_errors(self, problem: str) -> Iterator[None]:
        """Turn any error into one line that says that the backbone has this `problem`."""
        try:
            yield
        except Exception as error:  # Each of timm's architectures fails in its own way.
            reason = str(error).strip().partition("\n")[0].rstrip(".:") or type(error).__name__
            raise FovealError(
                f"The backbone {self.backbone} {problem} ({reason}). Choose another --backbone."
            ) from error

    def create_trunk(self, **options: Any) -> Any:
        import timm

        if self.config.fixed_input_size:
            options["img_size"] = self.input_size
        return timm.create_model(self.backbone, num_classes=0, **options).eval()

    def load_pretrained(self) -> list[Origin]:
        # As in timm, a pickled file is the second choice after the safetensors one.
        file = self.config.hf_hub_filename or "pytorch_model.bin"
        safetensors = file.replace("pytorch_model.bin", "model.bin").replace(".bin", ".safetensors")
        weights = find_weights(self.backbone, self.config.hf_hub_id, (safetensors, file))
        with self._explain_errors(f"cannot load {weights.file} at {self.input_size} px"):
            # `custom_load` describes the authors' own file, and not the one on the hub.
            source: dict[str, Any] = {"custom_load": False}
            if weights.file.suffix == ".safetensors":
                source["file"] = str(weights.file)
            else:  # Older versions of timm would run any code in it.
                source["state_dict"] = torch.load(weights.file, "cpu", weights_only=True)
            self.trunk = self.create_trunk(pretrained=True, pretrained_cfg_overlay=source)
        return [weights.origin()]

    def fine_tuning(self, unused: Iterable[nn.Module] = ()) -> Phase:
        """The phase that trains the backbone's last third, less any `unused` modules."""
        layers = [layer for layer in self.trunk.modules() if list(layer.parameters(recurse=False))]
        skipped = {layer for module in unused for layer in module.modules()}
        last = [
            layer
            for layer in layers[-round(len(layers) * SHARE_FINE_TUNED) :]
            if layer not in skipped
        ]
        return Phase(
            "fine-tune", 3, "adamw", lr=1e-5, weight_decay=0.05, unfrozen=last, anneals=True
        )

    def encode(self, column: int, images: Tensor) -> Tensor:
        # On a GPU, the fused kernels for attention give other gradients each time.
        is_training_on_gpu = backend_of(images.device).is_accelerator and torch.is_grad_enabled()
        with sdpa_kernel(SDPBackend.MATH) if is_training_on_gpu else nullcontext():
            return self.extract(images)

    @abstractmethod
    def extract(self, images: Tensor) -> Tensor:
        """Run the backbone: (N, H, W, 3) uint8 -> (N, features)."""

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.head(self.whiten(torch.cat(list(features), dim=1)))
