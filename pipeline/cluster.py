"""A Dask cluster on this machine, which starts and stops with the build."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker

import cv2
import dask
import psutil
import torch
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Status, get_worker
from distributed.system import MEMORY_LIMIT

from foveal.pipeline.batch import batch_size_for, prefers_canvas
from foveal.pipeline.jobs import Job
from foveal.pipeline.worker import Workplace, build_shard
from foveal.runtime.devices import prepare

LOOPBACK = "127.0.0.1"
WORKER_BYTES = 2 * 10**9
DASK_SETTINGS = {
    "distributed.scheduler.allowed-failures": 1,
    # Else the nanny leaves single-threading and a slow malloc in this process's environment.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
}

# Here and in each worker. `silence_logs` ends as the cluster closes, just when Dask logs tracebacks
# about its closed connections. A task's error still reaches the user, as an exception.
for handler in logging.getLogger("distributed").handlers:
    handler.setLevel(logging.CRITICAL)


def workplaces(devices: list[torch.device], working_size: int) -> list[Workplace]:
    """One for each GPU, or one for each core as far as memory allows."""
    if devices[0].type == "cpu":
        devices = devices * max(1, min(CPU_COUNT, MEMORY_LIMIT // WORKER_BYTES))
    threads = max(1, CPU_COUNT // len(devices))
    return [
        Workplace(d, threads, prefers_canvas(d), batch_size_for(d, working_size)) for d in devices
    ]


@contextmanager
def local_cluster(worker_count: int) -> Iterator[Client]:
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


def run_job(job: Job, places: list[Workplace]) -> None:
    """The Dask task. A local worker's name is its number."""
    place = places[int(str(get_worker().name))]
    prepare(place.device)
    torch.set_num_threads(place.threads if place.device.type == "cpu" else 1)
    cv2.setNumThreads(1)
    build_shard(job, place)
