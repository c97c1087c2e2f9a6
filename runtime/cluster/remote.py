"""Runs tasks on the user's own Dask cluster, checking that each worker has what it needs."""

import asyncio
import os
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from distributed import Client, Reschedule, Security, Status, get_worker, rpc
from distributed.comm import CommClosedError

from foveal.runtime.cluster.dispatch import Call, Workers, silence_dask
from foveal.runtime.cluster.resources import Task, Work, plan_remote_worker
from foveal.runtime.errors import FovealError
from foveal.runtime.process import own_process
from foveal.runtime.terminal import say
from foveal.runtime.text import summarize_names


@contextmanager
def remote_workers(address: str, device: str, check: Task | None) -> Iterator[Workers]:
    """Connect, and run `check` on a worker. The cluster's faults become one-line errors."""
    silence_dask()
    say(f"Connecting to {address}.")
    try:
        asyncio.run(_ping_scheduler(address))
    except (OSError, ValueError, TypeError) as error:
        raise FovealError(f"Found no Dask scheduler at {address}: {error}.") from None
    with Client(address, set_as_default=False) as client:
        try:
            prepare = partial(_prepare, device, version("foveal"))
            workers = Workers(client, f"the cluster at {address}", prepare)
            if check:
                list(workers.run([check], lambda task: task, lambda _: "a check"))
            yield workers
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


def reschedule_if_closing() -> None:
    """Abandon the task of a worker that the scheduler has given up on. Another worker has it."""
    if get_worker().status in (Status.closing, Status.closed):
        raise Reschedule


async def _ping_scheduler(address: str) -> None:
    """Connect without a Client, which on failure keeps the process alive for a minute."""
    async with rpc(address, connection_args=Security().get_connection_args("client")) as scheduler:
        await scheduler.identity()


def _prepare(device: str, release: str, task: Task) -> Call:
    """A call that checks its worker's Foveal, files and device, and then does the task's work."""
    # Else the worker would skip photos as missing, and the result would look finished without them.
    readable = [str(path) for path in task.paths if os.access(path, os.R_OK)]
    return partial(_run_work, device, release, readable, task.work)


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
