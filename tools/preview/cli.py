"""The options of `foveal preview`."""

from itertools import chain
from pathlib import Path

import click

from foveal.runtime.commands import (
    PATH,
    PATH_OR_URL,
    device_option,
    overwrite_option,
)
from foveal.runtime.storage import Location
from foveal.train.options import COUNT, split_option


@click.command()
@click.argument("paths", type=PATH, nargs=-1)
@click.option("--shards", type=PATH_OR_URL, help="A folder of shards, in place of PATHS.")
@click.option("--run", type=PATH, help="Add predictions by a run, or builtin, beauty or quality.")
@split_option
@click.option("--count", type=COUNT, default=12, help="How many photos' views to show.")
@click.option("--out", type=PATH, default="preview.html")
@overwrite_option
@device_option
def preview(
    paths: tuple[Path, ...],
    shards: Location | None,
    run: Path | None,
    split: tuple[str, ...],
    count: int,
    out: Path,
    overwrite: bool,
    device: str,
) -> None:
    """Write one HTML page that shows the views of shards, or of the photos in PATHS."""
    from foveal.runtime.files import write_if_changed
    from foveal.runtime.outputs import check_may_write
    from foveal.runtime.terminal import show
    from foveal.shards import open_shards

    if bool(paths) == bool(shards):
        raise click.UsageError("Give either --shards or some photos.")

    from foveal.tools.preview.command import preview_photos, preview_store
    from foveal.tools.scoring.preprocess import expand

    check_may_write(out, overwrite, chain(filter(None, (run, shards)), expand(paths)))
    if shards:
        page = preview_store(open_shards(shards), count, run, split, device)
    else:
        page = preview_photos(paths, count, run, device)
    write_if_changed(out, page.html())
    show(f"Wrote {out}.")
