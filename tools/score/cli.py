"""The options of `foveal score`."""

from pathlib import Path
from typing import Any

import click

from foveal.runtime.cluster.compute import Compute
from foveal.runtime.commands import PATH, compute_options, overwrite_option
from foveal.tools.score.output import Output
from foveal.tools.score_files.writer import choose_format
from foveal.tools.scorer import PRECISIONS
from foveal.train.builtin import NAMES
from foveal.train.options import COUNT


@click.command()
@click.argument(
    "paths", type=click.Path(allow_dash=True), nargs=-1, required=True, metavar="[RUN] PATHS..."
)
@click.option(
    "--model", type=click.Choice(NAMES), help="A built-in model.  [default: builtin, with no RUN]"
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json", "jsonl"]),
    help="[default: from the suffix of --out, else table]",
)
@click.option("--sort", is_flag=True, help="Best first.")
@click.option("--top", type=COUNT, help="Only this many of the best.")
@click.option(
    "--out",
    type=PATH,
    help="Write to this .csv, .json, .jsonl, .parquet, .xlsx or .txt file. "
    "If interrupted, the same command resumes.",
)
@overwrite_option
@click.option(
    "--groups/--no-groups",
    default=None,
    help="Add the column `group`, which copies and bursts share.  "
    "[default: for photo files, except in a table]",
)
@click.option("--features", is_flag=True, help="Add the backbone's features, in Parquet.")
@click.option(
    "--cache/--no-cache",
    default=None,
    help="Keep features, so that no photo's are computed twice.  [default: for photo files]",
)
@click.option("--image-column", help="The column of images, in Parquet that has several.")
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="auto",
    help="auto is int8 for SigLIP on a CPU, and else bfloat16 where that is fast.",
)
@compute_options()
def score(
    paths: tuple[str, ...],
    model: str | None,
    form: str | None,
    out: Path | None,
    image_column: str | None,
    precision: str,
    cache: bool | None,
    compute: Compute,
    **output: Any,
) -> None:
    """Score the photos in PATHS.

    A path is a photo, a WebDataset tar, a Parquet file, a folder of these, a store or a pack. Tars
    and Parquet may be URLs. 'data/{000..099}.tar' is a pattern, and - reads paths from stdin.

    With no RUN, the built-in model gives each photo's beauty, its technical quality, and a score
    that combines them.
    """
    scores_out = Output(choose_format(form, out), out, **output)  # Checked before torch is loaded.

    from foveal.tools.score.arguments import split_arguments
    from foveal.tools.score.command import score_photos
    from foveal.tools.score.inputs import open_inputs

    run, photos = split_arguments(paths, model)
    with open_inputs(photos, image_column) as inputs:
        score_photos(inputs, run, model, precision, compute, scores_out, cache)
