import pytest

from foveal.pipeline.building.worker import build_shard
from foveal.runtime.cluster.resources import WorkerResources


@pytest.fixture
def without_a_cluster(monkeypatch):
    """Builds run their jobs in this process. Other tests cover how jobs reach workers."""

    def run_here(jobs, _compute, begin):
        begin("cpu")
        for job in jobs:
            build_shard(job, WorkerResources("cpu", 1))

    monkeypatch.setattr("foveal.pipeline.building.build.run_jobs", run_here)
