import os
import subprocess
import sys
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from foveal.runtime.devices import CPU, has_fast_int8
from foveal.train.models.siglip.int8 import Int8Linear, quantize
from tests.train.models.test_transformer import small_pair

pytestmark = pytest.mark.skipif(not has_fast_int8(CPU), reason="this CPU has no int8 kernels")


def relative_error(gelu):
    """For tokens that have an outlying channel, as a transformer's do."""
    torch.manual_seed(0)
    layer, tokens = nn.Linear(256, 64).requires_grad_(False), torch.randn(2, 49, 256)
    tokens[..., 7] *= 30
    layer.weight[:, 7] /= 30
    expected = functional.gelu(layer(tokens), approximate="tanh") if gelu else layer(tokens)
    return float((Int8Linear(layer, gelu=gelu)(tokens) - expected).norm() / expected.norm())


@pytest.mark.parametrize("gelu", [False, True])
def test_a_layer_stays_close_to_fp32(gelu):
    assert 0 < relative_error(gelu) < 0.07


def test_a_photo_does_not_depend_on_its_batch_and_zeros_give_the_bias():
    linear = nn.Linear(32, 16)
    layer, photo = Int8Linear(linear), torch.randn(1, 5, 32)
    first, _, zeros = layer(torch.cat([photo, 1000 * photo, 0 * photo]))
    assert torch.equal(first, layer(photo)[0]) and torch.allclose(zeros, linear.bias)


@pytest.fixture
def vit():
    return small_pair(32)[0]


def test_a_network_stays_close_to_fp32(vit, capsys):
    images = torch.randn(2, 3, 32, 32)
    expected = vit(images)
    assert quantize(vit) and not capsys.readouterr().err
    assert 0 < (vit(images) - expected).norm() / expected.norm() < 0.05


@pytest.mark.parametrize(
    "fault", ["missing", "packing raises late", "raises", "scaled", "not a number", "no gelu"]
)
def test_operators_that_fail_leave_the_whole_network_in_fp32(vit, monkeypatch, capsys, fault):
    relative_error(gelu=False)  # The CPU's levels are cached, and must come from sound operators.
    pack, multiply = torch.ops.onednn.qlinear_prepack, torch.ops.onednn.qlinear_pointwise
    calls = count()

    def faulty_pack(*arguments):
        if fault == "packing raises late" and next(calls) == 5:
            raise RuntimeError("could not create a primitive")
        return pack(*arguments)

    def faulty_multiply(*arguments):
        if fault == "raises":
            return multiply(*arguments[1:])
        if fault == "no gelu":
            return multiply(*arguments[:-3], "none", (), "")
        return multiply(*arguments) * {"scaled": 1.2, "not a number": torch.nan}.get(fault, 1)

    operators = {"qlinear_prepack": faulty_pack, "qlinear_pointwise": faulty_multiply}
    monkeypatch.setattr(
        torch.ops, "onednn", SimpleNamespace(**({} if fault == "missing" else operators))
    )
    images = torch.randn(2, 3, 32, 32)
    expected = vit(images)
    assert not quantize(vit) and "int8 fails" in capsys.readouterr().err
    assert torch.equal(vit(images), expected)


@pytest.mark.slow
def test_a_cpu_with_only_avx2_gets_fewer_levels_and_no_bfloat16():
    script = (
        "from foveal.runtime.devices import CPU, has_fast_bfloat16 as has;"
        "from foveal.train.models.siglip.int8 import input_levels as levels;"
        "print(levels(), has(CPU))"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["95", "False"]
