"""Submits tasks to a Dask cluster, and recovers from crashed or frozen workers."""

import asyncio
import logging
import pickle
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from types import NoneType
from typing import Any, TypeVar

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker

from foveal.runtime import plugins
from foveal.runtime.cluster.resources import Task
from foveal.runtime.cluster.watchdog import FROZEN_SECONDS, Watchdog
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import warn
from foveal.runtime.text import summarize_names

Call = Callable[[], Any]
Key = tuple[str, int]
Item = TypeVar("Item")

TIMEOUT_SETTING = "distributed.comm.timeouts.connect"
TIMEOUT_VARIABLE = "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"
RESTART_SECONDS = 10  # For a nanny to kill its worker, after which the nanny counts as frozen too.
# How many tasks are submitted ahead. They keep workers busy, and the rest stay out of memory.
TASKS_AHEAD, TASKS_AHEAD_PER_THREAD = 64, 4
_CRASHED = object()  # The result of a task that kept killing its workers.


def silence_dask() -> None:
    """Hide the tracebacks that Dask logs when connections close. Tasks' errors are still raised."""
    for handler in logging.getLogger("distributed").handlers:
        handler.setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Workers:
    """The workers of a cluster, on this machine or not."""

    client: Client
    where: str  # For messages, as in "Building on cpu".
    prepare: Callable[[Task], Call]  # Gives a task the resources of whichever worker takes it.

    def run(
        self,
        items: Iterable[Item],
        task_for: Callable[[Item], Task],
        describe: Callable[[Item], str],
        before_retry: Callable[[Item], Item] = lambda item: item,
    ) -> Iterator[tuple[Item, Any]]:
        """Run a task for each item, and yield the item and its result as it ends.

        Dask also blames the tasks that only waited on a dying worker. So an item whose workers die
        gets one more run at the end, as `before_retry` returns it. A second death is an error.
        """
        crashed = []
        for item, result in self._run_once(items, task_for):
            if result is _CRASHED:
                crashed.append(item)
            else:
                yield item, result
        for item, result in self._run_once(list(map(before_retry, crashed)), task_for):
            if result is _CRASHED:
                raise FovealError(
                    f"Workers keep dying on {describe(item)}. They may be out of memory, or have a "
                    "--memory-limit under 2 GB a thread. Give them more, and run the same command "
                    "again."
                )
            yield item, result

    def _run_once(
        self, items: Iterable[Item], task_for: Callable[[Item], Task]
    ) -> Iterator[tuple[Item, Any]]:
        """Yield each item and its result, or raise its error. Only the items in flight are held."""
        # Keys of one group wait on the scheduler, where a worker that joins later can take them.
        group = f"foveal-{uuid.uuid4().hex}"
        waiting = (((group, number), item) for number, item in enumerate(items))
        pending: dict[Key, tuple[Item, Future[Any]]] = {}
        ended: SimpleQueue[tuple[Key, Call]] = SimpleQueue()
        monitor = _WorkerMonitor(self.client, pending)
        while True:
            room = TASKS_AHEAD + TASKS_AHEAD_PER_THREAD * monitor.threads - len(pending)
            if batch := dict(islice(waiting, max(0, room))):
                calls = (self.prepare(task_for(item)) for item in batch.values())
                pickled = [plugins.dumps(plugins.RunOnUnpickle(call)) for call in calls]
                futures = self.client.map(pickle.loads, pickled, key=list(batch))
                for (key, item), future in zip(batch.items(), futures, strict=True):
                    pending[key] = item, future
                    future.add_done_callback(partial(_fetch_result, key, ended))
            if not pending:
                return
            monitor.check()
            try:
                key, get_result = ended.get(timeout=1)
            except Empty:
                continue
            item, future = pending.pop(key)
            try:
                result = get_result()
            except KilledWorker:
                result = _CRASHED
            finally:
                future.release()  # Or Dask would rerun it if its worker left.
            yield item, result


def _fetch_result(key: Key, ended: SimpleQueue[tuple[Key, Call]], future: Future[Any]) -> None:
    """Queue a function that gives an ended task's result at once, or raises its error."""

    async def fetch() -> Any:
        return await future

    if future.status in ("error", "cancelled"):
        ended.put((key, future.result))
    elif future.type is NoneType:
        ended.put((key, NoneType))
    else:
        # Not in the caller's thread: if the worker dies first, this waits until another reruns it.
        fetching = asyncio.run_coroutine_threadsafe(fetch(), future.client.loop.asyncio_loop)
        fetching.add_done_callback(lambda _: ended.put((key, fetching.result)))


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
