import numpy as np
import pytest
import torch
from safetensors import safe_open

from foveal.runtime.devices import CPU
from foveal.runtime.errors import FovealError
from foveal.runtime.weights import weights_file
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.evaluation.predictions import predict
from foveal.train.evaluation.statistics import evaluate
from foveal.train.models import MODELS, get_model, model_class
from foveal.train.models.inputs import model_input
from foveal.train.settings import Settings

IMAGES = torch.randint(
    256, (2, 224, 224, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


def make(name, outputs=10, **options):
    settings = Settings(name, **options)
    return model_class(settings)(settings, outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_model_trains_saves_and_evaluates(trained, store, name):
    folder = trained(name)
    assert {"best.pt", "last.pt", "run.json", "curves.png", "tensorboard"} <= {
        p.name for p in folder.iterdir()
    }
    predictions = predict(folder, store, ["test"], "cpu")
    np.testing.assert_allclose(predictions.probabilities.sum(axis=1), 1, atol=1e-5)
    assert predictions.outcomes.predicted.std() > 0
    result = evaluate(predictions)
    assert result["n"] == 4 and 0 <= result["accuracy"] <= 1
    assert (result["emd"] is None) == get_model(name).is_classifier


@pytest.mark.slow
def test_ffven_starts_from_imagenet_and_moves(trained):
    with safe_open(weights_file("vgg16.tv_in1k"), "pt") as file:
        imagenet = file.get_tensor("features.0.weight")
    moved = (
        (Checkpoint.load(trained("ffven")).weights["trunk.features.0.weight"] - imagenet)
        .abs()
        .max()
    )
    assert 0 < moved < 0.01


@pytest.mark.slow
def test_a_triple_takes_its_frozen_blocks_from_the_double_and_the_single(trained):
    folder = trained("triple-column")
    single, double, triple = (
        Checkpoint.load(run).model(CPU).trunks
        for run in (folder / "single-column", folder / "double-column", folder)
    )
    for trunk, parent in zip(triple, double + single, strict=True):
        assert trunk.blocks[2][0].weight.equal(parent.blocks[2][0].weight)
        assert 0 < (trunk.blocks[3][0].weight - parent.blocks[3][0].weight).abs().max() < 2e-5


def test_ffven_has_the_papers_convolutions_and_a_small_head():
    model = make("ffven")
    assert sum(p.numel() for p in model.trunk.parameters()) == 14_714_688
    assert sum(p.numel() for p in model.head.parameters()) == (768 + 1) * 2 + (768 * 49 + 1) * 10


@pytest.mark.slow
@pytest.mark.parametrize(("tap", "channels"), [(1, 64), (2, 128), (3, 256), (4, 512)])
def test_each_tap_is_fused_at_the_scale_of_the_deep_features(tap, channels):
    model = make("ffven", tap=tap)
    model.load_pretrained()
    branches = model.encode(0, IMAGES[:1])[0].detach().split([channels * 49, 512 * 49])
    assert [float(branch.std()) for branch in branches] == pytest.approx([1, 1], abs=0.01)


def test_vgg19_is_the_column_models_default_with_nine_dense_layers():
    model = make("triple-column", 2)
    convolutions = [
        sum(isinstance(m, torch.nn.Conv2d) for m in block) for block in model.trunks[2].blocks
    ]
    assert convolutions == [2, 2, 4, 4, 4]
    assert sum(isinstance(layer, torch.nn.Linear) for layer in model.head) == 9


def test_a_model_starts_at_the_distribution_that_it_is_given():
    model, wanted = make("vgg16", 3), torch.tensor([0.1, 0.7, 0.2])
    model.init_output_layer(wanted)
    torch.testing.assert_close(model.predict([[torch.randn(1, 512 * 49)]])[0], wanted)


def test_weights_carry_over_to_another_scale():
    earlier, later = make("vgg16", 3), make("vgg16", 5)
    later.load_for_new_scale(earlier.state_dict())
    torch.testing.assert_close(later.head.weight[::2], earlier.head.weight)
    assert later.trunk.features[0].weight.equal(earlier.trunk.features[0].weight)


@pytest.mark.parametrize(
    "backbone",
    ["resnet18.a1_in1k", "timm/convnext_atto", "vit_tiny_patch16_384", "lambda_resnet26t"],
)
def test_dinov2_takes_other_timm_backbones_and_views(backbone):
    model = make("dinov2", backbone=backbone, views=("enhanced", "spectral"))
    model.to_device(CPU)
    assert model.columns == (("enhanced",), ("spectral",))
    assert model([model.encode(column, IMAGES) for column in range(2)]).shape == (2, 10)


def test_all_that_a_vit_fine_tunes_gets_a_gradient_which_other_ranks_would_wait_for():
    model = make("dinov2", backbone="beit3_base_patch16_224")
    model.encode(0, IMAGES).sum().backward()
    layers = model.phases()[-1].unfrozen
    assert all(weights.grad is not None for layer in layers for weights in layer.parameters())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ff-ven", {}, "did you mean ffven"),
        ("ffven", {"backbone": "vgg19"}, "takes no --backbone"),
        ("vgg16", {"tap": 2}, "These do: ffven, sdff"),
        ("single-column", {"backbone": "resnet50"}, "Unknown backbone"),
        ("dinov2", {"backbone": "nothing"}, "no pretrained backbone"),
        ("dinov2", {"backbone": "resnet18.nothing"}, "no pretrained backbone"),
        ("dinov2", {"backbone": "halonet26t"}, r"^[^\n]*does not work at 224 px[^\n]*$"),
        ("dinov2", {"backbone": "hf-hub:someone/else"}, "not the name of timm weights"),
    ],
)
def test_a_wrong_choice_is_refused(name, options, message):
    with pytest.raises(FovealError, match=message):
        make(name, **options)


def test_an_input_can_be_a_map_or_a_view_weighted_by_one():
    views = {
        "resized": np.full((1, 2, 3), 200, np.uint8),
        "spectral": np.array([[255, 51]], np.uint8),
    }
    assert model_input("spectral", views.get).tolist() == [[[255] * 3, [51] * 3]]
    assert model_input("resized*spectral", views.get).tolist() == [[[200] * 3, [40] * 3]]
