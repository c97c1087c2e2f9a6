"""Works out what a build or a rerun has to do. Nothing here writes to the store."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from foveal.pipeline.building.job import Job, lost_photo
from foveal.pipeline.building.rebuild import LabelsNeeded, keep_groups, read_labels, stored_labels
from foveal.pipeline.building.sharding import OriginalFiles, plan_shards
from foveal.pipeline.building.store_stages import check_absent_stages, configure_stages
from foveal.pipeline.datasets import DatasetSpec
from foveal.pipeline.photos.decoding import is_worth_retrying
from foveal.pipeline.stages.config import Overrides, Stages, in_running_order
from foveal.runtime.errors import FovealError
from foveal.runtime.outputs import check_output_folder
from foveal.runtime.terminal import say
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.copies.signatures import SIGNATURE_BYTES
from foveal.shards.labels import Labels, Skip
from foveal.shards.manifest import Manifest
from foveal.shards.recipe import INGEST, PHOTO, Recipe
from foveal.shards.shard import Shard
from foveal.shards.splits import Proportions
from foveal.shards.store import MANIFEST_NAME, Store, open_shards


@dataclass(frozen=True)
class BuildPlan:
    """The store as it should be, and the jobs that would make it so."""

    store: Store
    jobs: list[Job]
    labels: Labels | None = None  # None leaves the store's labels as they are.
    proportions: Proportions = (0, 0, 0)  # Of train, val and test, for drawing splits.
    originals: OriginalFiles | None = None

    def stage_sizes(self) -> Counter[str]:
        """About how many bytes the jobs would write, by stage."""
        return sum((Counter(job.stage_sizes()) for job in self.jobs), Counter())


def plan_build(
    source: DatasetSpec,
    out: Path,
    views: Sequence[str] | None,
    settings: Overrides,
    limit: int | None,
    *,
    prune: bool = False,
) -> BuildPlan:
    """Plan what `build_shards` does when it is given the same arguments."""
    check_output_folder(out, MANIFEST_NAME)
    existing = open_shards(out) if (out / MANIFEST_NAME).exists() else None
    earlier = existing.manifest if existing else None
    if earlier and earlier.dataset != source.dataset:
        raise FovealError(
            f"{out} holds shards of the data set {earlier.dataset}. Give --out another folder."
        )
    stages = configure_stages(existing, settings, views or ())
    wanted = stages.needed_for(views)
    recipe = _next_recipe(stages, wanted, earlier)

    shards = existing.shards if existing else []
    stored = frozenset(photo for shard in shards for photo in shard.stored_ids())
    keep = frozenset() if prune else stored
    known = stored_labels(existing) if existing else None
    unrated = [known.ids[row] for row in np.flatnonzero(~known.has_label)] if known else []
    with_stored = replace(source, stored_ids=keep, unrated_ids=keep.intersection(unrated))
    try:
        dataset, label_source = read_labels(with_stored, earlier, prune)
    except LabelsNeeded as error:
        has_label_options = source != DatasetSpec(source.dataset, source.root)
        changes_photos = prune or INGEST in settings or has_label_options
        if not existing or changes_photos or not all(map(Shard.ingested, shards)):
            raise
        say(f"Keeping the store's photos, labels and splits as they are. {error}")
        return _plan_without_originals(existing, stages, wanted)
    labels = dataset.labels
    if not labels:
        raise nothing_stored(dataset.skipped)
    for note in dataset.notes:
        say(note)

    files = {photo: file for photo, file in zip(labels.ids, dataset.files, strict=True) if file}
    originals = OriginalFiles(source.root.absolute(), files, dataset.listed)
    _check_removals(out, stored, labels, originals, prune)
    shard_plans = plan_shards(earlier.plan if earlier else [], labels.ids, originals, limit)
    planned = {photo for shard in shard_plans for photo in shard.ids}
    if len(planned) < len(labels):
        labels = labels.take([row for row, photo in enumerate(labels.ids) if photo in planned])
    if known:
        labels = keep_groups(labels, known, dataset.proportions)
    manifest = Manifest(
        dataset=source.dataset,
        scale=dataset.scale,
        protocol=dataset.protocol.text,
        split_source=dataset.protocol.source,
        recipe=recipe,
        requested=in_running_order(wanted, earlier.requested if earlier else []),
        plan=shard_plans,
        skipped=dataset.skipped,
        beyond_limit=len(dataset.labels) - len(labels),
        label_source=label_source,
    )
    store = Store(out, manifest)
    jobs = [_job_from_originals(shard, stages, wanted, originals, keep) for shard in store.shards]
    check_absent_stages(stages, existing, store, wanted, jobs)
    jobs = [job for job in jobs if job.unfinished]
    return BuildPlan(store, jobs, labels, dataset.proportions, originals)


def plan_rerun(store: Store, stage: str, settings: Overrides) -> BuildPlan:
    """Plan one stage, the built stages that depend on it, and any stale inputs of theirs."""
    stages = configure_stages(store, settings, [stage])
    stage, recipe = stages.name_of(stage), stages.recipe
    affected = recipe.depending_on(stage)
    if others := [name for name in settings if name not in affected]:
        raise FovealError(f"Rerunning {stage} leaves {others[0]} alone, so --set cannot change it.")
    built = set(store.manifest.requested).difference(stages.absent)
    rerun = [name for name in affected if name == stage or name in built]
    wanted = recipe.needed_for(view for name in rerun for view in recipe.stages[name].writes)
    return _plan_without_originals(store, stages, wanted)


def nothing_stored(skipped: list[Skip]) -> FovealError:
    """The error for a data set whose photos were all skipped."""
    examples = summarize_names([f"{skip.file} ({skip.reason})" for skip in skipped])
    return FovealError(
        f"No photo can be stored. Check the photos' folder and --labels. Skipped: {examples}."
    )


def _plan_without_originals(store: Store, stages: Stages, wanted: list[str]) -> BuildPlan:
    """Plan the wanted stages from the store's tars. Its photos and labels stay as they are."""
    recipe = _next_recipe(stages, wanted, store.manifest)
    requested = in_running_order(wanted, store.manifest.requested)
    planned = Store(store.folder, replace(store.manifest, recipe=recipe, requested=requested))
    jobs = [_job_from_tars(shard, stages, wanted) for shard in planned.shards]
    check_absent_stages(stages, store, planned, wanted, jobs)
    return BuildPlan(planned, [job for job in jobs if job.unfinished])


def _next_recipe(stages: Stages, wanted: list[str], earlier: Manifest | None) -> Recipe:
    """A stage that is not built now keeps its stored version, so that its tars stay readable."""
    specs, stored = stages.recipe.stages, earlier.recipe.stages if earlier else {}
    for name in stored.keys() - wanted:
        specs[name] = replace(specs[name], version=stored[name].version)
    return Recipe(specs)


def _check_removals(
    out: Path, stored: frozenset[str], labels: Labels, originals: OriginalFiles, prune: bool
) -> None:
    """Name the photos that will go. If most are gone, --root or --labels is likely wrong."""
    gone = stored.difference(originals.files)
    if 2 * len(gone) > len(stored) and not prune:
        raise FovealError(
            f"{len(gone):,} of the {len(stored):,} photos in {out} have no file or no row. Check "
            "the photos' folder and --labels, give --out another folder or, to remove them, add "
            "--prune."
        )
    if removed := sorted(gone.difference(labels.ids) if gone else ()):
        count, lack = pluralize(len(removed), "photo"), "file or row" if prune else "row"
        say(f"Removing {count} with no {lack}: {summarize_names(removed)}.")


def _job_from_originals(
    shard: Shard, stages: Stages, wanted: list[str], originals: OriginalFiles, keep: frozenset[str]
) -> Job:
    """A shard's job, in which ingest may read the user's files. `keep` must not leave the store."""
    retry = _has_photos_to_retry(shard, originals, keep)
    unfinished = wanted if retry else shard.unfinished(wanted)
    if INGEST not in unfinished:
        return Job(shard, stages, unfinished)
    keep = keep.intersection(shard.plan.ids)
    if shard.files.size(shard.tar_name(INGEST)) is None:
        for photo in sorted(keep):
            if not (stamp := originals.stamp(photo)) or stamp[0] == 0:
                raise lost_photo(shard, Skip(photo, photo, "missing or empty"), "missing")
    return Job(shard, stages, unfinished, originals.only(shard.plan.ids), keep=keep, retry=retry)


def _job_from_tars(shard: Shard, stages: Stages, wanted: list[str]) -> Job:
    """A shard's job without ingest, whose tar may be damaged if no stage needs the photos."""
    unfinished = shard.unfinished(wanted)
    later = stages.among(unfinished)
    needs_photos = any(PHOTO in stage.reads for stage in later.values())
    if INGEST in unfinished and (needs_photos or not shard.ingested()):
        raise FovealError(
            f"{shard.tar_path(INGEST)} has to be made from the original photos. Run the "
            "store's `pipeline build-shards` command again, with any --set that you want."
        )
    return Job(shard, stages, list(later))


def _has_photos_to_retry(shard: Shard, originals: OriginalFiles, keep: frozenset[str]) -> bool:
    """Whether ingest has to run again although its tar is fresh.

    It does if the signatures are lost, if --prune removes a photo that was kept without its
    original, or if a photo failed for a reason that may pass, such as a lack of memory.
    """
    if not (receipt := shard.ingested()):
        return False
    if shard.files.size(shard.signatures_name) != receipt.count * SIGNATURE_BYTES:
        return True
    return any(skip.id not in keep for skip in receipt.kept) or any(
        skip.id in originals.files and is_worth_retrying(skip.reason, skip.code)
        for skip in receipt.skipped + receipt.kept
    )
