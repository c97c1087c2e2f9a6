"""Submits tasks to a Dask cluster, and recovers from crashed or frozen workers."""

import asyncio
import logging
import pickle
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from queue import Empty, SimpleQueue
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker

from foveal.pipeline.building.job import Job
from foveal.pipeline.photos.decoding import Rejected
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime import plugins
from foveal.runtime.cluster.watchdog import FROZEN_SECONDS, Watchdog
from foveal.runtime.errors import FovealError
from foveal.runtime.process import own_process
from foveal.runtime.storage import Location
from foveal.runtime.terminal import progress, warn
from foveal.runtime.text import summarize_names

Task = Callable[[], Any]
Item = TypeVar("Item")

TIMEOUT_SETTING = "distributed.comm.timeouts.connect"
TIMEOUT_VARIABLE = "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"
RESTART_SECONDS = 10  # For a nanny to kill its worker, after which the nanny counts as frozen too.
# How many tasks are submitted ahead. They keep workers busy, and the rest stay out of memory.
TASKS_AHEAD, TASKS_AHEAD_PER_THREAD = 64, 4


class Outcome(NamedTuple):
    """How a task ended."""

    number: int
    survived: bool  # False if it kept killing its workers.
    result: Any = None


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
    """Run every job. One whose workers die is retried without the photos that crash them."""
    with progress("Building", sum(len(job.shard.plan.ids) for job in jobs)) as advance:
        for job, _ in run_with_retry(
            client,
            jobs,
            task_for,
            describe=lambda job: f"shard {job.shard.number}",
            before_retry=partial(_mark_crashing_photos, client),
        ):
            advance(len(job.shard.plan.ids))


def run_with_retry(
    client: Client,
    items: Iterable[Item],
    task_for: Callable[[Item], Task],
    describe: Callable[[Item], str],
    before_retry: Callable[[Item], Item] = lambda item: item,
) -> Iterator[tuple[Item, Any]]:
    """Run a task for each item, and yield the item and its result as it ends.

    Dask also blames the tasks that only waited on a dying worker. So an item whose workers die gets
    one more run at the end, as `before_retry` returns it. If they die again, the error names it.
    """
    crashed = []
    for item, outcome in _run_items(client, items, task_for):
        if outcome.survived:
            yield item, outcome.result
        else:
            crashed.append(item)
    for item, outcome in _run_items(client, list(map(before_retry, crashed)), task_for):
        if not outcome.survived:
            raise FovealError(
                f"Workers keep dying on {describe(item)}. They may be out of memory, or have a "
                "--memory-limit under 2 GB a thread. Give them more, and run the same command "
                "again."
            )
        yield item, outcome.result


def _run_items(
    client: Client, items: Iterable[Item], task_for: Callable[[Item], Task]
) -> Iterator[tuple[Item, Outcome]]:
    """Like `run_tasks`, with each outcome's item. Only the items in flight are held."""
    running: dict[int, Item] = {}
    numbers = count()

    def start(item: Item) -> Task:
        running[next(numbers)] = item
        return task_for(item)

    for outcome in run_tasks(client, map(start, items)):
        yield running.pop(outcome.number), outcome


def survives(client: Client, task: Task) -> bool:
    """Run one task, and return whether it ended without killing its workers."""
    [outcome] = run_tasks(client, [task])
    return outcome.survived


def run_tasks(client: Client, tasks: Iterable[Task]) -> Iterator[Outcome]:
    """Run the tasks, and yield each one's outcome as it ends. A task's own error is raised."""
    # Keys of one group wait on the scheduler, where a worker that joins later can take them.
    group, waiting = f"foveal-{uuid.uuid4().hex}", enumerate(tasks)
    pending: dict[tuple[str, int], Future[Any]] = {}
    ended: SimpleQueue[tuple[int, Callable[[], Any]]] = SimpleQueue()
    monitor = _WorkerMonitor(client, pending)
    while True:
        room = TASKS_AHEAD + TASKS_AHEAD_PER_THREAD * monitor.threads - len(pending)
        if batch := dict(islice(waiting, max(0, room))):
            keys = [(group, number) for number in batch]
            pickled = [plugins.dumps(RunOnUnpickle(task)) for task in batch.values()]
            for key, future in zip(keys, client.map(pickle.loads, pickled, key=keys), strict=True):
                pending[key] = future
                future.add_done_callback(partial(_fetch_result, key[1], ended))
        if not pending:
            return
        monitor.check()
        try:
            number, result = ended.get(timeout=1)
        except Empty:
            continue
        try:
            outcome = Outcome(number, True, result())
        except KilledWorker:
            outcome = Outcome(number, False)
        finally:
            pending.pop((group, number)).release()  # Or Dask would rerun it if its worker left.
        yield outcome


def _fetch_result(
    number: int, ended: SimpleQueue[tuple[int, Callable[[], Any]]], future: Future[Any]
) -> None:
    """Queue a function that gives an ended task's result at once, or raises its error."""

    async def fetch() -> Any:
        return await future

    if future.status in ("error", "cancelled"):
        ended.put((number, future.result))
    elif future.type is NoneType:
        ended.put((number, NoneType))
    else:
        # Not in the caller's thread: if the worker dies first, this waits until another reruns it.
        fetching = asyncio.run_coroutine_threadsafe(fetch(), future.client.loop.asyncio_loop)
        fetching.add_done_callback(lambda _: ended.put((number, fetching.result)))


class _WorkerMonitor:
    """Watches for frozen or absent workers, which Dask would wait on for minutes or for ever."""

    def __init__(self, client: Client, keys: Container[object]) -> None:
        self.client, self.keys = client, keys
        self.threads = 0  # Of all the workers, at the last check.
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
        self.threads = sum(worker["nthreads"] for worker in workers.values())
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
        """Restart those that hold this command's tasks or results. Others may be in use."""
        if not frozen or not (scheduler := self.client.scheduler):
            return
        with suppress(OSError):  # The scheduler may be lost at any moment.
            tasks, results = self.client.processing(), self.client.has_what()
            held = {a: (*tasks.get(a, ()), *results.get(a, ())) for a in frozen}
            if stuck := [a for a in frozen if any(key in self.keys for key in held[a])]:
                warn(
                    f"Worker {summarize_names(stuck)} has been frozen for {FROZEN_SECONDS} s. "
                    "Retrying its tasks."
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
