"""A Dask cluster on this machine, which starts and stops with the build."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker

import dask
import psutil
from distributed import Client, LocalCluster, Status, get_worker

from foveal.pipeline.dispatch import run_jobs, silence_dask
from foveal.pipeline.jobs import Job
from foveal.pipeline.worker import build_shard
from foveal.pipeline.workplace import Workplace, workplaces
from foveal.runtime.devices import find_devices

LOOPBACK = "127.0.0.1"
DASK_SETTINGS = {
    "distributed.scheduler.allowed-failures": 1,
    # Else the nanny leaves single-threading and a slow malloc in this process's environment.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
}


def build_locally(jobs: list[Job], device: str, begin: Callable[[str], None]) -> None:
    stages = jobs[0].stages
    places = workplaces(find_devices(device), stages.ingest.working_size)
    for stage in stages.among(name for job in jobs for name in job.unfinished).values():
        stage.check_ready(use_canvas=places[0].use_canvas)
    begin(places[0].device.type)
    with _local_cluster(min(len(places), len(jobs))) as client:
        run_jobs(client, jobs, lambda job: partial(_run_job, job, places))


def _run_job(job: Job, places: list[Workplace]) -> None:
    """A local worker's name is its number."""
    silence_dask()
    place = places[int(str(get_worker().name))]
    place.set_up()
    build_shard(job, place)


@contextmanager
def _local_cluster(worker_count: int) -> Iterator[Client]:
    silence_dask()  # Its own `silence_logs` ends as the cluster closes, just when it is needed.
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        with _deaf_to_ctrl_c():
            cluster = stack.enter_context(
                LocalCluster(
                    n_workers=worker_count,
                    threads_per_worker=1,
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                    # Dask opens its web ports on every interface unless each is given an address.
                    host=LOOPBACK,
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
                )
            )
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(_stop_workers, cluster)
        yield client


def _stop_workers(cluster: LocalCluster) -> None:
    """Without waiting for their shards, which are safe to abandon, or for torch to unload."""
    for nanny in cluster.workers.values():
        nanny.status = Status.closing_gracefully  # Or it would start another worker.
        with suppress(psutil.NoSuchProcess):
            if nanny.pid:
                psutil.Process(nanny.pid).kill()


@contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """Workers started meanwhile inherit this, and leave it to this process to stop them."""
    resource_tracker.ensure_running()  # Started later, it would undo the mask.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
