"""Runs tasks on the user's own Dask cluster, checking that each worker has what it needs."""

import asyncio
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from distributed import Client, Reschedule, Security, Status, get_worker, rpc
from distributed.comm import CommClosedError

from foveal.pipeline.building.job import Job
from foveal.runtime.cluster.dispatch import Task, run_jobs, silence_dask, survives
from foveal.runtime.cluster.resources import Work, WorkerResources, plan_remote_worker
from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME, PARTIAL_SUFFIX
from foveal.runtime.process import own_process
from foveal.runtime.storage import on_disk, storage
from foveal.runtime.terminal import say
from foveal.runtime.text import summarize_names
from foveal.shards.files import LocalFiles
from foveal.shards.shard import PendingTar, Shard


@dataclass(frozen=True)
class LeasedShard(Shard):
    """Keeps a worker that wakes from a freeze from writing over the work of a later build."""

    lease: Path  # A partial file: the end of this build or the start of the next deletes it.

    @contextmanager
    def write(self, stage: str) -> Iterator[PendingTar]:
        with super().write(stage) as pending:
            yield pending
            if not self.lease.exists():
                raise FovealError("The build that sent it this shard has ended.")
            if get_worker().status in (Status.closing, Status.closed):
                raise Reschedule  # Another worker has the shard.


def run_on_scheduler(
    jobs: list[Job], address: str, device: str, begin: Callable[[str], None]
) -> None:
    """Run the jobs on the cluster at `address`. `begin` is called once the checks pass."""
    lease = on_disk(jobs[0].shard.folder).absolute() / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    with connect(address) as client:
        lease.touch()
        survives(client, _task_for(device, lease, jobs[0], check_only=True))
        begin(f"the cluster at {address}")
        run_jobs(client, jobs, partial(_task_for, device, lease))


@contextmanager
def connect(address: str) -> Iterator[Client]:
    """A client of the user's cluster. The cluster's faults become one-line errors."""
    silence_dask()
    say(f"Connecting to {address}.")
    try:
        asyncio.run(_ping_scheduler(address))
    except (OSError, ValueError, TypeError) as error:
        raise FovealError(f"Found no Dask scheduler at {address}: {error}.") from None
    with Client(address, set_as_default=False) as client:
        try:
            yield client
        except ImportError as error:
            versions = client.run(version, "foveal", on_error="return")
            lacking = [worker for worker, result in versions.items() if not isinstance(result, str)]
            who = f"Worker {summarize_names(lacking)}" if lacking else "A worker"
            raise FovealError(
                f"{who} cannot run Foveal: {error}. "
                "Install this same Foveal where `dask worker` runs."
            ) from None
        except (CancelledError, CommClosedError):
            raise FovealError(
                f"Lost the scheduler at {address}. What was finished is kept: "
                "run the same command again."
            ) from None


async def _ping_scheduler(address: str) -> None:
    """Connect without a Client, which on failure keeps the process alive for a minute."""
    async with rpc(address, connection_args=Security().get_connection_args("client")) as scheduler:
        await scheduler.identity()


def remote_task(device: str, paths: list[Path], work: Work) -> Task:
    """A task that checks its worker's Foveal, access to `paths` and device, then does `work`."""
    # Else the worker would skip photos as missing, and the result would look finished without them.
    readable = [str(path) for path in paths if os.access(path, os.R_OK)]
    return partial(_run_work, device, _release(), readable, work)


def _run_work(device_name: str, release: str, paths: list[str], work: Work) -> Any:
    worker = get_worker()
    try:
        if (installed := version("foveal")) != release:
            raise FovealError(f"It has Foveal {installed}. Install {release} there.")
        if unreadable := sorted(path for path in paths if not os.access(path, os.R_OK)):
            raise FovealError(
                f"It cannot read {summarize_names(unreadable)}. Every worker needs the command's "
                "files at these same paths, on a shared file system."
            )
        own_process()
        return work(plan_remote_worker(device_name, worker.state.nthreads))
    except (FovealError, OSError) as error:
        raise FovealError(f"Worker {worker.address}: {error}") from None


@cache
def _release() -> str:
    return version("foveal")


def _task_for(device: str, lease: Path, job: Job, check_only: bool = False) -> Task:
    files = LocalFiles(on_disk(job.shard.folder).absolute())
    job = replace(job, shard=LeasedShard(**vars(replace(job.shard, files=files)), lease=lease))
    paths = [files.folder / LOCK_NAME]  # The first file of a new store.
    if job.originals and (root := storage(job.originals.root).local):
        paths += [root / file for file in job.originals.files.values()]
    return remote_task(device, paths, partial(_build_shard, job, check_only))


def _build_shard(job: Job, check_only: bool, resources: WorkerResources) -> None:
    from foveal.pipeline.building.worker import build_shard, check_ready

    check_ready(job.stages.among(job.unfinished), resources)
    if not check_only:
        build_shard(job, resources)
