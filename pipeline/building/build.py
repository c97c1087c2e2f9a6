"""Runs a build that `planning` has planned: locks the store, runs the jobs and saves the labels."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from foveal.pipeline.building.grouping import group_new_photos
from foveal.pipeline.building.planning import BuildPlan, nothing_stored, plan_build, plan_rerun
from foveal.pipeline.building.running import run_jobs
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.stages.config import Overrides, in_running_order
from foveal.runtime.cluster.compute import THIS_MACHINE, Compute
from foveal.runtime.errors import FovealError
from foveal.runtime.files import lock_folder
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.storage import on_disk
from foveal.runtime.terminal import say
from foveal.runtime.text import pluralize
from foveal.shards.shard import Shard
from foveal.shards.status import status_of
from foveal.shards.store import MANIFEST_NAME, Store, open_shards


def build_shards(
    source: DatasetSpec,
    out: Path,
    *,
    views: Sequence[str] | None = None,
    settings: Overrides | None = None,
    limit: int | None = None,
    prune: bool = False,
    regroup: bool = False,
    compute: Compute = THIS_MACHINE,
) -> Store:
    """Bring a store up to date with a data set, building only what is missing or stale.

    Args:
        source: The data set's photos, and how to read its labels.
        out: The store's folder, which need not exist yet.
        views: The views to build. By default, all of them.
        settings: Parameters by stage, such as `{"interest": {"layer": "layer4"}}`.
        limit: Add photos only until the store holds this many.
        prune: Remove stored photos whose original files are gone or unreadable.
        regroup: Find every photo's copies and bursts anew. Drawn splits may then change.
        compute: The device and the workers. By default, those of this machine.
    """
    check_output_folder(out, MANIFEST_NAME)  # Before the lock, which would leave its file there.
    with lock_folder(out):
        plan = plan_build(source, out, views, settings or {}, limit, prune=prune)
        return run_build(plan, compute, regroup=regroup)


def run_build(plan: BuildPlan, compute: Compute, *, regroup: bool = False) -> Store:
    """Carry out a plan of `plan_build`. The caller has held the store's lock since before that."""
    _run(plan, compute)
    group_new_photos(plan, regroup)
    if not any(receipt and receipt.count for receipt in map(Shard.ingested, plan.store.shards)):
        raise nothing_stored(status_of(plan.store).skipped)
    return plan.store


def run_stage(
    folder: Path, stage: str, settings: Overrides, compute: Compute = THIS_MACHINE
) -> Store:
    """Rerun a stage and those that depend on it, from the store in `folder` alone."""
    open_shards(folder)  # Before the lock, which would leave its file in a wrong folder.
    with lock_folder(folder):
        plan = plan_rerun(open_shards(folder), stage, settings)
        _run(plan, compute)
    return plan.store


def _run(plan: BuildPlan, compute: Compute) -> None:
    def begin(where: str) -> None:
        """This follows the workers' own checks, so that a wrong option changes nothing."""
        _save(plan)
        names = in_running_order(*(job.unfinished for job in plan.jobs))
        say(f"Building {', '.join(names)} for {pluralize(len(plan.jobs), 'shard')} on {where}.")

    if plan.jobs:
        _check_space(plan)
        run_jobs(plan.jobs, compute, begin)
    else:
        _save(plan)
        say("Every tar is up to date.")


def _save(plan: BuildPlan) -> None:
    """Write the manifest and labels, and delete the shards that have no photos left."""
    plan.store.save(plan.labels)
    for shard in plan.store.all_shards:
        if not shard.plan.ids:
            shard.delete()


def _check_space(plan: BuildPlan) -> None:
    needed = sum(job.growth() for job in plan.jobs)
    free = shutil.disk_usage(on_disk(plan.store.folder)).free
    if needed > free:
        raise FovealError(
            f"This needs about {decimal(needed)}, and the disk of {plan.store.folder} has "
            f"{decimal(free)} free. Free some space, or build less with --views or --limit."
        )
