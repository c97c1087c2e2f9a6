import re
from dataclasses import replace

import numpy as np
import pytest

from foveal.shards.labels import Scale
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.evaluation.predictions import predict
from foveal.train.evaluation.statistics import evaluate
from tests.samples import picture
from tests.tools.preview.test_gallery import preview

pytestmark = pytest.mark.slow

PROBE = """() => {
  const all = query => [...document.querySelectorAll(query)];
  return {
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    drawn: all("img").map(image => image.naturalWidth > 0 && image.src.startsWith("data:")),
    headings: all("h2, h3").map(heading => heading.textContent),
    views: all(".views img").map(image => image.alt),
    tile: all(".views img")[0].width,
    points: all("circle").map(point => [point.cx.baseVal.value, point.cy.baseVal.value]),
    text: document.body.innerText,
    scripts: all("script").length,
  };
}"""


def test_a_page_of_shards_and_a_run_fits_a_phone_and_a_desktop(store, trained, tmp_path, visit):
    words = "--shards", store.folder, "--run", trained("dinov2"), "--count=2"
    preview(*words, "--out", tmp_path / "page.html")
    for width in 340, 1400:
        page = visit(tmp_path / "page.html", width).evaluate(PROBE)
        assert page["overflow"] == 0
        assert page["drawn"] == [True] * (3 * 4 + 2 * 2)
        assert page["headings"][:4] == ["Best", "Worst", "Largest errors", "Views"]
        assert page["views"] == ["photo", "resized"] * 2
        assert page["tile"] >= min(220, 0.4 * width) and "warped to a square" in page["text"]
        assert len(page["points"]) == 4
        assert all(0 < place < 100 for point in page["points"] for place in point)
        assert np.ptp(page["points"], axis=0)[0] > 80
    result = evaluate(predict(trained("dinov2"), store, ["test"], "cpu"))
    for figure in result["rmse"], result["constant"]["rmse"]:
        assert f"{figure:.3f}" in page["text"]


def test_a_run_on_another_scale_gets_only_correlations(store, trained, tmp_path):
    run = Checkpoint.load(trained("dinov2"))
    task = replace(run.card.task, scale=Scale("score", (0, 25, 50, 75, 100)))
    replace(run, card=replace(run.card, task=task)).save(tmp_path / "other.pt")
    preview("--shards", store.folder, "--run", tmp_path / "other.pt", "--out", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert re.findall("<dt>(.*)</dt>", page) == ["LCC", "SRCC"]
    assert "predicts scores from 0 to 100" in page and '<polyline points=""' in page


def test_photo_files_show_every_view(tmp_path):
    picture(3).save(tmp_path / "small.jpg")
    preview(tmp_path / "small.jpg", "--out", tmp_path / "page.html")
    assert len(set(re.findall('<img .* alt="(.*)"', (tmp_path / "page.html").read_text()))) == 11


def test_a_run_ranks_photo_files_and_shows_its_inputs_and_names_as_text(trained, tmp_path, visit):
    name = '"><script>x<!-- {{7*7}} ' + "long" * 30 + ".jpg"
    for file, number in (name, 0), ("copy.png", 0), ("other.jpg", 1):
        picture(number).save(tmp_path / file)
    words = tmp_path, "--run", trained("single-column"), "--out", tmp_path / "page.html"
    preview(*words, "--count=1")
    assert str(tmp_path.parent) not in (tmp_path / "page.html").read_text()
    page = visit(tmp_path / "page.html", 340).evaluate(PROBE)
    assert (page["headings"], page["scripts"], page["overflow"]) == (["Views", name], 2, 0)
    assert page["text"].count(name) == 2 and "Compare 2" in page["text"]
    assert set(page["views"]) == {"photo", *Checkpoint.load(trained("single-column")).card.views}
