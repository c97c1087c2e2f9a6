"""Runs a build's jobs: a few in this process, and more on workers, which a photo may crash."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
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

SMALL_BUILD = 64  # Photos. So few do not repay the seconds that a cluster takes to start.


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
    if not _is_small_cpu_build(jobs, compute):
        _run_on_workers(jobs, stages, compute, begin)
        return
    from foveal.pipeline.building.worker import build_here  # Here, as it imports torch.

    _check_stages(stages, WorkerResources("cpu", 1))
    begin("cpu")
    with closing(build_here(jobs)) as finished:
        _show_progress(jobs, finished)


def _is_small_cpu_build(jobs: list[Job], compute: Compute) -> bool:
    if compute.scheduler or compute.workers_per_gpu or _photo_count(jobs) > SMALL_BUILD:
        return False
    if any(job.originals and not storage(job.originals.root).local for job in jobs):
        return False  # The pool of decoders reads no URL.
    if compute.device != "auto" or shutil.which("nvidia-smi"):
        return compute.device == "cpu"  # Without importing torch, which a GPU's workers do.
    from foveal.runtime.devices import CPU, find_devices

    return find_devices("auto") == [CPU]


def _photo_count(jobs: list[Job]) -> int:
    return sum(len(job.shard.plan.ids) for job in jobs)


def _show_progress(jobs: list[Job], finished: Iterable[Job]) -> None:
    with progress("Building", _photo_count(jobs)) as advance:
        for job in finished:
            advance(len(job.shard.plan.ids))


def _run_on_workers(
    jobs: list[Job], stages: dict[str, Stage], compute: Compute, begin: Callable[[str], None]
) -> None:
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
        mark = partial(_mark_crashing_photos, workers.survives)
        results = workers.run(jobs, task_for, lambda job: f"shard {job.shard.number}", mark)
        _show_progress(jobs, (job for job, _ in results))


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
