"""Gives a build's jobs to workers, and finds the photos that crash them."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from foveal.pipeline.building.job import Job
from foveal.pipeline.photos.decoding import Rejected
from foveal.pipeline.stages.base import Stage
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.cluster.resources import Task, WorkerResources
from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME, PARTIAL_SUFFIX
from foveal.runtime.storage import Location, on_disk, storage
from foveal.runtime.terminal import progress, warn
from foveal.shards.files import LocalFiles
from foveal.shards.shard import PendingTar, Shard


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
    folder = on_disk(jobs[0].shard.folder).absolute()
    lease = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    lease.touch()

    def task_for(job: Job) -> Task:
        if not compute.scheduler:
            return Task(partial(_build_shard, job))
        shard = replace(job.shard, files=LocalFiles(folder))  # A worker has another working folder.
        job = replace(job, shard=LeasedShard(**vars(shard), lease=lease))
        paths = [folder / LOCK_NAME]  # The first file of a new store.
        if job.originals and (root := storage(job.originals.root).local):
            paths += [root / file for file in job.originals.files.values()]
        return Task(partial(_check_and_build_shard, job), paths)

    check = Task(partial(_check_stages, stages), task_for(jobs[0]).paths)
    with compute.workers(len(jobs), check) as workers:
        begin(workers.where)
        with progress("Building", sum(len(job.shard.plan.ids) for job in jobs)) as advance:
            for job, _ in workers.run(
                jobs,
                task_for,
                describe=lambda job: f"shard {job.shard.number}",
                before_retry=partial(_mark_crashing_photos, workers.survives),
            ):
                advance(len(job.shard.plan.ids))


def _mark_crashing_photos(survives: Callable[[Task], bool], job: Job) -> Job:
    """Decode each photo in a task of its own, to learn which of them kill a worker."""
    crashing = set()
    if originals := job.originals:
        warn(f"Workers keep dying on shard {job.shard.number}. Trying its photos one by one.")
        for photo_id, file in originals.files.items():
            if not survives(Task(partial(_decode, job.stages.ingest, originals.root / file))):
                crashing.add(photo_id)
    return replace(job, crashing=frozenset(crashing))


def _decode(ingest: Ingest, path: Location, _: WorkerResources) -> None:
    with suppress(Rejected):
        ingest.from_file(path)


def _check_stages(stages: dict[str, Stage], resources: WorkerResources) -> None:
    from foveal.pipeline.building.worker import check_ready  # Here, as it imports torch.

    check_ready(stages, resources)


def _build_shard(job: Job, resources: WorkerResources) -> None:
    from foveal.pipeline.building.worker import build_shard  # Here, as it imports torch.

    build_shard(job, resources)


def _check_and_build_shard(job: Job, resources: WorkerResources) -> None:
    """Each machine of a cluster may lack the weights."""
    _check_stages(job.stages.among(job.unfinished), resources)
    _build_shard(job, resources)
