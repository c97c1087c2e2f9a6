"""Builds one shard: decodes each photo once, runs the unfinished stages and writes their tars.

Threads decode ahead of the device and write behind it. A job can run twice, or be killed at any
point, without harm. Importing torch takes seconds, so a CPU makes `resized` alone without it.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, product
from threading import Semaphore
from typing import TYPE_CHECKING

import cv2
from threadpoolctl import threadpool_limits

from foveal.pipeline.building.job import Job, lost_photo
from foveal.pipeline.building.sharding import OriginalFiles
from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.pipeline.photos.decoding import Reason, Rejected
from foveal.pipeline.photos.photo import Photo, to_square
from foveal.pipeline.stages.base import Stage, run_stages
from foveal.pipeline.stages.resize import Resize
from foveal.runtime.cluster.resources import CPU_COUNT, CPU_WORKER, MAX_WORKERS, WorkerResources
from foveal.runtime.process import tune_malloc
from foveal.runtime.storage import Location, Url, storage
from foveal.runtime.threads import in_batches, map_ahead
from foveal.shards.codec import Array, Member, decode, encode
from foveal.shards.copies.signatures import signature
from foveal.shards.labels import Skip
from foveal.shards.recipe import INGEST, PHOTO
from foveal.shards.shard import PendingTar

if TYPE_CHECKING:
    import torch

RESIZE_BATCH_SIZE = 4

_decoders = DecoderPool()  # Its processes start on first use, and serve every small build.
_decoder_slots = Semaphore(CPU_COUNT)


@dataclass
class Sample:
    """One photo on its way through a job: the inputs read for it, and the members to write."""

    id: str
    digest: str
    photo: Photo | None = None
    views: dict[str, Array] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)


def needs_torch(stages: Mapping[str, Stage], device: str = "cpu") -> bool:
    return device != "cpu" or any(type(stage) is not Resize for stage in stages.values())


def check_ready(stages: dict[str, Stage], resources: WorkerResources) -> None:
    """Fetch or check whatever the stages need on this worker's device."""
    for stage in stages.values():
        stage.check_ready(use_canvas=resources.device != "cpu")


def build_here(jobs: list[Job], stages: dict[str, Stage]) -> Generator[Job]:
    """Build shards on threads that each stand for a CPU worker, and yield each job as it ends."""

    def build(job: Job) -> Job:
        build_shard(replace(job, decoders=_decoders), CPU_WORKER)
        return job

    with ExitStack() as stack:  # It puts the settings back, as this process may go on to train.
        if needs_torch(stages):
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        stack.enter_context(threadpool_limits(1, "blas"))
        yield from map_ahead(build, jobs, threads=MAX_WORKERS, ahead=len(jobs))


def build_shard(job: Job, resources: WorkerResources) -> None:
    """Write the job's tars that are still not fresh."""
    _use_one_blas_thread()
    cv2.setNumThreads(1)
    tune_malloc()
    unfinished = job.shard.unfinished(job.unfinished)
    has_views = any(map(job.shard.receipt, job.stages.among(unfinished)))
    if job.retry or (INGEST in unfinished and has_views):
        # The files may only have been copied or touched. If so, the views that exist stay fresh.
        _write_tars(job, [INGEST], resources)
        unfinished = job.shard.unfinished(job.unfinished)
    if unfinished:
        _write_tars(job, unfinished, resources)


@cache
def _use_one_blas_thread() -> None:
    """Every core has a thread that decodes, and reducing a photo multiplies matrices."""
    threadpool_limits(1, "blas")


def _write_tars(job: Job, names: list[str], resources: WorkerResources) -> None:
    """Run the named stages over the shard in one pass, and write a tar for each."""
    stages = job.stages.among(names)
    tallies: dict[str, Counter[str]] = {name: Counter() for name in stages}
    compute, batch_size = partial(_resize, stages), RESIZE_BATCH_SIZE
    if needs_torch(stages, resources.device):
        from foveal.pipeline.stages.batch import batch_size_for

        device = resources.claim()
        compute = partial(_compute, stages, tallies, device)
        batch_size = batch_size_for(device, job.stages.ingest.working_size)
    with ExitStack() as stack:
        # Ingest is entered last to be finished first: its receipt is what makes the others fresh.
        outputs = {name: stack.enter_context(job.shard.write(name)) for name in reversed(names)}
        if job.originals and INGEST in names:
            samples = _ingest(job, job.originals, outputs[INGEST], resources.threads, batch_size)
        else:
            samples = _load(job, stages, resources.threads, batch_size)
        computed = map_ahead(compute, in_batches(samples, batch_size), threads=1, ahead=1)
        for sample in chain.from_iterable(computed):
            for output in outputs.values():
                output.tar.add(sample.id, sample.digest, sample.members)
        for name, tally in tallies.items():
            outputs[name].tally.update(tally)
            outputs[name].weights = stages[name].weights_digest()


def _ingest(
    job: Job, originals: OriginalFiles, output: PendingTar, threads: int, ahead: int
) -> Iterator[Sample]:
    """Decode the shard's original files. Record skipped photos and signatures in `output`."""

    def ingest(photo_id: str) -> tuple[Sample | None, bytes, Skip | None]:
        file, skip = originals.files.get(photo_id), None
        try:
            if file is None:
                raise Rejected(Reason.MISSING)
            photo, member = _decode(job, originals.root / file)
        except Rejected as reason:
            skip = Skip(photo_id, file or photo_id, str(reason), reason.code)
            if photo_id not in job.keep or not (stored := _stored_copy(job, skip)):
                return None, b"", skip
            photo, member = stored
        sample = Sample(photo_id, photo.digest, photo, members={PHOTO: member})
        return sample, signature(photo.pixels), skip

    if job.decoders is _decoders:
        threads = CPU_COUNT  # So that the last shard keeps every core busy.
    threads = max(threads, storage(originals.root).read_threads)
    for sample, photo_signature, skip in map_ahead(ingest, job.shard.plan.ids, threads, ahead):
        if skip:
            (output.kept if sample else output.skipped).append(skip)
        if sample and sample.photo:
            output.signatures += photo_signature
            output.large += sample.photo.was_large
            yield sample


def _decode(job: Job, path: Location) -> tuple[Photo, Member]:
    if not job.decoders:
        return job.stages.ingest.for_storing(path)
    file = path.read_bytes() if isinstance(path, Url) else str(path)
    with _decoder_slots:
        [result] = job.decoders.map(job.stages.ingest.for_storing, [file])
    if isinstance(result, Rejected):
        raise result
    return result


def _stored_copy(job: Job, skip: Skip) -> tuple[Photo, Member] | None:
    """Fall back on the store's copy of a photo. If that is lost too, stop the build."""
    reason = "missing or damaged"
    if content := job.shard.stored_photo(skip.id):
        try:
            return job.stages.ingest.restore(content)
        except Rejected as rejection:
            if rejection.reason is Reason.BROKEN:
                return None  # It was broken when it was stored.
            reason = str(rejection)
    raise lost_photo(job.shard, skip, reason)


def _load(job: Job, stages: dict[str, Stage], threads: int, ahead: int) -> Iterator[Sample]:
    """Read from finished tars just what the stages need and do not make themselves."""
    shard, ingest = job.shard, job.stages.ingest
    needed = {view for stage in stages.values() for view in stage.reads}
    needed -= {view for stage in stages.values() for view in stage.writes}
    tars = {view: shard.reader(shard.recipe.writer_of(view)) for view in needed}
    index = shard.index(INGEST)

    def load(position: int) -> Sample:
        sample = Sample(index.ids[position], index.digests[position])
        for view, tar in tars.items():
            content = tar.read(view, position)
            if view == PHOTO:
                sample.photo = ingest.from_stored(content)
            else:
                sample.views[view] = decode(content)
        return sample

    return map_ahead(load, range(len(index.ids)), threads, ahead)


def _resize(stages: dict[str, Stage], samples: list[Sample]) -> list[Sample]:
    """Do as `_compute` would on a CPU, for stages that need no torch."""
    for stage, sample in product(stages.values(), samples):
        assert sample.photo
        sample.members[stage.writes[0]] = encode(to_square(sample.photo.image, stage.side))
    return samples


def _compute(
    stages: dict[str, Stage],
    tallies: dict[str, Counter[str]],
    device: "torch.device",
    samples: list[Sample],
) -> list[Sample]:
    """Run the stages on a batch of samples, and add the encoded views to their members."""
    from foveal.pipeline.building.encoding import encode_views
    from foveal.pipeline.stages.batch import Batch, gpu_lock

    batch = Batch.of([sample.photo for sample in samples if sample.photo], device)
    with gpu_lock(device):
        for view in samples[0].views:
            batch.views[view] = batch.stack(sample.views[view] for sample in samples)
        encoded = encode_views(run_stages(stages, batch), in_torch=batch.use_canvas)
    for view, members in encoded.items():
        for sample, member in zip(samples, members, strict=True):
            sample.members[view] = member
    for name, stage in stages.items():
        tallies[name].update(stage.outcomes(batch))
    return samples
