import json

import pytest
from PIL import Image

from foveal.shards import open_shards
from foveal.tools.bench import _figures
from foveal.tools.bench.timing import Timing
from foveal.train.evaluation import predict
from tests.samples import run


@pytest.mark.slow
def test_the_demo_learns_its_synthetic_votes_and_says_what_they_are(tmp_path):
    assert "synthetic" in run("foveal", "demo", "--out", tmp_path).stdout
    unseen = predict(tmp_path / "run", open_shards(tmp_path / "shards"), ["test"])
    assert unseen.outcomes.metrics()["srcc"] > 0.6
    assert Image.open(tmp_path / "views.png").width > 11 * 224


@pytest.mark.slow
def test_the_bench_runs_a_job_what_it_needs_and_its_baseline():
    result = json.loads(
        run(
            "foveal", "bench", "--jobs=train-ffven,status", "--photos=2", "--whole", "--json"
        ).stdout
    )
    training = result["jobs"]["train-ffven"]
    assert training["ratio"] == pytest.approx(
        training["baseline"]["seconds"] / training["foveal"]["seconds"]
    )
    assert min(training[side]["bytes_written"] for side in ("foveal", "baseline")) > 4 * 15_000_000
    assert result["jobs"]["status"]["baseline"] is None


def test_a_shorter_run_separates_start_up_from_the_rate():
    figures = _figures([Timing(30, 0, 0), Timing(15, 0, 0)], [2000, 500])
    assert (figures["photos_per_second"], figures["start_up_seconds"]) == (100, 10)
