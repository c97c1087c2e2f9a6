"""A data set of its own, on another scale than `store`, and a model that trains in no time."""

import json
import shutil

import pytest
from click.testing import CliRunner
from torch import nn

from foveal.pipeline.building.build import build_shards
from foveal.pipeline.datasets import DatasetSpec
from foveal.train.cli import main
from foveal.train.models import MODELS
from foveal.train.models.base import Model, Phase
from tests.scenery import landscape


class Colour(Model):
    columns = (("resized",),)
    default_backbone = "none"

    def __init__(self, settings, outputs):
        super().__init__(settings, outputs)
        self.head = nn.Linear(3, outputs)

    def load_pretrained(self):
        return []

    def phases(self):
        return [Phase("head", epochs=1, optimizer="adamw", lr=0.3, weight_decay=0)]

    def encode(self, column, images):
        return images[:, ::16, ::16].float().mean(dim=(1, 2)) / 64 - 1


class ColourClassifier(Colour):
    is_classifier = True


@pytest.fixture(scope="package")
def toy_models():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODELS, "colour", Colour)
        patch.setitem(MODELS, "colour-classifier", ColourClassifier)
        yield


@pytest.fixture(scope="package")
def scenes(source, tmp_path_factory):
    """60 photos with votes from 1 to 7, the lighter the higher. 25 test, and 5 validate."""
    root = tmp_path_factory.mktemp("scenes")
    (root / "photos/set").mkdir(parents=True)
    lines = ["photo,split," + ",".join(f"vote_{n}" for n in range(1, 8))]
    for n in range(60):
        level = n * 5 % 6
        photo = landscape(n, (160, 120)).point(lambda value, level=level: value * (level + 3) // 8)
        photo.save(root / f"photos/set/{n}.jpg")
        votes = [0] * level + [5 + n % 7, 1 + n] + [0] * (5 - level)
        split = "test" if n < 25 else "val" if n < 30 else "train"
        lines.append(f"set/{n}.jpg,{split},{','.join(map(str, votes))}")
    shutil.copy(source.root / "0.jpg", root / "photos/set/59.jpg")  # It trains in both sets.
    (root / "photos/votes.csv").write_text("\n".join(lines))
    return build_shards(DatasetSpec("folder", root / "photos"), root / "shards", views=["resized"])


def invoke(store, *words, ok=True):
    words = [*map(str, words), "--shards", str(store.folder), "--device=cpu"]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.stderr
    return result


def json_of(store, *words):
    return json.loads(invoke(store, *words, "--json").stdout)
