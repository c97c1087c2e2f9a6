import hashlib

import pytest
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

from foveal.runtime.weights import PINS, Origin, WeightsUnavailable, weights_digest, weights_file
from foveal.train.models.dinov2 import Dinov2
from foveal.train.settings import Settings

RESNET = "resnet50.tv_in1k"
PIN = PINS[f"timm/{RESNET}"]


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, with the hub out of reach."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delenv("FOVEAL_WEIGHTS", raising=False)
    return tmp_path


@pytest.mark.slow
def test_default_weights_are_the_pinned_bytes():
    assert sha256(weights_file(RESNET)) == weights_digest(RESNET) == PIN.sha256


@pytest.mark.parametrize("blob", [PIN.sha256, "f" * 64])
def test_another_cached_revision_serves_only_with_the_pinned_bytes(cache, blob):
    repository = cache / f"models--timm--{RESNET}"
    file = repository / "snapshots" / ("a" * 40) / "model.safetensors"
    for folder in file.parent, repository / "refs", repository / "blobs":
        folder.mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    (repository / "blobs" / blob).touch()
    file.symlink_to(repository / "blobs" / blob)
    if blob == PIN.sha256:
        assert weights_file(RESNET) == file
    else:
        with pytest.raises(WeightsUnavailable, match=PIN.revision):
            weights_file(RESNET)


def test_the_digest_needs_no_download_and_follows_a_supplied_file(cache, monkeypatch):
    assert weights_digest(RESNET) == PIN.sha256
    monkeypatch.setenv("FOVEAL_WEIGHTS", str(cache))
    save_file({"weight": torch.zeros(1)}, file := cache / f"{RESNET}.safetensors")
    assert weights_digest(RESNET) == sha256(file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "repository", "file"),
    [
        ("fastvit_mci0.apple_mclip", "apple/mobileclip_s0_timm", "pytorch_model.bin"),
        ("vit_tiny_patch16_224.augreg_in21k", None, "model.safetensors"),  # Has custom_load.
    ],
)
def test_a_backbone_loads_from_where_timm_keeps_it(cache, monkeypatch, backbone, repository, file):
    repository = repository or f"timm/{backbone}"
    weights = timm.create_model(backbone).state_dict()
    path = cache / ("b" * 40) / file
    path.parent.mkdir()
    (torch.save if path.suffix == ".bin" else save_file)(weights, path)

    def download(*asked, revision):
        if asked != (repository, file):
            raise EntryNotFoundError("404")
        return str(path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    model = Dinov2(Settings("dinov2", backbone=backbone), 5)
    assert model.load_pretrained() == [Origin(backbone, repository, "b" * 40, sha256(path))]
    assert all(tensor.equal(weights[name]) for name, tensor in model.trunk.state_dict().items())
