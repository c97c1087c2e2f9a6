"""Where a command's work runs, and the one way to get workers there."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foveal.runtime.errors import FovealError

if TYPE_CHECKING:
    from foveal.runtime.cluster.dispatch import Workers
    from foveal.runtime.cluster.resources import Task


@dataclass(frozen=True)
class Compute:
    """The options --device, --scheduler and --workers-per-gpu."""

    device: str = "auto"
    scheduler: str | None = None  # The address of a Dask cluster. None means this machine.
    workers_per_gpu: int | None = None  # None means as many as fit.

    def __post_init__(self) -> None:
        if self.scheduler and self.workers_per_gpu:
            raise FovealError("--workers-per-gpu does not apply with --scheduler. Leave it out.")

    def workers(self, most: int, check: "Task | None" = None) -> AbstractContextManager["Workers"]:
        """Connect to the cluster, or start up to `most` workers here. One of them runs `check`."""
        from foveal.runtime.cluster import local, remote  # Here, as Dask is slow to import.

        if self.scheduler:
            return remote.remote_workers(self.scheduler, self.device, check)
        return local.local_workers(most, self.device, self.workers_per_gpu, check)


THIS_MACHINE = Compute()
