"""Views of other sizes than 224 px."""

import numpy as np
import pytest
import torch
from PIL import Image

from foveal.pipeline.building.build import build_shards, run_stage
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages.base import run_stages
from foveal.pipeline.stages.batch import Batch
from foveal.pipeline.stages.config import Stages
from foveal.shards import open_shards
from tests.samples import gap, picture, rated_folder, times, touched

SIZED = ("resize", "pad", "center-crop", "random-crops", "spectral", "fine-grained")


@pytest.mark.parametrize("size", [112, 336])
def test_each_stage_makes_its_size_with_and_without_a_canvas(size):
    stages = Stages.configure({name: {"size": size} for name in SIZED}).among(SIZED)
    photos = [Photo(np.array(picture(n, shape))) for n, shape in enumerate([(400, 360), (90, 120)])]
    plain, canvas = (run_stages(stages, Batch(photos, torch.device("cpu"), use)) for use in (0, 1))
    for view in plain.keys() - {"boxes"}:
        assert plain[view].shape[:3] == (2, size, size), view
        assert gap(plain[view], canvas[view]).mean() < 1, view


def test_the_default_size_is_not_recorded_so_earlier_stores_stay_fresh():
    recipe = Stages.configure({name: {"size": "224"} for name in SIZED}).recipe
    assert not any("size" in recipe.parameters[name] for name in SIZED)


@pytest.mark.slow
def test_interest_and_enhance_follow_the_size_of_resized(tmp_path):
    photos, out = rated_folder(tmp_path / "photos", 2, (400, 300)), tmp_path / "out"
    build_shards(photos, out, views=["enhanced", "padded"])
    before = times(out)
    run_stage(out, "resize", {"resize": {"size": "256"}})
    assert {name.split("/")[0] for name in touched(before, out)} == {
        "resize",
        "interest",
        "enhance",
    }

    store = open_shards(out)
    assert store.manifest.recipe.view("enhanced").shape == (256, 256, 3)
    for sample in store.samples(["resized", "interest", "enhanced", "padded"]):
        with Image.open(photos.root / sample["id"]) as original:
            expected = original.resize((256, 256), Image.Resampling.LANCZOS)
        np.testing.assert_array_equal(sample["resized"], expected)
        assert sample["interest"].shape == (16, 16) and sample["padded"].shape == (224, 224, 3)
        assert 0 < gap(sample["enhanced"], expected).mean() < 20
