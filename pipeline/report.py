"""Tells users what a store holds, and what a build would do."""

from collections import defaultdict

from rich.filesize import decimal

from foveal.pipeline.building.planning import BuildPlan
from foveal.runtime.terminal import show, show_table
from foveal.runtime.text import pluralize, summarize_names
from foveal.shards.shard import State
from foveal.shards.status import Status


def show_summary(status: Status) -> None:
    """Print how many photos are stored, and which were skipped and why."""
    counts = {"stored": status.stored, "skipped": len(status.skipped)}
    unusual = {"not built yet": status.pending, "left out by --limit": status.beyond_limit}
    counts |= {name: count for name, count in unusual.items() if count}
    parts = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    size = decimal(sum(stage.bytes for stage in status.stages.values()))
    show(f"Read {pluralize(status.read, 'row')}: {parts}. {size} of fresh tars.")

    files_by_reason = defaultdict(list)
    for skip in status.skipped:
        files_by_reason[f"skipped, {skip.reason}"].append(skip.file)
    for skip in status.kept:
        files_by_reason[f"kept without its original, {skip.reason}"].append(skip.file)
    for reason, files in files_by_reason.items():
        show(f"  {reason}: {len(files):,} ({summarize_names(files)})")
    if copies := status.copies:
        examples = summarize_names([" = ".join(group[:4]) for group in copies])
        groups = pluralize(len(copies), "group")
        show(f"  near copies: {sum(map(len, copies)):,} in {groups} ({examples})")
    if status.pairs:
        counts_text = ", ".join(f"{count:,} {name}" for name, count in status.pairs.items())
        show(f"  pairs: {counts_text} as their photos are not stored in one split")
    for name, stage in status.stages.items():
        if stage.tally:
            show(f"  {name}: " + ", ".join(f"{n:,} {word}" for word, n in stage.tally.items()))
        if stage.shards[State.STALE]:
            show(f"  {name}: stale in {pluralize(stage.shards[State.STALE], 'shard')}")


def show_status(status: Status) -> None:
    """Print the photos in each split and each stage's shards in each state, then the summary."""
    show(f"Data set {status.dataset}, with {status.scale}. Splits: {status.protocol}.")
    show(f"Photos: {', '.join(f'{count:,} {split}' for split, count in status.splits.items())}.")
    rows = []
    for name, stage in status.stages.items():
        parameters = " ".join(f"{field}={value}" for field, value in stage.parameters.items())
        rows.append([name, *stage.shards.values(), decimal(stage.bytes), parameters])
    show_table(["stage", *State, "size", "parameters"], rows)
    show_summary(status)


def show_estimate(plan: BuildPlan) -> None:
    """Print how much a build would write, for --dry-run."""
    if sizes := plan.stage_sizes():
        show_table(["stage", "size"], ([name, decimal(size)] for name, size in sizes.items()))
    photos = sum(len(job.shard.plan.ids) for job in plan.jobs)
    show(
        f"Would write about {decimal(sizes.total())} for {pluralize(photos, 'photo')} in "
        f"{pluralize(len(plan.jobs), 'shard')}, to {plan.store.folder}."
    )
