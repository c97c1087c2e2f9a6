import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings as hypothesis_settings
from matplotlib.figure import Figure

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.process import own_process
from foveal.shards import open_shards
from foveal.train.runs.launch import train
from foveal.train.settings import Settings
from tests.samples import SPLITS, rated_folder
from tests.sharing import SharedFolders

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50
)
hypothesis_settings.load_profile("seeded")
# Cached features would hide the work that tests look for, and stay in the user's own cache.
os.environ["FOVEAL_FEATURES_GB"] = "0"
own_process()  # As commands and workers do. Tests of a host program start a process of their own.


@pytest.fixture(autouse=True)
def restore_torch_threads():
    """Worker code changes the thread count of torch, which changes how later runs round."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Turns the cache of features on, in a folder of the test's own."""
    monkeypatch.delenv("FOVEAL_FEATURES_GB")
    monkeypatch.setenv("FOVEAL_CACHE", str(folder := tmp_path / "cache"))
    return folder


@pytest.fixture(scope="module", autouse=True)
def unrendered_figures():
    """Rendering curves.png is most of a small training's time. test_curves.py checks it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda _, file, **__: file.write(b"unrendered"))
        yield


@pytest.fixture(scope="session")
def reference_data():
    """Real photos, votes and reference maps, which may not be redistributed with the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"no reference data at {folder}")
    return folder


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    folders = SharedFolders(tmp_path_factory)
    yield folders
    assert not folders.changed(), "A test changed shared files. It must work on a copy."


@pytest.fixture(scope="session")
def source(shared):
    folder = shared.get("rated", lambda out: rated_folder(out / "photos", 20, splits=SPLITS))
    return DatasetSpec("folder", folder / "photos")


@pytest.fixture(scope="session")
def built_shards(shared, source):
    return shared.get("shards", lambda out: build_shards(source, out, compute=Compute("cpu")))


@pytest.fixture(scope="session")
def store(built_shards, tmp_path_factory):
    """Every view of `source`, in two shards. Tests that change it take `store_copy`.

    Each process has its own, because training caches features in it.
    """
    return open_shards(shutil.copytree(built_shards, tmp_path_factory.mktemp("built") / "shards"))


@pytest.fixture
def store_copy(store, tmp_path):
    return open_shards(shutil.copytree(store.folder, tmp_path / "shards"))


@pytest.fixture(scope="session")
def trained(shared, store):
    """Gives the folder of a model that has taken a few steps, training it on first use."""

    def folder_of(model):
        settings = Settings(model, batch_size=4, max_steps=3 if model in ("ffven", "dinov2") else 1)
        if model.endswith("-column"):
            settings = replace(settings, backbone="alexnet")
        return shared.get(model, lambda out: train(store, settings, out, device="cpu"))

    return folder_of
