"""A Dask cluster on this machine, which starts and stops with the command.

Its workers alone import torch. If this process did too, every build would take seconds longer.
"""

import ctypes
import logging
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import dask
import psutil
from distributed import (
    Client,
    KilledWorker,
    Nanny,
    Scheduler,
    Security,
    SpecCluster,
    Status,
    Worker,
    get_worker,
)
from tornado.ioloop import PeriodicCallback

from foveal.runtime.cluster.dispatch import Workers, silence_dask
from foveal.runtime.cluster.resources import MAX_WORKERS, Task, Work, WorkerResources, plan_workers
from foveal.runtime.cluster.watchdog import FROZEN_SECONDS, Watchdog
from foveal.runtime.errors import FovealError
from foveal.runtime.process import own_process
from foveal.runtime.terminal import warn

LOOPBACK = "127.0.0.1"
PR_SET_PDEATHSIG = 1
DASK_SETTINGS: dict[str, object] = {
    "distributed.scheduler.allowed-failures": 1,
    # Dask's own check for frozen workers would kill them all after Ctrl-Z or a laptop's sleep.
    "distributed.scheduler.worker-ttl": None,
    # Else a nanny is closed for good if, 15 s after one crash, it is restarting from another.
    "distributed.deploy.lost-worker-timeout": "365d",
    # Else the nanny leaves single-threading and a slow malloc in this process's environment.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
}


class LocalScheduler(Scheduler):
    """A scheduler with no web pages."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Start none: Dask's web pages ask for no credentials, even on a TLS cluster."""


class LocalWorker(Worker):
    """A worker with no web pages, which dies with the build."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if sys.platform == "linux":
            # A frozen worker cannot notice that the build was killed, so the kernel has to end it.
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        super().__init__(*args, **kwargs)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Start none, like the scheduler."""


class LocalNanny(Nanny):
    """Replaces a worker that has stopped using the CPU.

    An idle worker uses some for its heartbeats, and a slow one uses some even when it misses them.
    """

    def __init__(self, scheduler: str, **kwargs: Any) -> None:
        super().__init__(scheduler, worker_class=LocalWorker, **kwargs)
        self._watchdog = Watchdog()
        check = self.periodic_callbacks["frozen"] = PeriodicCallback(self._kill_if_frozen, 1000)
        check.start()  # Dask would wait until the worker has started, which a frozen one never has.

    def _kill_if_frozen(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if pid := self.pid:
                process = psutil.Process(pid)
                if self._watchdog.frozen({str(pid): process.cpu_times()[:2]}):
                    warn(f"Worker process {pid} has been frozen for {FROZEN_SECONDS} s. Ending it.")
                    process.kill()


@contextmanager
def local_workers(
    most: int, device: str, workers_per_gpu: int | None, check: Task | None
) -> Iterator[Workers]:
    """Start up to `most` workers, and run `check` on one."""
    count = min(MAX_WORKERS, most)
    with _local_cluster(count) as client:
        planning = client.submit(partial(_plan_and_check, device, workers_per_gpu, check))
        preloading = [client.submit(_init_worker, pure=False) for _ in range(count - 1)]
        try:
            resources = planning.result()
        except KilledWorker:
            raise FovealError("Workers die as they start. They may be out of memory.") from None
        client.cancel([planning, *preloading])
        _scale_cluster(client, min(len(resources), most))
        where = resources[0].device.partition(":")[0]
        yield Workers(client, where, lambda task: partial(_run_work, resources, task.work))


def _init_worker() -> None:
    """Set up a worker's process, and import torch."""
    silence_dask()
    own_process()
    import torch  # noqa: F401


def _plan_and_check(
    device: str, workers_per_gpu: int | None, check: Task | None
) -> list[WorkerResources]:
    """Plan the workers, and run the check. It runs on a worker, because it needs torch."""
    _init_worker()
    resources = plan_workers(device, workers_per_gpu)
    if check:
        check.work(resources[0])
    return resources


def _run_work(resources: list[WorkerResources], work: Work) -> Any:
    _init_worker()
    return work(resources[int(str(get_worker().name))])  # A worker's name is its number.


@contextmanager
def _local_cluster(worker_count: int) -> Iterator[Client]:
    silence_dask()  # Its own `silence_logs` ends as the cluster closes, just when it is needed.
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        # Workers import from their folders, so these must not lie in Dask's shared one.
        scratch = tempfile.TemporaryDirectory(prefix="foveal-", ignore_cleanup_errors=True)
        stack.enter_context(dask.config.set(temporary_directory=stack.enter_context(scratch)))
        with _sigint_blocked():
            cluster = stack.enter_context(_start_cluster(worker_count))
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(_stop_workers, cluster, keep=0)
        yield client


def _start_cluster(worker_count: int) -> SpecCluster:
    """Start the cluster with TLS and a key of its own, as any local user can reach loopback."""
    security = Security.temporary()
    private = {"host": LOOPBACK, "protocol": "tls://", "security": security}
    scheduler = {"port": 0, "dashboard": False, **private}
    nanny = {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL, **private}
    worker = {"cls": LocalNanny, "options": nanny}
    try:
        return SpecCluster(
            scheduler={"cls": LocalScheduler, "options": scheduler},
            workers=dict.fromkeys(range(worker_count), worker),
            worker=worker,
            security=security,
            silence_logs=logging.CRITICAL,
        )
    except RuntimeError as error:
        raise FovealError(
            f"The workers could not start: {error.__cause__ or error}. They may be out of memory."
        ) from None


def _scale_cluster(client: Client, count: int) -> None:
    """Start or stop workers until there are `count`, now that the device is known."""
    assert isinstance(client.cluster, SpecCluster)
    if count > len(client.cluster.workers):
        client.cluster.scale(count)
    _stop_workers(client.cluster, keep=count)
    while any(w["name"] >= count for w in client.scheduler_info(-1)["workers"].values()):
        time.sleep(0.01)


def _stop_workers(cluster: SpecCluster, keep: int) -> None:
    """Kill all but the first `keep` workers at once. Their shards are safe to abandon."""
    for number, nanny in list(cluster.workers.items()):
        if number >= keep and nanny.status != Status.closed:
            nanny.status = Status.closing_gracefully  # Or it would start another worker.
            with suppress(psutil.NoSuchProcess):
                if nanny.pid:
                    psutil.Process(nanny.pid).kill()


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """Block Ctrl-C. Workers started meanwhile inherit that, so only this process stops them."""
    if sys.platform == "win32":  # It has no masks, and there Ctrl-C ends the workers too.
        yield
        return
    resource_tracker.ensure_running()  # Started later, it would undo the mask.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
