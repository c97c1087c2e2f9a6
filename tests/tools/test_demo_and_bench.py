import json
import tarfile
from dataclasses import replace

import pytest
from PIL import Image

from foveal.shards import open_shards
from foveal.tools.bench import baseline
from foveal.tools.bench.command import Bench
from foveal.tools.bench.jobs import JOBS
from foveal.tools.bench.timing import Timing
from foveal.train.evaluation.predictions import predict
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


@pytest.mark.parametrize(
    "line", ["Building: {photos:,}/2,000", "Scoring: {photos:,}", "a: {steps}/20"]
)
def test_progress_lines_separate_start_up_from_the_rate(line):
    lines = [(0, "Building 2 shards"), (1, line.format(photos=100, steps=1))]
    lines += [(10 + n, line.format(photos=100 * n, steps=n)) for n in range(2, 21)]
    timing = Timing(30, 0, 0, lines, 2000)
    figures = timing.figures(steady=True)
    assert (figures["photos_per_second"], figures["start_up_seconds"]) == pytest.approx((100, 10))
    assert Timing(20, 0, 0, lines[:3], 2000).figures(steady=True)["start_up_seconds"] is None
    extended = timing.figures(steady=False, photos=9000)  # Start-up counts once.
    assert (extended["seconds"], extended["photos_per_second"]) == pytest.approx((100, 90))


def test_every_baseline_is_a_jobs_and_a_job_runs_after_those_that_it_reads():
    assert baseline.JOBS.keys() == {job.baseline for job in JOBS.values()} - {None}
    assert JOBS["evaluate"].needs == ["build", "train-ffven"]
    assert JOBS["stage-pad"].needs == ["build-one-view"] and JOBS["build"].needs == []


def test_the_benchs_tars_hold_its_photos(tmp_path):
    folder, count = Bench(tmp_path, "cpu", False, 1, None, None).inputs("tars", 3)
    with tarfile.open(folder / "00000.tar") as tar:
        assert tar.getnames() == ["0.jpg", "1.jpg", "2.jpg"] and count == 3


def test_the_bench_repeats_no_photo(tmp_path, monkeypatch):
    monkeypatch.setattr("foveal.tools.synthetic.CAMERA_SIZE", (64, 48))
    folder, _ = Bench(tmp_path, "cpu", False, 1, None, None).inputs("camera", 30)
    assert len({Image.open(file).tobytes() for file in folder.glob("*.jpg")}) == 30
    assert Bench(tmp_path, "cpu", False, 1, None, folder).inputs("photos", 50)[1] == 30


def test_only_a_job_that_follows_another_finds_a_cache(tmp_path, monkeypatch):
    script = (
        "import os, pathlib as p; cache = p.Path(os.environ['FOVEAL_CACHE']); "
        "p.Path('{out}').mkdir(); p.Path('{out}/found').write_bytes(b'1' * cache.exists()); "
        "cache.mkdir(exist_ok=True)"
    )
    for name in "score-siglip", "score-again", "score-fast":
        monkeypatch.setitem(JOBS, name, replace(JOBS[name], command=f'python -c "{script}"'))
    monkeypatch.setenv("FOVEAL_CACHE", str(tmp_path))
    bench = Bench(tmp_path, "cpu", False, 1, 1, None)
    timings = map(bench.time_foveal, ["score-again", "score-siglip", "score-fast"])
    assert [(each.photos, each.bytes_written) for each in timings] == [(21, 1), (1, 0), (1, 0)]
