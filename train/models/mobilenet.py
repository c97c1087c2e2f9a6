"""MobileNetV4-small with a ridge head: the network of the built-in model `fast`.

timm takes seconds to import, so the layers are written out here, with their batch norms folded in.
"""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn.utils.fusion import fuse_conv_bn_weights

from foveal.runtime.weights import IMAGENET_MEAN, IMAGENET_STD, Origin, find_weights
from foveal.train.models.ridge.features import STATISTICS_WIDTH, image_statistics
from foveal.train.models.ridge.model import RidgeModel
from foveal.train.settings import Settings

MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k"
# For each block: the sizes of its two depthwise kernels, or 0 for none, and its inner width.
THIRD_STAGE = (5, 5, 192), (0, 3, 192), (0, 3, 192), (0, 3, 192), (0, 3, 192), (3, 0, 384)
FOURTH_STAGE = (3, 3, 576), (5, 5, 512), (0, 5, 512), (0, 5, 384), (0, 3, 512), (0, 3, 512)
STAGE_WIDTHS, EMBEDDING_WIDTH = (32, 64, 96, 128, 960), 1280


class Conv(nn.Conv2d):
    """Uses oneDNN on a CPU. For small batches, torch would choose a slower kernel."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_cpu and torch.backends.mkldnn.is_available() and not is_exporting():
            geometry: Any = self.padding, self.stride, self.dilation, self.groups
            return torch.mkldnn_convolution(maps, self.weight, self.bias, *geometry)
        return super().forward(maps)


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    return Conv(inputs, outputs, size, stride, size // 2, groups=groups)


def _rectified(*convs: nn.Module) -> list[nn.Module]:
    return [layer for conv in convs for layer in (conv, nn.ReLU(inplace=True))]


class Bottleneck(nn.Sequential):
    """An inverted bottleneck. One that changes the width also halves the size."""

    def __init__(self, inputs: int, outputs: int, first: int, middle: int, inner: int) -> None:
        stride = 1 if inputs == outputs else 2
        super().__init__(
            *([_conv(inputs, inputs, first, groups=inputs)] if first else []),
            *_rectified(_conv(inputs, inner)),
            *(_rectified(_conv(inner, inner, middle, stride, groups=inner)) if middle else []),
            _conv(inner, outputs),
        )
        self.is_residual = stride == 1

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps) if self.is_residual else super().forward(maps)


def _stage(inputs: int, outputs: int, blocks: tuple[tuple[int, int, int], ...]) -> nn.Module:
    rest = (Bottleneck(outputs, outputs, *block) for block in blocks[1:])
    return nn.Sequential(Bottleneck(inputs, outputs, *blocks[0]), *rest)


class Trunk(nn.Module):
    """(N, 3, S, S) normalized images -> each stage's means and maxima, then the embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.Sequential(
            nn.Sequential(*_rectified(_conv(3, 32, 3, 2), _conv(32, 32, 3, 2), _conv(32, 32))),
            nn.Sequential(*_rectified(_conv(32, 96, 3, 2), _conv(96, 64))),
            _stage(64, 96, THIRD_STAGE),
            _stage(96, 128, FOURTH_STAGE),
            nn.Sequential(*_rectified(_conv(128, 960))),
        )
        self.embed = nn.Sequential(*_rectified(_conv(960, EMBEDDING_WIDTH)))

    def forward(self, maps: Tensor) -> Tensor:
        pooled = []
        for stage in self.stages:
            maps = stage(maps)
            mean = maps.mean((2, 3))
            # A small fault, such as a watermark, hardly moves a mean.
            pooled += [mean, maps.amax((2, 3))]
        return torch.cat([*pooled, self.embed(mean[..., None, None]).flatten(1)], dim=1)


class Mobilenet(RidgeModel):
    """Starts from ImageNet's weights. `--init fast` gives it the distilled ones."""

    default_backbone = MOBILENET
    options: ClassVar[tuple[str, ...]] = ("views", "fine_tune")
    allows_bfloat16 = False  # It would shift `fast`'s scores by up to 0.17.

    @classmethod
    def backbone_for(cls, settings: Settings) -> str:
        return MOBILENET

    def backbone_config(self) -> Any:
        return SimpleNamespace(mean=IMAGENET_MEAN, std=IMAGENET_STD)

    def create_trunk(self, **options: Any) -> Any:
        return Trunk()

    def load_pretrained(self) -> list[Origin]:
        import timm

        weights = find_weights(MOBILENET)
        with self._explain_errors(f"cannot load {weights.file}"):
            source = timm.create_model(MOBILENET, checkpoint_path=weights.file)
        layers = _layers(self.trunk, nn.Conv2d), _layers(source, nn.Conv2d)
        for ours, conv, norm in zip(*layers, _layers(source, nn.BatchNorm2d), strict=True):
            moments = norm.running_mean, norm.running_var, norm.eps
            weight, bias = fuse_conv_bn_weights(conv.weight, None, *moments, norm.weight, norm.bias)
            ours.load_state_dict({"weight": weight, "bias": bias})
        return [weights.origin()]

    def extract(self, images: Tensor) -> Tensor:
        statistics = image_statistics(images.permute(0, 3, 1, 2) / 255, self.filters)
        return torch.cat([statistics, self.trunk(self.normalise(images))], dim=1)

    def feature_widths(self) -> list[int]:
        return [STATISTICS_WIDTH, *(2 * width for width in STAGE_WIDTHS), EMBEDDING_WIDTH]


def _layers(network: nn.Module, kind: type) -> list[Any]:
    return [layer for layer in network.modules() if isinstance(layer, kind)]
