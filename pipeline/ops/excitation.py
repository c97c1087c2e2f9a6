"""Excitation backprop through ResNet50 (Zhang et al., 2016), in forward operations only.

The top class's signal is passed back through the network. Each unit shares what it holds among its
inputs, in proportion to how much each of them excited it, so the signal's total stays 1.
"""

from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.runtime.devices import CPU, has_fast_bfloat16
from foveal.runtime.transfers import fetch, send
from foveal.runtime.weights import IMAGENET_MEAN, IMAGENET_STD

BLOCK_COUNTS = {"layer1": 3, "layer2": 4, "layer3": 6, "layer4": 3}
BATCH_NORM_EPSILON = 1e-5
# A floor for divisors. Added to them instead, it would be dropped by the ONNX optimizer as zero.
EPSILON = 1e-10
# For earlier layers, bfloat16's error nears the tolerance, which is 0.03 of the map's peak.
BFLOAT16_LAYERS = ("layer3", "layer4")
# bfloat16 moves the gap between two logits by about 0.02, and a new top class is a whole new map.
NEAR_TIE = 0.2


class Convolution(nn.Module):
    """A convolution and its batch norm."""

    weight: Tensor
    bias: Tensor
    excitatory: Tensor
    is_exact = True  # False throughout a network that uses bfloat16.

    def __init__(self, state: Mapping[str, Tensor], conv: str, norm: str, stride: int = 1) -> None:
        super().__init__()
        weight = state[f"{conv}.weight"].float()
        gain, shift, mean, variance = (
            state[f"{norm}.{name}"].float()
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain / (variance + BATCH_NORM_EPSILON).sqrt()
        self.register_buffer("weight", weight * gain.view(-1, 1, 1, 1))
        self.register_buffer("bias", shift - mean * gain)
        # From the unfolded weights: the signal passes batch norm unchanged.
        self.register_buffer("excitatory", weight.clamp(min=0))
        self.stride, self.padding = stride, weight.shape[-1] // 2
        self._packed: dict[tuple[int, bool], Tensor] = {}

    def forward(self, inputs: Tensor, relu: bool = False) -> Tensor:
        return self._convolve(inputs, self.weight, self.bias, relu=relu)

    def backpropagate(self, signal: Tensor, inputs: Tensor) -> Tensor:
        """Share each output's signal among the inputs that excited it."""
        share = signal / self._convolve(inputs, self.excitatory).clamp(min=EPSILON)
        return inputs * self._convolve(share, self.excitatory, transposed=True)

    def _convolve(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        transposed: bool = False,
        relu: bool = False,
    ) -> Tensor:
        stride, padding, dilation = [self.stride] * 2, [self.padding] * 2, [1, 1]
        output_padding = [self.stride - 1 if transposed else 0] * 2
        arguments = inputs, weight, bias, stride, padding, dilation, transposed, output_padding, 1
        is_onednn = not self.is_exact and weight.is_cpu and has_fast_bfloat16(CPU)
        if torch.compiler.is_exporting():
            outputs = torch.convolution(*arguments)
        elif is_onednn and not any(output_padding):
            # This spares rearranging the weights in each call, and a pass for ReLU. The exact
            # network would round differently, which would change the views that a repair writes.
            onednn, geometry = torch.ops.mkldnn, (padding, stride, dilation, 1)
            if (key := (id(weight), transposed)) not in self._packed:
                plain = weight.transpose(0, 1).flip(2, 3).contiguous() if transposed else weight
                packed = onednn._reorder_convolution_weight(plain, *geometry, inputs.shape)
                self._packed[key] = packed
            fused: tuple[str, list[float], str] = "relu" if relu else "none", [], ""
            return onednn._convolution_pointwise(inputs, self._packed[key], bias, *geometry, *fused)
        else:
            # cuDNN's flags are arguments here. Left alone, a GPU would run fp32 in TF32, and
            # torch's own flags are the host program's: once set, they cannot be put back.
            outputs = torch._convolution(
                *arguments,
                benchmark=False,
                deterministic=True,
                cudnn_enabled=True,
                allow_tf32=not self.is_exact,  # It is more precise than bfloat16.
            )
        return outputs.relu_() if relu else outputs


class Activations(NamedTuple):
    """A block's tensors from the forward pass, which the backward pass needs."""

    inputs: Tensor
    first: Tensor
    second: Tensor
    branch: Tensor
    shortcut: Tensor


class Bottleneck(nn.Module):
    """One residual block of ResNet50."""

    def __init__(self, state: Mapping[str, Tensor], name: str, stride: int) -> None:
        super().__init__()
        self.first = Convolution(state, f"{name}.conv1", f"{name}.bn1")
        self.second = Convolution(state, f"{name}.conv2", f"{name}.bn2", stride)
        self.third = Convolution(state, f"{name}.conv3", f"{name}.bn3")
        self.projection = None
        if f"{name}.downsample.0.weight" in state:
            self.projection = Convolution(
                state, f"{name}.downsample.0", f"{name}.downsample.1", stride
            )

    def forward(self, inputs: Tensor, saves: bool = True) -> tuple[Tensor, Activations]:
        inputs = inputs.to(self.first.weight.dtype)
        first = self.first(inputs, relu=True)
        second = self.second(first, relu=True)
        branch = self.third(second)
        shortcut = self.projection(inputs) if self.projection else inputs
        total = branch + shortcut if saves else branch.add_(shortcut)
        return total.relu_(), Activations(inputs, first, second, branch, shortcut)

    def backpropagate(self, signal: Tensor, saved: Activations) -> Tensor:
        share = signal / (saved.branch + saved.shortcut).clamp(min=EPSILON)
        to_branch = self.third.backpropagate(share * saved.branch, saved.second)
        to_branch = self.second.backpropagate(to_branch, saved.first)
        to_branch = self.first.backpropagate(to_branch, saved.inputs)
        to_shortcut = share * saved.shortcut
        if self.projection:
            to_shortcut = self.projection.backpropagate(to_shortcut, saved.inputs)
        return to_branch + to_shortcut


class ForwardPass(NamedTuple):
    """The result of classifying a batch, with what the backward pass needs."""

    logits: Tensor
    features: Tensor
    activations: list[Activations]  # Of the blocks above the layer.


class Excitation(nn.Module):
    """ResNet50, from a state dict with torchvision's names."""

    mean: Tensor
    std: Tensor
    class_weights: Tensor
    class_biases: Tensor

    def __init__(
        self, state: Mapping[str, Tensor], layer: str, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.stem = Convolution(state, "conv1", "bn1", stride=2)
        self.below, self.above = nn.ModuleList(), nn.ModuleList()
        for name, count in BLOCK_COUNTS.items():
            for index in range(count):
                stride = 2 if index == 0 and name != "layer1" else 1
                blocks = self.below if name <= layer else self.above
                blocks.append(Bottleneck(state, f"{name}.{index}", stride))
        # Rounding in the stem and the first block causes half of the error, so they stay fp32.
        self.below[1:].to(dtype)
        self.above.to(dtype)
        for module in self.modules():
            if isinstance(module, Convolution):
                module.is_exact = dtype != torch.bfloat16
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_STD))
        self.register_buffer("class_weights", state["fc.weight"].float())
        self.register_buffer("class_biases", state["fc.bias"].float())

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(N, S, S, 3) uint8 -> the (N, h, w) signal at the layer's output, and logits."""
        forward = self.classify(images)
        return self.excite(forward, forward.logits.argmax(dim=1)), forward.logits

    def classify(self, images: Tensor) -> ForwardPass:
        """Run (N, S, S, 3) uint8 images forward through the network."""
        features = ((images.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        features = functional.max_pool2d(self.stem(features, relu=True), 3, stride=2, padding=1)
        for block in self.below:
            features, _ = block(features, saves=False)
        activations = []
        for block in self.above:
            features, saved = block(features)
            activations.append(saved)
        pooled = features.float().mean(dim=(2, 3))
        logits = functional.linear(pooled, self.class_weights, self.class_biases)
        return ForwardPass(logits, features, activations)

    def excite(self, forward: ForwardPass, classes: Tensor) -> Tensor:
        """Pass the signal of (N,) classes back to the layer, and return its (N, h, w) maps."""
        # Pooling and the classifier in one: each unit's part in exciting the class.
        signal = forward.features * self.class_weights[classes].clamp(min=0)[..., None, None]
        signal = signal / signal.sum(dim=(1, 2, 3), keepdim=True).clamp(min=EPSILON)
        for block, saved in reversed(list(zip(self.above, forward.activations, strict=True))):
            signal = cast(Bottleneck, block).backpropagate(signal.to(forward.features.dtype), saved)
        return signal.float().sum(dim=1)


class InterestMaps:
    """Runs in bfloat16 where that is fast and close enough, and settles near-ties in fp32."""

    def __init__(self, state: Mapping[str, Tensor], layer: str, device: torch.device) -> None:
        def network(dtype: torch.dtype) -> Excitation:
            model = Excitation(state, layer, dtype)
            return model.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.exact = network(torch.float32)
        rounding_is_safe = layer in BFLOAT16_LAYERS and has_fast_bfloat16(device)
        self.fast = network(torch.bfloat16) if rounding_is_safe else None

    def __call__(self, images: Tensor) -> Tensor:
        """(N, S, S, 3) uint8 -> (N, h, w) float32."""
        if self.fast is None:
            return self.exact(images)[0]
        forward = self.fast.classify(images)
        top_two = forward.logits.topk(2)
        classes, (best, second) = top_two.indices[:, 0], top_two.values.unbind(dim=1)
        (is_near_tie,) = fetch([best - second < NEAR_TIE])
        if is_near_tie.any():
            tied_rows = send(is_near_tie.nonzero()[0], images.device)
            classes[tied_rows] = self.exact.classify(images[tied_rows]).logits.argmax(dim=1)
        return self.fast.excite(forward, classes)
