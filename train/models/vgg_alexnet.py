"""The convolutional parts of VGG and AlexNet, block by block."""

from itertools import pairwise

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import AlexNet, vgg

from foveal.runtime.devices import runs_triton
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.weights import Origin, find_weights
from foveal.train.models.normalize import Normalize
from foveal.train.settings import Settings

VGG_LAYOUTS = {"vgg19": "E", "vgg16": "D"}
BACKBONES = (*VGG_LAYOUTS, "alexnet")


class Trunk(nn.Module):
    """Five blocks: VGG's end at each pooling, and AlexNet's are its five convolutions."""

    def __init__(self, name: str) -> None:
        super().__init__()
        check_choice("backbone", name, BACKBONES)
        self.name = name
        self.normalise = Normalize()
        if self.is_vgg:
            self.features = vgg.make_layers(vgg.cfgs[VGG_LAYOUTS[name]])
            ends = [n + 1 for n, m in enumerate(self.features) if isinstance(m, nn.MaxPool2d)]
        else:
            with torch.device("meta"):  # Its classifier is slow to initialize, and unused.
                features = AlexNet().features
            self.features = features.to_empty(device=torch.get_default_device()).apply(he_init)
            ends = [3, 6, 8, 10, 13]
        self.blocks = [self.features[start:end] for start, end in pairwise([0, *ends])]
        self.widths = [
            [layer.out_channels for layer in block if isinstance(layer, nn.Conv2d)][-1]
            for block in self.blocks
        ]

    @property
    def is_vgg(self) -> bool:
        return self.name in VGG_LAYOUTS

    def load_pretrained(self) -> list[Origin]:
        if not self.is_vgg:
            return []
        weights = find_weights(f"{self.name}.tv_in1k")
        with safe_open(weights.file, "pt") as file:
            names = self.features.state_dict()
            self.features.load_state_dict({n: file.get_tensor(f"features.{n}") for n in names})
        return [weights.origin()]

    def forward(self, images: Tensor) -> list[Tensor]:
        """The output of each block."""
        maps = [self.normalise(images)]
        is_vgg_in_bfloat16 = self.is_vgg and torch.is_autocast_enabled(images.device.type)
        fuses = is_vgg_in_bfloat16 and runs_triton(images.device)
        for block in self.blocks:
            maps.append(_fused(block, maps[-1]) if fuses else block(maps[-1]))
        return maps[1:]


def _fused(block: nn.Module, maps: Tensor) -> Tensor:
    """Run a VGG block with the fused Triton kernel for bias, ReLU and pooling."""
    from foveal.train.models.activation import activate

    convolutions = [layer for layer in block.children() if isinstance(layer, nn.Conv2d)]
    for layer in convolutions:
        assert layer.bias is not None
        maps = functional.conv2d(maps, layer.weight, padding=1)
        pool = 2 if layer is convolutions[-1] else 1
        if maps.shape[-1] % pool:  # Pooling drops an odd map's last row and column.
            maps = maps[..., :-1, :-1]
        maps = activate(maps, layer.bias, pool)
    return maps


def check_input_size(settings: Settings, smallest: int) -> None:
    if settings.input_size < smallest:
        raise FovealError(
            f"{settings.model} needs views of at least {smallest} px, and these have "
            f"{settings.input_size}. Build larger ones, or choose another --model."
        )


def he_init(layer: nn.Module) -> None:
    """Kaiming initialization, for `Module.apply`."""
    if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        nn.init.zeros_(layer.bias)


def standardize_each(features: Tensor) -> Tensor:
    """Each photo's features, flat, with mean 0 and variance 1.

    VGG's shallow features are some 13 times as large as its deep ones. Left so, they often make
    training collapse to a constant.
    """
    flat = features.flatten(1).float()
    return functional.layer_norm(flat, flat.shape[1:])
