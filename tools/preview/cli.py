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
@click.option("--run", type=PATH, help="Add predictions by a run, or by a built-in model.")
@split_option
@click.option("--count", type=COUNT, default=12, help="How many photos' views to show.")
@click.option("--thumbnails", type=COUNT, default=1000, help="The most photos in a gallery.")
@click.option("--image-column", help="As in `foveal score`, for scores that do not record it.")
@click.option("--allow-changed", is_flag=True, help="Show photos that changed after scoring.")
@click.option("--out", type=PATH, default="preview.html")
@overwrite_option
@device_option
def preview(
    paths: tuple[Path, ...],
    shards: Location | None,
    run: Path | None,
    split: tuple[str, ...],
    count: int,
    thumbnails: int,
    image_column: str | None,
    allow_changed: bool,
    out: Path,
    overwrite: bool,
    device: str,
) -> None:
    """Write one HTML page about scores, photos or shards.

    \b
    foveal preview scores.csv              a ranked gallery, to choose photos in
    foveal preview photos/ --run RUN       the same, scoring the photos first
    foveal preview photos/                 the views of photos, or of --shards DIR
    foveal preview --shards DIR --run RUN  a run's metrics and errors
    """
    from foveal.runtime.files import write_if_changed
    from foveal.runtime.outputs import check_may_write
    from foveal.runtime.terminal import show
    from foveal.shards import open_shards
    from foveal.tools.preview.score_files import is_score_file, preview_scores, scored_files

    if bool(paths) == bool(shards):
        raise click.UsageError("Give a file of scores, or either --shards or some photos.")
    if len(paths) == 1 and is_score_file(paths[0]):
        if run:
            raise click.UsageError(f"--run is for photos or --shards, and {paths[0]} is neither.")
        check_may_write(out, overwrite, chain(paths, scored_files(paths[0])))
        page = preview_scores(paths[0], thumbnails, image_column, allow_changed)
    else:
        from foveal.pipeline.photos.expand import expand
        from foveal.tools.preview.command import preview_photos, preview_store, score_and_preview

        check_may_write(out, overwrite, chain(filter(None, (run, shards)), expand(paths)))
        if shards:
            page = preview_store(open_shards(shards), count, run, split, device)
        elif run:
            page = score_and_preview(paths, count, run, thumbnails, device)
        else:
            page = preview_photos(paths, count, device)
    write_if_changed(out, page.html())
    show(f"Wrote {out}.")
