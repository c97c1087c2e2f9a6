"""Builds on real `dask scheduler` and `dask worker` processes, all on loopback."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from distributed import Client

from tests.samples import (
    call,
    contents,
    kill,
    rated_folder,
    run,
    started,
    times,
    wait_until,
    with_startup_code,
)

pytestmark = pytest.mark.slow
LOOPBACK = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
IMPATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "5s"}
WITHOUT_FOVEAL = """
import importlib.metadata, sys
sys.modules["foveal"] = None
lookup = importlib.metadata.distribution
importlib.metadata.distribution = lambda name: lookup(name.replace("foveal", "not-installed"))
"""


class Cluster:
    """Its scheduler has no Foveal, and its workers do not share the build's working folder."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        (folder / "bare").mkdir(parents=True)
        self.bare = with_startup_code(folder / "bare", WITHOUT_FOVEAL)
        file = folder / "scheduler.json"
        self.scheduler = self._start(
            "dask", "scheduler", "--port=0", f"--scheduler-file={file}", *LOOPBACK, env=self.bare
        )
        wait_until(lambda: file.exists() and file.read_text().endswith("}"), self.scheduler)
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, threads=1, env=None, under=(), nanny=False):
        options = f"--nthreads={threads}", "--memory-limit=0", *LOOPBACK
        options += ("--nanny" if nanny else "--no-nanny",)
        words = sys.executable, "-m", "dask", "worker", self.address, *options
        return self._start(*under, *words, env=env or {})

    def _start(self, *words, env):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return self.stack.enter_context(
            started(*words, env=os.environ | env, cwd=self.folder, **quiet)
        )


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path / "cluster", stack)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return rated_folder(tmp_path_factory.mktemp("scheduler") / "photos", 128, (400, 300)).root


@pytest.fixture
def build(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    views = "--views=resized,crop0,finegrained"
    return "pipeline", "build-shards", "--dataset=folder", f"--root={photos}", views, "--out=out"


def test_workers_come_and_go_and_the_shards_are_as_if_built_here(build, cluster, tmp_path):
    out, first = tmp_path / "out", cluster.add_worker()
    with started(*build, "--scheduler", cluster.address, "--device=cpu") as process:
        wait_until(lambda: any(out.glob("*/*.receipt")) and any(out.glob("*/.*partial")), process)
        kill(first)
        assert len(list(out.glob("resize/*.receipt"))) < 8
        cluster.add_worker(threads=2)
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and len(errors.splitlines()) < 7, errors
    rerun = "pipeline", "run-stage", "random-crops", "--set=random-crops.seed=1", "--device=cpu"
    run(*rerun, "--shards=out", "--scheduler", cluster.address)

    run(*build, "--out=here", "--set=random-crops.seed=1", "--device=cpu")
    assert contents(out) == contents(tmp_path / "here")
    assert cluster.scheduler.poll() is None


@pytest.fixture
def quick_watchdog(tmp_path):
    code = "from foveal.runtime.cluster import watchdog; watchdog.FROZEN_SECONDS = 8"
    return with_startup_code(tmp_path, code)


@pytest.mark.parametrize("nanny", [False, True])
def test_a_frozen_workers_shards_are_retried(build, cluster, tmp_path, quick_watchdog, nanny):
    out, first = tmp_path / "out", cluster.add_worker(nanny=nanny)
    with started(*build, "--scheduler", cluster.address, env=quick_watchdog) as process:
        wait_until(lambda: any(out.glob("*/.*partial")), process)
        (first.children()[-1] if nanny else first).suspend()
        if not nanny:
            cluster.add_worker()
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0 and "Worker tcp://127.0.0.1" in errors, errors
    assert len(list(out.glob("resize/*.receipt"))) == 8
    run("pipeline", "verify", "--shards", out)


FREEZES_BEFORE_WRITING = """
import os, signal
from foveal.pipeline.building import worker
build_shard = worker.build_shard
def frozen_first(*arguments):
    worker.build_shard = build_shard
    os.kill(os.getpid(), signal.SIGSTOP)
    try:
        build_shard(*arguments)
    finally:
        open("woke", "w").close()
worker.build_shard = frozen_first
"""


def test_the_last_worker_is_named_if_frozen_and_writes_nothing_when_it_wakes(
    build, cluster, tmp_path, quick_watchdog
):
    frozen = cluster.add_worker(env=with_startup_code(cluster.folder, FREEZES_BEFORE_WRITING))
    with Client(cluster.address, set_as_default=False) as client:
        client.wait_for_workers(1)
    message = refusal(build, cluster.address, env=quick_watchdog | IMPATIENT)
    assert "Worker tcp://127.0.0.1" in message and "is frozen" in message

    run(*build, "--set=random-crops.seed=1")
    before = times(tmp_path / "out")
    frozen.resume()
    wait_until((cluster.folder / "woke").exists)
    assert times(tmp_path / "out") == before


def refusal(build, address, *options, env=None):
    done = run(*build, "--scheduler", address, *options, ok=False, env=os.environ | (env or {}))
    return done.stderr.splitlines()[-1]


def test_a_worker_without_foveal_is_named(build, cluster):
    cluster.add_worker(env=cluster.bare)
    message = refusal(build, cluster.address)
    assert "Worker tcp://127.0.0.1" in message and "cannot run Foveal" in message


def test_a_worker_without_the_gpu_is_named_and_nothing_changes(build, cluster, tmp_path):
    cluster.add_worker(env={"CUDA_VISIBLE_DEVICES": ""})
    message = refusal(build, cluster.address, "--device=cuda")
    assert "Worker tcp://127.0.0.1" in message and "Device cuda is not here" in message
    assert not (tmp_path / "out").exists()


def test_a_worker_without_the_photos_is_named_and_skips_none(build, photos, cluster, tmp_path):
    hide = shutil.which("unshare"), "-rm", "sh", "-c", 'mount -t tmpfs x "$0" && exec "$@"', photos
    if not hide[0] or subprocess.run([*hide, "true"], capture_output=True).returncode:
        pytest.skip("hiding a folder from one process needs mount namespaces")
    cluster.add_worker(under=hide)
    message = refusal(build, cluster.address)
    assert "Worker tcp://127.0.0.1" in message and f"cannot read {photos}/" in message
    assert not any(tmp_path.glob("out/*/*.receipt"))


def test_no_worker_and_no_scheduler_are_errors_and_not_hangs(build, cluster, tmp_path):
    assert "no running worker for 5 s" in refusal(build, cluster.address, env=IMPATIENT)

    cluster.add_worker()
    with started(*build, "--scheduler", cluster.address, env=os.environ | IMPATIENT) as process:
        wait_until(lambda: any(tmp_path.glob("out/*/*.receipt")), process)
        kill(cluster.scheduler)
        errors = process.communicate(timeout=300)[1]
    assert "Lost the scheduler" in errors and "Traceback" not in errors, errors

    assert "no Dask scheduler" in refusal(build, cluster.address, "--out=new", env=IMPATIENT)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("address", ["127.0.0.1", "tpc://127.0.0.1:8786"])
def test_a_mistyped_address_is_refused(build, address):
    assert "no Dask scheduler" in refusal(build, address)


def test_features_from_a_cluster_are_the_ones_that_training_uses(cluster, store_copy, tmp_path):
    shutil.rmtree(store_copy.folder / "features", ignore_errors=True)
    cluster.add_worker()
    model = "--shards", store_copy.folder, "--model=siglip", "--backbone=resnet18.a1_in1k"
    run("foveal", "features", *model, "--scheduler", cluster.address, "--device=cpu")
    before = times(store_copy.folder / "features")
    call("train", "run", *model, "--out", tmp_path / "run")
    assert len(before) == 1 and times(store_copy.folder / "features") == before
    refused = call("foveal", "features", "--shards", store_copy.folder, "--model=ffven", ok=False)
    assert "never trains on a frozen" in refused.stderr


OTHER_RELEASE = """
import importlib.metadata
lookup = importlib.metadata.version
importlib.metadata.version = lambda name: "0.0.1" if name == "foveal" else lookup(name)
"""


def test_a_worker_with_another_foveal_computes_no_features(cluster, store_copy, tmp_path):
    shutil.rmtree(store_copy.folder / "features", ignore_errors=True)
    cluster.add_worker(env=with_startup_code(tmp_path, OTHER_RELEASE))
    model = "--shards", store_copy.folder, "--model=siglip", "--backbone=resnet18.a1_in1k"
    refused = run("foveal", "features", *model, "--scheduler", cluster.address, ok=False)
    assert "It has Foveal 0.0.1" in refused.stderr
    assert not list(store_copy.folder.glob("features/*/*"))
