import json
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from foveal.runtime.errors import FovealError
from foveal.tools import Scorer, export
from tests.samples import picture

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    assert export.export(trained("ffven"), path) < 0.02
    return path


def test_the_manuals_lines_of_pillow_give_the_scorers_scores(exported, trained, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/scoring.md").read_text()
    (snippet,) = [
        code for code in re.findall(r"```python\n(.*?)```", manual, re.S) if "onnx" in code
    ]
    monkeypatch.chdir(exported.parent)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    picture(0, (1500, 1001)).save("a.jpg", exif=sideways)
    picture(1, (300, 400)).convert("L").save("b.jpg")
    namespace = {}
    exec(snippet, namespace)
    expected = [score.score for score in Scorer.load(trained("ffven"))(["a.jpg", "b.jpg"])]
    assert namespace["scores"] == pytest.approx(expected, abs=min(0.02, np.ptp(expected) / 10))


def test_the_graph_takes_any_batch_and_carries_its_recipe_but_no_paths(exported):
    session = onnxruntime.InferenceSession(exported)
    images = np.array([picture(number, (224, 224)) for number in range(5)])
    together, alone = (session.run(None, {"resized": batch})[0] for batch in (images, images[4:]))
    assert together.dtype == np.float32
    np.testing.assert_allclose(together[4:], alone, atol=1e-4)
    recipe = json.loads(session.get_modelmeta().custom_metadata_map["recipe"])
    assert recipe["interest"]["layer"] == "layer3"
    assert sys.prefix.encode() not in exported.read_bytes()


def test_dinov2_exports_too(trained, tmp_path):
    assert export.export(trained("dinov2"), tmp_path / "model.onnx") < 0.02


def test_a_model_that_needs_the_whole_photo_is_refused(trained, tmp_path):
    with pytest.raises(FovealError, match="reads padded, center"):
        export.export(trained("single-column"), tmp_path / "model.onnx")


def test_a_graph_that_fails_its_check_is_not_written(exported, trained, tmp_path, monkeypatch):
    other_graph = Mock(model_proto=onnx.load(exported))
    monkeypatch.setattr("torch.onnx.export", Mock(return_value=other_graph))
    with pytest.raises(FovealError, match="was not written"):
        export.export(trained("dinov2"), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
