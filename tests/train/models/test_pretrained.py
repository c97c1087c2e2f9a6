import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save, save_file

from foveal.runtime.errors import FovealError
from foveal.runtime.weights import (
    PINS,
    Origin,
    Part,
    Pin,
    WeightsUnavailable,
    find_weights,
    weights_digest,
    weights_file,
)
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


TOWERS = {"a.x": torch.ones(9000), "b.x": torch.arange(99.0), "b.y": -torch.ones(2, 3)}
TOWERS["c.x"] = torch.ones(9000)
TOWERS_PIN = Pin(
    "c" * 40,
    hashlib.sha256(save(TOWERS)).hexdigest(),
    1,
    Part("b", "1971589152620a135fbe8a324ded501a832b4409bf0323a65a1a629b4fcabb66"),
)


@pytest.fixture
def hub(cache, monkeypatch):
    """Serves ranges of `content` as the repository own/towers, and counts the bytes `sent`."""

    class Ranges(BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = server.content[first : last + 1]
            server.sent += len(body)
            self.send_response(206 if server.sent < server.quota else 403)
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(("127.0.0.1", 0), Ranges)
    server.content, server.sent, server.quota = save(TOWERS), 0, 10**6
    url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/{{revision}}/{{filename}}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("foveal.runtime.weights.CHUNK_BYTES", 100)
    monkeypatch.setitem(PINS, "own/towers", TOWERS_PIN)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    with server:
        yield server
        server.shutdown()


def test_only_a_part_downloads_once_and_counts_as_the_whole(hub, cache, monkeypatch):
    weights = find_weights("towers", "own/towers")
    tensors, sent = load_file(weights.file), hub.sent
    assert tensors.keys() == {"b.x", "b.y"} and all(t.equal(TOWERS[k]) for k, t in tensors.items())
    assert weights.origin() == Origin("towers", "own/towers", *TOWERS_PIN[:2])
    assert find_weights("towers", "own/towers") == weights and hub.sent == sent < 1000

    monkeypatch.setenv("FOVEAL_WEIGHTS", str(cache))
    weights.file.rename(cache / "towers.safetensors")
    assert find_weights("towers", "own/towers").origin().sha256 == TOWERS_PIN.sha256


@pytest.mark.parametrize("fault", ["damaged", "Could not download"])
def test_a_failed_download_leaves_nothing_and_the_next_one_works(hub, cache, fault):
    if fault == "damaged":
        hub.content = save(TOWERS | {"b.y": torch.ones(2, 3)})
    else:
        hub.quota = 500
    with pytest.raises(FovealError, match=fault):
        find_weights("towers", "own/towers")
    (lock,) = (file for file in cache.rglob("*") if file.is_file())
    (killed := lock.with_name(".killed.foveal-partial")).touch()
    hub.content, hub.quota = save(TOWERS), 10**6
    assert load_file(find_weights("towers", "own/towers").file)["b.y"].equal(TOWERS["b.y"])
    assert not killed.exists()


def test_a_whole_file_in_the_cache_saves_the_download(hub, cache):
    file = cache / "models--own--towers/snapshots" / TOWERS_PIN.revision / "model.safetensors"
    file.parent.mkdir(parents=True)
    file.write_bytes(hub.content)
    assert find_weights("towers", "own/towers").file == file and not hub.sent
