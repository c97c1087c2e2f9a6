"""Runs a build's jobs: a few in this process, and more on workers, which a photo may crash."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from foveal.pipeline.building.job import Job
from foveal.pipeline.building.worker import build_here, build_shard, check_ready, needs_torch
from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.pipeline.stages.base import Stage
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.cluster.resources import CPU_WORKER, Task, WorkerResources
from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME, PARTIAL_SUFFIX
from foveal.runtime.storage import on_disk, storage
from foveal.runtime.terminal import progress, warn
from foveal.shards.files import LocalFiles
from foveal.shards.shard import PendingTar, Shard

# In photos. Threads are as quick as a cluster and start sooner, but Ctrl-C waits for their shards.
SMALL_BUILD, SMALL_SHARD = 1024, 64


@dataclass(frozen=True)
class LeasedShard(Shard):
    """Keeps a worker that wakes from a freeze from writing over the work of a later build."""

    lease: Path  # A partial file: the end of this build or the start of the next deletes it.

    @contextmanager
    def write(self, stage: str) -> Iterator[PendingTar]:
        from foveal.runtime.cluster.remote import reschedule_if_closing

        with super().write(stage) as pending:
            yield pending
            if not self.lease.exists():
                raise FovealError("The build that sent it this shard has ended.")
            reschedule_if_closing()


def run_jobs(jobs: list[Job], compute: Compute, begin: Callable[[str], None]) -> None:
    """Run every job. `begin` is told where they run, once every check has passed."""
    stages = jobs[0].stages.among(name for job in jobs for name in job.unfinished)
    counts = [len(job.shard.plan.ids) for job in jobs]
    is_small = sum(counts) <= SMALL_BUILD and max(counts) <= SMALL_SHARD
    with ExitStack() as stack:
        if is_small and _is_local_cpu(compute, stages):
            check_ready(stages, CPU_WORKER)
            begin("cpu")
            finished = stack.enter_context(closing(build_here(jobs, stages)))
        else:
            lease = (
                on_disk(jobs[0].shard.folder).absolute() / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
            )
            lease.touch()
            task_for = partial(_task_for, lease)
            check = Task(partial(check_ready, stages), task_for(jobs[0]).paths)
            workers = stack.enter_context(compute.workers(len(jobs), check))
            begin(workers.where)
            results = workers.run(jobs, task_for, _describe, before_retry=_with_own_decoders)
            finished = (job for job, _ in results)
        with progress("Building", sum(counts)) as advance:
            for job in finished:
                advance(len(job.shard.plan.ids))


def _is_local_cpu(compute: Compute, stages: dict[str, Stage]) -> bool:
    """Whether the work is for this machine's CPU, and the user has asked for no workers."""
    if compute.scheduler or compute.workers_per_gpu:
        return False
    if compute.device != "auto" or shutil.which("nvidia-smi"):
        return compute.device == "cpu"  # Without importing torch, which a GPU's workers do.
    if not needs_torch(stages):
        return True
    from foveal.runtime.devices import usable_gpus

    return not usable_gpus()


def _task_for(lease: Path, job: Job) -> Task:
    shard = replace(job.shard, files=LocalFiles(lease.parent))  # A worker may work elsewhere.
    job = replace(job, shard=LeasedShard(**vars(shard), lease=lease))
    paths = [lease.parent / LOCK_NAME]  # The first file of a new store.
    if job.originals and (root := storage(job.originals.root).local):
        paths += [root / file for file in job.originals.files.values()]
    return Task(partial(_build_shard, job), paths)


def _describe(job: Job) -> str:
    return f"shard {job.shard.number}"


def _with_own_decoders(job: Job) -> Job:
    """A photo may be what kills the workers. In a child process it kills only that."""
    if job.originals:
        warn(f"Workers keep dying on {_describe(job)}. Trying its photos one by one.")
    return replace(job, decoders=DecoderPool())


def _build_shard(job: Job, resources: WorkerResources) -> None:
    check_ready(job.stages.among(job.unfinished), resources)  # Each machine may lack weights.
    build_shard(job, resources)
