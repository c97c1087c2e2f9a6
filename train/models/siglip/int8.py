"""Runs a vision transformer's linear layers in int8 on a CPU, through torch's oneDNN operators.

Nothing is calibrated. Each photo's activations set their own scales, so a score does not depend
on its batch.
"""

from functools import cache, reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.runtime.terminal import warn
from foveal.train.models.siglip.transformer import Linear, Transformer

ROTATED_TOGETHER = 16  # Channels. More cost time, and gain little.
TEST_TOKENS = 16
MAX_TEST_ERROR = 0.1  # Relative to fp32. Rounding gives a few hundredths.


def quantize(vit: Transformer) -> bool:
    """Replace the large linear layers.

    The operators are private to torch, and may change. If they fail, it replaces no layer, warns
    and returns False.
    """
    places: list[tuple[nn.Module, str]] = [(vit.get_submodule("attn_pool"), "kv")]
    for block in vit.blocks:
        attention, mlp = block.get_submodule("attn"), block.get_submodule("mlp")
        places += (attention, "qkv"), (attention, "proj"), (mlp, "fc1"), (mlp, "fc2")
    try:
        # The host program may have turned autocast on.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            layers = _convert([(getattr(parent, name), name == "fc1") for parent, name in places])
    except Exception as error:  # noqa: BLE001  A changed operator can fail in any way.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        warn(f"Scoring more slowly, since int8 fails in torch {torch.__version__} ({reason}).")
        return False
    for (parent, name), layer in zip(places, layers, strict=True):
        setattr(parent, name, layer)
        if layer.gelu:
            parent.act = nn.Identity()
    return True


def _convert(linears: list[tuple[nn.Linear, bool]]) -> list["Int8Linear"]:
    """Convert layers, each with or without GELU, and test one of each kind against fp32."""
    layers = [Int8Linear(linear, gelu=gelu) for linear, gelu in linears]
    # oneDNN picks a kernel for each shape and activation.
    kinds = {
        (linear.weight.shape, gelu): (linear, layer)
        for (linear, gelu), layer in zip(linears, layers, strict=True)
    }
    generator = torch.Generator().manual_seed(0)
    for linear, layer in kinds.values():
        tokens = torch.randn(1, TEST_TOKENS, linear.in_features, generator=generator)
        expected = linear(tokens)
        if layer.gelu:
            expected = functional.gelu(expected, approximate="tanh")
        if not (layer(tokens) - expected).norm() <= MAX_TEST_ERROR * expected.norm():  # Or NaN.
            raise ArithmeticError("its results are wrong")
    return layers


class Int8Linear(nn.Module):
    """A linear layer for (N, tokens, width) fp32 inputs, with GELU after it if `gelu` is set."""

    def __init__(self, layer: nn.Linear, *, gelu: bool = False, levels: int | None = None) -> None:
        super().__init__()
        self.gelu, self.levels = gelu, levels or input_levels()
        weight = _rotate(layer.weight.detach())
        scales = _peaks(weight) / 127
        weight = weight.div_(scales).round_().to(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(weight, None)
        self.bias, self.scales = layer.bias.detach().clone(), scales.flatten()
        self.zero_points = torch.zeros(len(scales), dtype=torch.int32)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = [self._one_photo(tokens) for tokens in inputs]
        return outputs[0][None] if len(outputs) == 1 else torch.stack(outputs)  # Stacking copies.

    def _one_photo(self, tokens: Tensor) -> Tensor:
        tokens = _rotate(tokens)
        scales = _peaks(tokens) / self.levels
        if self.gelu:  # oneDNN fuses GELU only if the tokens share one scale.
            scale = float(scales.max())
            return self._multiply(tokens.mul_(1 / scale), scale, self.bias)
        return self._multiply(tokens.mul_(1 / scales), 1, None).mul_(scales).add_(self.bias)

    def _multiply(self, tokens: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        # oneDNN is fast only for unsigned inputs. The half makes truncation round.
        # torch converts three times as fast by way of int16.
        unsigned = tokens.add_(self.levels + 0.5).to(torch.int16).to(torch.uint8)
        activation = ("gelu", (), "tanh") if self.gelu else ("none", (), "")
        weight = self.weight, self.scales, self.zero_points
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, scale, self.levels, *weight, bias, 1.0, 0, torch.float32, *activation
        )


@cache
def _hadamard() -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return reduce(torch.kron, [pair] * (ROTATED_TOGETHER.bit_length() - 1)) / ROTATED_TOGETHER**0.5


def _rotate(rows: Tensor) -> Tensor:
    """Spread each outlier over a group of channels, so that it does not set the scale for all.

    Inputs and weights are rotated alike, which leaves their product as it was.
    """
    return functional.linear(rows.reshape(-1, ROTATED_TOGETHER), _hadamard()).view(rows.shape)


def _peaks(rows: Tensor) -> Tensor:
    """Each row's largest magnitude, as (rows, 1). It is never zero."""
    return torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-12)


@cache
def input_levels() -> int:
    """How many levels an input has on each side of zero.

    Without VNNI instructions, pairs of products are added in 16 bits. That saturates often at 127
    levels. At 95 it is rare, and costs less accuracy than the 63 levels that would rule it out.
    """
    layer = Linear(ROTATED_TOGETHER, ROTATED_TOGETHER)
    # These rotate to rows of equal values, whose products are the largest that there can be.
    layer.weight.data.zero_()[:, 0], layer.bias.data[:] = 1, 0
    product = Int8Linear(layer, levels=127)(layer.weight.data[None])
    return 127 if torch.allclose(product, torch.ones(1), atol=1e-3) else 95
