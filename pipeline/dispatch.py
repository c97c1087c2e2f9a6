"""Hands jobs to any Dask cluster, a task for each shard, and outlives workers that die of them."""

import logging
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker

from foveal.pipeline.decoding import Rejected
from foveal.pipeline.jobs import Job
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import progress, warn
from foveal.runtime.urls import Location

Task = Callable[[], None]

PATIENCE_SETTING = "distributed.comm.timeouts.connect"
PATIENCE_VARIABLE = "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"


@dataclass(frozen=True)
class Sealed:
    """Runs when it is unpickled. A scheduler sees only bytes, and so needs no Foveal."""

    task: Task

    def __reduce__(self) -> tuple[Task, tuple[()]]:
        return self.task, ()


def silence_dask() -> None:
    """It logs tracebacks whenever a connection closes. A task's error still comes as one."""
    for handler in logging.getLogger("distributed").handlers:
        handler.setLevel(logging.CRITICAL)


def run_jobs(client: Client, jobs: list[Job], task_for: Callable[[Job], Task]) -> None:
    with progress("Building", sum(len(job.shard.plan.ids) for job in jobs)) as advance:
        while jobs:
            fatal = []
            for number, survived in _run(client, list(map(task_for, jobs))):
                if survived:
                    advance(len(jobs[number].shard.plan.ids))
                else:
                    fatal.append(jobs[number])
            jobs = [_without_deadly_photos(client, job) for job in fatal]


def survives(client: Client, task: Task) -> bool:
    """Run one task, and say whether its workers lived."""
    [(_, survived)] = _run(client, [task])
    return survived


def _run(client: Client, tasks: Sequence[Task]) -> Iterator[tuple[int, bool]]:
    """As each task ends, its number and whether its workers survived it."""
    # Keys of one group wait on the scheduler, where a worker that joins later can take them.
    group = f"foveal-{uuid.uuid4().hex}"
    keys = [(group, number) for number in range(len(tasks))]
    sealed = [pickle.dumps(Sealed(task)) for task in tasks]
    futures = client.map(pickle.loads, sealed, key=keys)
    ended: SimpleQueue[int] = SimpleQueue()
    for number, future in enumerate(futures):
        future.add_done_callback(lambda _, number=number: ended.put(number))
    for _ in tasks:
        number = _next_ended(client, ended)
        yield number, _survived(futures[number])


def _next_ended(client: Client, ended: SimpleQueue[int]) -> int:
    """Dask alone would wait for ever on a cluster with nobody at work."""
    patience, deserted = parse_timedelta(dask.config.get(PATIENCE_SETTING)), 0
    while deserted < patience:
        with suppress(Empty):
            return ended.get(timeout=1)
        workers = client.scheduler_info(n_workers=-1).get("workers", {}).values()
        is_staffed = any(worker["status"] == "running" for worker in workers)
        # A client that cannot get its scheduler back cancels the tasks by itself.
        deserted = 0 if is_staffed or client.status != "running" else deserted + 1
    raise FovealError(
        f"The cluster has had no running worker for {patience:g} s. Start one, or give any paused "
        f"ones more memory. To wait longer, set {PATIENCE_VARIABLE}=1h."
    )


def _survived(future: Future[None]) -> bool:
    try:
        if future.status in ("error", "cancelled"):
            future.result()
    except KilledWorker:
        return False
    finally:
        future.release()  # Or Dask would run it again when its worker leaves.
    return True


def _without_deadly_photos(client: Client, job: Job) -> Job:
    """Decode each photo in a task of its own, to learn which of them kill a worker."""
    deadly = set()
    if (originals := job.originals) and not job.deadly:
        warn(f"Shard {job.shard.number} keeps killing its worker. Trying its photos one by one.")
        for photo_id, file in originals.files.items():
            if not survives(client, partial(_decode, job.stages.ingest, originals.root / file)):
                deadly.add(photo_id)
    if not deadly:
        raise FovealError(
            f"Workers keep dying on shard {job.shard.number}, and no photo is to blame. They may "
            "be out of memory, or have a --memory-limit under 2 GB a thread. What was finished is "
            "kept: give them more, and run the same command again."
        )
    return replace(job, deadly=frozenset(deadly))


def _decode(ingest: Ingest, path: Location) -> None:
    with suppress(Rejected):
        ingest.from_file(path)
