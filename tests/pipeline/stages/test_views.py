"""Every stage against its reference, both as a CPU runs it and as a GPU does."""

import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy import ndimage

from foveal.pipeline.ops.adaptive_filter import adaptive_filter, spread_interest
from foveal.pipeline.ops.excitation import Excitation, InterestMaps
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages import interest
from foveal.pipeline.stages.base import run_stages
from foveal.pipeline.stages.batch import Batch
from foveal.pipeline.stages.config import Stages
from foveal.runtime.devices import CPU
from foveal.runtime.errors import FovealError
from foveal.runtime.weights import weights_file
from tests.pipeline.ops import torchray_reference
from tests.samples import DEVICES, gap, picture

SIZES = [(800, 533), (333, 500), (224, 224), (120, 90), (800, 161), (448, 672), (1, 1)]
IMAGES = [picture(number, size) for number, size in enumerate(SIZES)]
GEOMETRY = ["resize", "pad", "center-crop", "random-crops"]
SALIENCY = ["spectral", "fine-grained"]


def views_of(images, names, device=CPU, use_canvas=False, **settings):
    photos = [Photo(np.array(image)) for image in images]
    views = run_stages(Stages.configure(settings).among(names), Batch(photos, device, use_canvas))
    return {view: tensor.cpu().numpy() for view, tensor in views.items()}


def lanczos(image, size=(224, 224)):
    return image.resize(size, Image.Resampling.LANCZOS)


@pytest.fixture(scope="module")
def on_cpu():
    return views_of(IMAGES, GEOMETRY + SALIENCY)


@pytest.mark.parametrize("row", range(len(IMAGES)))
def test_views_are_what_pillow_and_opencv_give(on_cpu, row):
    image, views = IMAGES[row], {view: arrays[row] for view, arrays in on_cpu.items()}
    np.testing.assert_array_equal(views["resized"], lanczos(image))
    side = max(image.size)
    left, top = (image.width - side + 1) // 2, (image.height - side + 1) // 2
    np.testing.assert_array_equal(
        views["padded"], lanczos(image.crop((left, top, left + side, top + side)))
    )

    large = lanczos(image, [round(n * max(1, 224 / min(image.size))) for n in image.size])
    left, top = (large.width - 224) // 2, (large.height - 224) // 2
    np.testing.assert_array_equal(views["center"], large.crop((left, top, left + 224, top + 224)))
    for number, box in enumerate(views["boxes"].tolist()):
        np.testing.assert_array_equal(views[f"crop{number}"], large.crop(box))

    for view, name in ("spectral", "SpectralResidual"), ("finegrained", "FineGrained"):
        detector = getattr(cv2.saliency, f"StaticSaliency{name}_create")()
        saliency = np.nan_to_num(detector.computeSaliency(np.array(image)[..., ::-1].copy())[1])
        assert gap(views[view], lanczos(Image.fromarray(np.uint8(saliency * 255)))).mean() <= 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_canvas_of_mixed_sizes_gives_the_same_views_without_opencv(on_cpu, device, monkeypatch):
    monkeypatch.delattr(cv2, "saliency")
    for view, arrays in views_of(IMAGES, GEOMETRY + SALIENCY, device, use_canvas=True).items():
        assert (arrays.shape, arrays.dtype) == (on_cpu[view].shape, on_cpu[view].dtype)
        if view in ("spectral", "finegrained"):
            assert gap(arrays, on_cpu[view]).mean(axis=(1, 2)).max() < 0.1
        else:
            np.testing.assert_array_equal(arrays, on_cpu[view], err_msg=view)


def test_the_wrong_opencv_wheel_is_explained(monkeypatch):
    monkeypatch.delattr(cv2, "saliency")
    stage = Stages.configure().later["spectral"]
    stage.check_ready(use_canvas=True)
    with pytest.raises(FovealError, match="another OpenCV wheel"):
        stage.check_ready(use_canvas=False)


def test_crops_depend_on_the_photo_and_the_seed_alone(on_cpu):
    alone = views_of(IMAGES[:1], ["random-crops"])["boxes"][0]
    last = views_of(IMAGES[::-1], ["random-crops"])["boxes"][-1]
    reseeded = views_of(IMAGES[:1], ["random-crops"], **{"random-crops": {"seed": 1}})["boxes"][0]
    assert alone.tolist() == last.tolist() == on_cpu["boxes"][0].tolist() != reseeded.tolist()


@pytest.fixture(scope="module")
def resnet():
    return load_file(weights_file("resnet50.tv_in1k"))


def error_of_peak(maps, expected):
    return (
        gap(maps.cpu(), expected).max(axis=(1, 2)) / np.max(np.asarray(expected), axis=(1, 2))
    ).max()


@pytest.fixture(params=["committed", "reference_data"])
def torchray(request):
    """Images and TorchRay's maps of them. Every clone has the committed ones."""
    if request.param == "committed":
        return torchray_reference.images(), np.load(torchray_reference.PATH)
    reference = np.load(request.getfixturevalue("reference_data") / "excitation/torchray.npz")
    return torch.from_numpy(reference["pixels"]), reference


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", torchray_reference.LAYERS)
def test_interest_maps_match_torchray(torchray, resnet, layer, device):
    images, reference = torchray
    exact, logits = Excitation(resnet, layer)(images)
    assert logits.argmax(dim=1).tolist() == reference["top_class"].tolist()
    assert error_of_peak(exact, reference[layer]) < 0.002
    maps = InterestMaps(resnet, layer, device)(images.to(device))
    assert error_of_peak(maps, reference[layer]) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_interest_is_conserved_and_a_near_tie_is_settled_in_fp32(
    resnet, on_cpu, device, monkeypatch
):
    images = torch.from_numpy(on_cpu["resized"][:2])
    _, logits = Excitation(resnet, "layer3")(images)
    (first, second), (_, runner_up) = logits[0].topk(2)
    winners = []
    for lead in 0.001, -0.001:  # Far too little for bfloat16, which would pick one class twice.
        tied = resnet | {"fc.bias": resnet["fc.bias"].clone()}
        tied["fc.bias"][runner_up] += first - second - lead
        exact = Excitation(tied, "layer3")(images)[0]
        with monkeypatch.context() as patch:  # Only here, so that it runs on kernels that exist.
            patch.setattr("foveal.pipeline.ops.excitation.has_fast_bfloat16", lambda _: True)
            maps = InterestMaps(tied, "layer3", device)
        assert error_of_peak(maps(images.to(device)), exact) < 0.03
        winners.append(exact)
    assert error_of_peak(*winners) > 0.06
    np.testing.assert_allclose(exact.sum(dim=(1, 2)), 1, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_the_filter_matches_the_reference(reference_data, device):
    reference = np.load(reference_data / "excitation/torchray.npz")
    inputs = (torch.from_numpy(reference[name]).to(device) for name in ("pixels", "layer3"))
    errors = gap(
        adaptive_filter(*inputs, 8, 2).cpu(),
        np.load(reference_data / "excitation/enhanced.npz")["enhanced"],
    )
    assert errors.max() <= 1 and errors.mean() < 0.01


@pytest.mark.parametrize("neighbours", [4, 8])
def test_the_filter_matches_its_equations_pixel_by_pixel(neighbours):
    rng = np.random.default_rng(0)
    pixels, raw = (
        rng.integers(256, size=(20, 20, 3), dtype=np.uint8),
        torch.tensor(rng.random((1, 5, 5), np.float32)),
    )
    interest = spread_interest(raw, 20)[0, 0].numpy()
    threshold, expected = interest.mean(), pixels.astype(float)
    laplace = ndimage.generate_binary_structure(2, neighbours // 4).astype(float)
    laplace[1, 1] = -neighbours
    for y, x in np.argwhere(np.pad(np.ones((12, 12)), 4)):
        window, excess = (
            pixels[y - 4 : y + 5, x - 4 : x + 5].T.astype(float),
            interest[y, x] - threshold,
        )
        if excess >= 0:
            detail = (window[:, 3:6, 3:6] * laplace).sum(axis=(1, 2))
            expected[y, x] += -excess / (1 - threshold) * detail + 30 * excess
        else:
            expected[y, x] = ndimage.gaussian_filter(
                window, -excess / threshold, radius=4, axes=(1, 2)
            )[:, 4, 4]
    filtered = adaptive_filter(torch.from_numpy(pixels)[None], raw, neighbours, brightness=30)[0]
    assert gap(filtered, expected.clip(0, 255)).max() < 0.51


def test_each_network_is_built_once_whatever_the_threads_and_turns(monkeypatch, tmp_path):
    built = []

    def network(weights, layer, device):
        built.append(layer)
        time.sleep(0.02)
        return lambda images: images

    save_file({}, tmp_path / "resnet50.empty.safetensors")
    monkeypatch.setenv("FOVEAL_WEIGHTS", str(tmp_path))
    monkeypatch.setattr("foveal.pipeline.ops.excitation.InterestMaps", network)
    stages = [interest.Interest(layer, weights="resnet50.empty") for layer in interest.LAYERS]
    batch = Batch([], CPU, False, {"resized": torch.zeros(1, 1)})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stage: stage(batch), stages * 4))
    assert sorted(built) == list(interest.LAYERS)


def test_a_constant_interest_map_changes_nothing(on_cpu):
    images = torch.from_numpy(on_cpu["resized"][:1])
    assert adaptive_filter(images, torch.full((1, 14, 14), 1 / 196), 8, 2).equal(images)
