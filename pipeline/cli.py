"""The `pipeline` command. Each subcommand imports what it needs, so that --help answers at once."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

from foveal.pipeline.options import label_options, settings_option
from foveal.runtime.commands import (
    PATH,
    PATH_OR_URL,
    Commands,
    NameIn,
    comma_separated,
    compute_options,
    json_option,
    shards_option,
)
from foveal.runtime.storage import Location, storage


@click.group(cls=Commands)
@click.version_option(package_name="foveal")
def main() -> None:
    """Turn rated photos into shards of views."""


@main.command("build-shards")
@click.option("--dataset", type=click.Choice(["ava", "photonet", "folder"]), required=True)
@click.option(
    "--root", type=PATH_OR_URL, help="The photos' folder or s3:// URL.  [default: data/DATASET]"
)
@click.option("--out", type=PATH, help="The folder of shards.  [default: data/DATASET-shards]")
@click.option("--views", callback=comma_separated, help="Only these, such as enhanced,crop0.")
@settings_option
@click.option(
    "--limit", type=click.IntRange(min=1), help="Add photos until the store holds this many."
)
@click.option(
    "--prune", is_flag=True, help="Remove stored photos whose originals are gone or unreadable."
)
@click.option(
    "--regroup", is_flag=True, help="Find all copies and bursts anew. Drawn splits may change."
)
@click.option("--dry-run", is_flag=True, help="Estimate the size on disk, and write nothing.")
@compute_options()
@label_options
def build_shards(
    dataset: str, root: Location | None, out: Path | None, dry_run: bool, **options: Any
) -> None:
    """Build every view that is missing or stale."""
    from foveal.pipeline import report
    from foveal.pipeline.building import build, planning
    from foveal.pipeline.datasets import DatasetSpec
    from foveal.shards.status import status_of

    label_names = options.keys() & {field.name for field in fields(DatasetSpec)}
    labels = {name: options.pop(name) for name in label_names}
    source = DatasetSpec(dataset, root or Path("data", dataset), **labels)
    out = out or Path("data", f"{dataset}-shards")
    if dry_run:
        to_build = {name: options[name] for name in ("views", "settings", "limit", "prune")}
        report.show_estimate(planning.plan_build(source, out, **to_build))
    else:
        report.show_summary(status_of(build.build_shards(source, out, **options)))


@main.command("run-stage")
@click.argument("stage", type=NameIn("foveal.pipeline.stages:STAGES"))
@click.option("--shards", type=PATH, required=True, help="The folder of shards.")
@settings_option
@compute_options()
def run_stage(stage: str, shards: Path, **options: Any) -> None:
    """Rerun one stage with new parameters, and what depends on it.

    The original photos are not needed.
    """
    from foveal.pipeline import report
    from foveal.pipeline.building import build
    from foveal.shards.status import status_of

    report.show_summary(status_of(build.run_stage(shards, stage, **options)))


@main.command()
@shards_option
@json_option
def status(shards: Location, as_json: bool) -> None:
    """Show what is fresh, stale and skipped."""
    from foveal.pipeline.report import show_status
    from foveal.runtime.terminal import show_json
    from foveal.shards import open_shards
    from foveal.shards.status import status_of

    store_status = status_of(open_shards(shards))
    if as_json:
        show_json(asdict(store_status))
    else:
        show_status(store_status)


@main.command()
@shards_option
@json_option
def verify(shards: Location, as_json: bool) -> None:
    """Check every byte, and mark bad tars for the next build to repair."""
    from foveal.runtime.terminal import show, show_json
    from foveal.shards import open_shards, verify

    checked, problems = verify.verify(open_shards(shards))
    if as_json:
        show_json({"checked": checked, "bad": problems})
    else:
        for path, problem in problems.items():
            show(f"{path}: {problem}")
        show(f"{checked - len(problems):,} of {checked:,} tars are intact.")
    if problems:
        raise click.ClickException(
            f"Some tars are bad. To repair them, {storage(shards).rebuild_advice}."
        )


@main.command()
@shards_option
@click.option("--views", callback=comma_separated, required=True, help="Such as enhanced,crop0.")
@click.option("--out", type=PATH_OR_URL, required=True, help="The tars' folder or s3:// URL.")
@click.option(
    "--jpeg",
    type=click.IntRange(1, 100),
    is_flag=False,
    flag_value=90,
    metavar="[QUALITY]",
    help="Pack images as JPEG, of quality 90 unless given. It erases part of what enhance adds.",
)
@click.option("--overwrite", is_flag=True, help="Replace a different pack in --out.")
@click.option("--keep-copies", is_flag=True, help="Keep training copies of held-out photos.")
def pack(
    shards: Location, views: tuple[str, ...], out: Location, jpeg: int | None, **flags: bool
) -> None:
    """Join views and votes into WebDataset tars, by split, that need no Foveal."""
    from foveal.pipeline.packs import pack
    from foveal.runtime.terminal import show
    from foveal.runtime.text import pluralize
    from foveal.shards import open_shards

    store = open_shards(shards)
    tars = pack.pack(store, views, out, jpeg_quality=jpeg, **flags)["tars"]
    photos = pluralize(sum(tars.values()), "photo")
    show(f"Packed {photos} into {pluralize(len(tars), 'tar')} in {out}.")
