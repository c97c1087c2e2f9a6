import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import cut_tree, ward
from skimage import data
from timm.models import VisionTransformer

from foveal.runtime.devices import CPU, has_fast_int8
from foveal.tools import Scorer
from foveal.train.models.ridge.features import DERIVATIVES, STATISTICS_WIDTH, fused_features
from foveal.train.models.siglip.merging import cluster
from foveal.train.models.siglip.transformer import Transformer


def small_pair(side):
    """A narrow transformer, and timm's with the same random weights."""
    torch.manual_seed(0)
    shape = {"embed_dim": 128, "num_heads": 2, "num_classes": 0, "class_token": False}
    timms = VisionTransformer(side, **shape, global_pool="map", act_layer="gelu_tanh")
    own = Transformer(side, 128)
    own.load_state_dict(timms.state_dict())
    return own.requires_grad_(False), timms.requires_grad_(False)


def test_it_is_timms_network_down_to_the_order_of_its_weights():
    (own, timms), images = small_pair(64), torch.rand(2, 3, 64, 64)
    filters = torch.tensor(DERIVATIVES).float()[:, None]
    expected = fused_features(timms, images, images, filters)[:, STATISTICS_WIDTH:]
    assert torch.allclose(own(images), expected, atol=1e-5)
    assert list(own.state_dict()) == list(timms.state_dict())  # A resumed optimizer relies on it.


def test_a_weight_counts_as_that_many_points_in_scipys_clustering():
    torch.manual_seed(0)
    points, weights = torch.randn(40, 8), torch.randint(1, 6, [40])
    groups = cluster(points, weights.float(), 9).repeat_interleave(weights).numpy()
    expected = cut_tree(ward(points.repeat_interleave(weights, 0).numpy()), 9)[:, 0]
    assert np.array_equal(groups[:, None] == groups, expected[:, None] == expected)


def test_merging_loses_nothing_where_patches_repeat():
    model, _ = small_pair(128)
    model.pos_embed.zero_()
    colours = torch.randn(2, 3, 5)[..., torch.tensor([0] * 40 + [1] * 15 + [2, 3, 4] * 3)]
    images = colours.view(2, 3, 8, 8).repeat_interleave(16, 2).repeat_interleave(16, 3)
    for block in model.blocks:  # So that attention matters.
        block.attn["proj"].weight *= 10
    expected, counts = model(images), []
    model.merges = True
    model.norm.register_forward_hook(lambda _, inputs, tokens: counts.append(tokens.shape[1]))
    assert torch.allclose(model(images), expected, atol=1e-4) and counts == [14, 14]


@pytest.mark.slow
@pytest.mark.skipif(not has_fast_int8(CPU), reason="this CPU has no int8 kernels")
def test_the_built_in_model_merges_stays_near_fp32_and_ignores_its_batch():
    photos = [data.astronaut(), data.chelsea(), data.coffee(), np.zeros((99, 99), np.uint8)]
    torch.set_num_threads(torch.get_num_threads())  # As a host program may. MKL then shares more.
    scorer = Scorer.load(device="cpu")
    merged = [each.score for each in scorer(photos)]
    exact = [each.score for each in Scorer.load(device="cpu", precision="fp32")(photos)]
    assert np.abs(np.subtract(merged, exact)).mean() < 0.2
    assert [scorer(photo)[0].score for photo in photos] == pytest.approx(merged, abs=1e-4)
