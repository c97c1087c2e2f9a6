import html
import json
import os
import re
import shutil
import subprocess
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

PROBE = """<iframe src="page.html{anchor}" width="{width}" height="800" style="border: 0"></iframe>
<pre></pre>
<script>onload = () => {{
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  document.querySelector("pre").textContent = JSON.stringify({{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    drawn: all("img").map(image => image.naturalWidth > 0 && image.src.startsWith("data:")),
    headings: all("h2, h3").map(heading => heading.textContent),
    views: all(".views img").map(image => image.alt),
    points: all("circle").map(point => [point.cx.baseVal.value, point.cy.baseVal.value]),
    text: page.body.innerText,
    bright: all(".ranked .card").map(card => frames[0].getComputedStyle(card).opacity == 1),
    scripts: all("script").length,
  }});
}}</script>"""


def in_chromium(folder, width, anchor=""):
    """What page.html looks like in a window of this width."""
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    (folder / "probe.html").write_text(PROBE.format(width=width, anchor=anchor))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--allow-file-access-from-files", f"--user-data-dir={folder / 'profile'}", "--dump-dom"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    done = subprocess.run(
        [chromium, *flags, folder / "probe.html"], capture_output=True, text=True, timeout=120
    )
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", done.stdout)[1]))


def test_a_page_of_shards_and_a_run_fits_a_phone_and_a_desktop(store, trained, tmp_path):
    words = "--shards", store.folder, "--run", trained("dinov2"), "--count=2"
    preview(*words, "--out", tmp_path / "page.html")
    for width in 340, 1400:
        page = in_chromium(tmp_path, width)
        assert page["overflow"] == 0
        assert page["drawn"] == [True] * (3 * 4 + 2 * 2)
        assert page["headings"][:4] == ["Best", "Worst", "Largest errors", "Views"]
        assert page["views"] == ["photo", "resized"] * 2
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


def test_a_run_ranks_photo_files_and_shows_its_inputs_and_names_as_text(trained, tmp_path):
    name = '"><script>x<!-- {{7*7}} ' + "long" * 30 + ".jpg"
    for file, number in (name, 0), ("copy.png", 0), ("other.jpg", 1):
        picture(number).save(tmp_path / file)
    words = tmp_path, "--run", trained("single-column"), "--out", tmp_path / "page.html"
    preview(*words, "--count=1")
    assert str(tmp_path.parent) not in (tmp_path / "page.html").read_text()
    page = in_chromium(tmp_path, 340)
    assert (page["headings"], page["scripts"], page["overflow"]) == (["Views", name], 0, 0)
    assert page["text"].count(name) == 2 and "best of 2" in page["text"]
    assert set(page["views"]) == {"photo", *Checkpoint.load(trained("single-column")).card.views}


def test_picking_a_threshold_dims_the_photos_that_it_drops(tmp_path):
    for name in "abcd":
        picture(0, (64, 48)).save(tmp_path / f"{name}.jpg")
    (tmp_path / "scores.csv").write_text("path,score\na.jpg,5\nb.jpg,4\nc.jpg,3.9\nd.jpg,1\n")
    preview(tmp_path / "scores.csv", "--out", tmp_path / "page.html")
    assert in_chromium(tmp_path, 1400, "#cut-1")["bright"] == [True, True, False, False]
