"""Hands jobs to a cluster, a task for each shard, and outlives the workers that die of them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distributed import Client, KilledWorker, as_completed

from foveal.pipeline.cluster import local_cluster, run_job
from foveal.pipeline.decoding import Rejected
from foveal.pipeline.jobs import Job
from foveal.pipeline.stages.ingest import Ingest
from foveal.pipeline.worker import Workplace
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import progress, warn


def run_jobs(jobs: list[Job], places: list[Workplace]) -> None:
    total = sum(len(job.shard.plan.ids) for job in jobs)
    with (
        progress("Building", total) as advance,
        local_cluster(min(len(places), len(jobs))) as client,
    ):
        while jobs:
            futures = {client.submit(run_job, job, places, pure=False): job for job in jobs}
            fatal = []
            for future in as_completed(futures, loop=client.loop):
                try:
                    future.result()
                    advance(len(futures[future].shard.plan.ids))
                except KilledWorker:
                    fatal.append(futures[future])
            jobs = [_without_deadly_photos(client, job) for job in fatal]


def _without_deadly_photos(client: Client, job: Job) -> Job:
    """Decode each photo in a task of its own, to learn which of them kill a worker."""
    deadly = set()
    if (originals := job.originals) and not job.deadly:
        warn(f"Shard {job.shard.number} keeps killing its worker. Trying its photos one by one.")
        for photo_id, file in originals.files.items():
            try:
                client.submit(
                    _decode, job.stages.ingest, originals.root / file, pure=False
                ).result()
            except KilledWorker:
                deadly.add(photo_id)
    if not deadly:
        raise FovealError(
            f"Workers keep dying on shard {job.shard.number}, and no photo is to blame. They may "
            "be out of memory. What was finished is kept: free some and run the same command again."
        )
    return replace(job, deadly=frozenset(deadly))


def _decode(ingest: Ingest, path: Path) -> None:
    with suppress(Rejected):
        ingest.from_file(path)
