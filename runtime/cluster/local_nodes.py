"""The scheduler, nannies and workers of the local cluster, where they differ from Dask's own."""

import ctypes
import signal
import sys
from contextlib import suppress
from typing import Any

import psutil
from distributed import Nanny, Scheduler, Worker
from tornado.ioloop import PeriodicCallback

from foveal.runtime.cluster.watchdog import FROZEN_SECONDS, Watchdog
from foveal.runtime.terminal import warn

PR_SET_PDEATHSIG = 1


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
