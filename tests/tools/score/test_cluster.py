"""`foveal score` on real Dask processes, all on loopback."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner

from foveal.tools.cli import main
from tests.pipeline.building.test_remote import Cluster
from tests.samples import with_startup_code
from tests.shards.containers.files import img2dataset, jpeg

pytestmark = pytest.mark.slow
DIES_IN_THE_THIRD_TAR = """
import os, signal, sys
sys.addaudithook(
    lambda event, args: event == "open" and str(args[0]).endswith("00002.tar")
    and os.kill(os.getpid(), signal.SIGKILL)
)
"""


@pytest.fixture
def rows_with(trained, tmp_path, monkeypatch):
    """Scores tars and files by their relative paths, and gives the rows."""
    monkeypatch.chdir(tmp_path)
    img2dataset(Path("set"), 4, 3)
    Path("a.jpg").write_bytes(jpeg(0))

    def score(*options):
        words = ["score", str(trained("single-column")), "a.jpg", "set", "gone.jpg", *options]
        result = CliRunner().invoke(main, [*words, "--out=s.json", "--overwrite", "--device=cpu"])
        assert result.exit_code == 0, result.output
        rows = json.loads(Path("s.json").read_text())
        return [row[name] for row in rows for name in ("path", "key", "error", "score")]

    return score


def test_a_scheduler_with_a_worker_killed_gives_the_rows_of_an_unbroken_run(rows_with, tmp_path):
    with ExitStack() as stack:
        cluster = Cluster(tmp_path / "cluster", stack)
        first = cluster.add_worker(env=with_startup_code(tmp_path, DIES_IN_THE_THIRD_TAR))
        unbroken = rows_with()
        stack.enter_context(pool := ThreadPoolExecutor(1))
        pool.submit(lambda: (first.wait(120), cluster.add_worker(threads=2)))
        assert rows_with("--scheduler", cluster.address) == pytest.approx(unbroken, abs=2e-4)
        assert len(unbroken) == 14 * 4 and first.poll() is not None


def test_local_workers_give_the_same_rows(rows_with):
    assert rows_with("--workers-per-gpu=1") == pytest.approx(rows_with(), abs=2e-4)
