"""Submits one task per shard to a Dask cluster, and recovers from crashed or frozen workers."""

import logging
import pickle
import time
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
from foveal.pipeline.executors.job import Job
from foveal.pipeline.executors.watchdog import FROZEN_SECONDS, Watchdog
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime import plugins
from foveal.runtime.errors import FovealError
from foveal.runtime.process import own_process
from foveal.runtime.storage import Location
from foveal.runtime.terminal import progress, warn
from foveal.runtime.text import summarize_names

Task = Callable[[], None]

TIMEOUT_SETTING = "distributed.comm.timeouts.connect"
TIMEOUT_VARIABLE = "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"
RESTART_SECONDS = 10  # For a nanny to kill its worker, after which the nanny counts as frozen too.


@dataclass(frozen=True)
class RunOnUnpickle:
    """Runs its task when it is unpickled. A scheduler sees only bytes, and so needs no Foveal."""

    task: Task

    def __reduce__(self) -> tuple[Task, tuple[()]]:
        return self.task, ()


def silence_dask() -> None:
    """Hide the tracebacks that Dask logs when connections close. Tasks' errors are still raised."""
    for handler in logging.getLogger("distributed").handlers:
        handler.setLevel(logging.CRITICAL)


def run_jobs(client: Client, jobs: list[Job], task_for: Callable[[Job], Task]) -> None:
    """Run every job. One whose workers die is retried once, without the photos that crash them."""
    with progress("Building", sum(len(job.shard.plan.ids) for job in jobs)) as advance:

        def run_and_yield_crashed(jobs: list[Job]) -> Iterator[Job]:
            for number, survived in run_tasks(client, list(map(task_for, jobs))):
                if survived:
                    advance(len(jobs[number].shard.plan.ids))
                else:
                    yield jobs[number]

        # Dask also blames the shards that only waited on a dying worker, so each gets another run.
        retries = [_mark_crashing_photos(client, job) for job in list(run_and_yield_crashed(jobs))]
        if failed := next(run_and_yield_crashed(retries), None):
            raise FovealError(
                f"Workers keep dying on shard {failed.shard.number}, and no photo is to blame. "
                "They may be out of memory, or have a --memory-limit under 2 GB a thread. What "
                "was finished is kept: give them more, and run the same command again."
            )


def survives(client: Client, task: Task) -> bool:
    """Run one task, and return whether it ended without killing its workers."""
    [(_, survived)] = run_tasks(client, [task])
    return survived


def run_tasks(client: Client, tasks: Sequence[Task]) -> Iterator[tuple[int, bool]]:
    """Run the tasks. As each ends, yield its number and whether its workers survived it."""
    # Keys of one group wait on the scheduler, where a worker that joins later can take them.
    group = f"foveal-{uuid.uuid4().hex}"
    keys = [(group, number) for number in range(len(tasks))]
    pickled = [plugins.dumps(RunOnUnpickle(task)) for task in tasks]
    futures = client.map(pickle.loads, pickled, key=keys)
    ended: SimpleQueue[int] = SimpleQueue()
    for number, future in enumerate(futures):
        future.add_done_callback(lambda _, number=number: ended.put(number))
    monitor, remaining = _WorkerMonitor(client, set(keys)), len(tasks)
    while remaining:
        monitor.check()
        try:
            number = ended.get(timeout=1)
        except Empty:
            continue
        remaining -= 1
        yield number, _survived(futures[number])


class _WorkerMonitor:
    """Watches for frozen or absent workers, which Dask would wait on for minutes or for ever."""

    def __init__(self, client: Client, keys: set[tuple[str, int]]) -> None:
        self.client, self.keys = client, keys
        self.watchdog = Watchdog()
        self.last_check, self.checks_without_workers = time.monotonic(), 0

    def check(self) -> None:
        """Restart frozen workers, and raise an error if none has been running for too long."""
        if time.monotonic() - self.last_check < 1:
            return
        workers = self.client.scheduler_info(n_workers=-1).get("workers", {})
        self.last_check = time.monotonic()
        if self.client.status != "running":
            return  # A client that cannot get its scheduler back cancels the tasks by itself.
        heartbeats = {address: worker["last_seen"] for address, worker in workers.items()}
        # A local cluster's nannies watch their own workers, by CPU time, which is more reliable.
        frozen = [] if self.client.cluster else self.watchdog.frozen(heartbeats)
        running = {a for a, worker in workers.items() if worker["status"] == "running"} - {*frozen}
        # Wait for the last worker to recover, unless it has a nanny that can replace it.
        self._restart([address for address in frozen if running or workers[address]["nanny"]])

        self.checks_without_workers = 0 if running else self.checks_without_workers + 1
        timeout = parse_timedelta(dask.config.get(TIMEOUT_SETTING))
        if self.checks_without_workers >= timeout:
            advice = "Start one, or give any paused ones more memory."
            if frozen:
                advice = f"Worker {summarize_names(frozen)} is frozen: restart it."
            raise FovealError(
                f"The cluster has had no running worker for {timeout:g} s. {advice} "
                f"To wait longer, set {TIMEOUT_VARIABLE}=1h."
            )

    def _restart(self, frozen: list[str]) -> None:
        """Restart those that hold this build's tasks. The others may be busy for another user."""
        if not frozen or not (scheduler := self.client.scheduler):
            return
        with suppress(OSError):  # The scheduler may be lost at any moment.
            tasks = self.client.processing()
            if stuck := [a for a in frozen if self.keys.intersection(tasks.get(a, ()))]:
                warn(
                    f"Worker {summarize_names(stuck)} has been frozen for {FROZEN_SECONDS} s. "
                    "Retrying its shards."
                )
                # Not the client's own method, which refuses workers that have no nanny.
                self.client.sync(
                    scheduler.restart_workers,
                    workers=stuck,
                    timeout=RESTART_SECONDS,
                    wait_for_workers=False,
                    on_error="return",
                    stimulus_id=f"foveal-frozen-{time.time()}",
                )


def _survived(future: Future[None]) -> bool:
    """Whether a finished task's workers survived it. Raises the task's own error, if any."""
    try:
        if future.status in ("error", "cancelled"):
            future.result()
    except KilledWorker:
        return False
    finally:
        future.release()  # Or Dask would run it again when its worker leaves.
    return True


def _mark_crashing_photos(client: Client, job: Job) -> Job:
    """Decode each photo in a task of its own, to learn which of them kill a worker."""
    crashing = set()
    if originals := job.originals:
        warn(f"Workers keep dying on shard {job.shard.number}. Trying its photos one by one.")
        for photo_id, file in originals.files.items():
            if not survives(client, partial(_decode, job.stages.ingest, originals.root / file)):
                crashing.add(photo_id)
    return replace(job, crashing=frozenset(crashing))


def _decode(ingest: Ingest, path: Location) -> None:
    own_process()
    with suppress(Rejected):
        ingest.from_file(path)
