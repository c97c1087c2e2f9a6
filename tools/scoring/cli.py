"""The options of `foveal score`."""

from pathlib import Path
from typing import Any

import click

from foveal.runtime.commands import (
    PATH,
    device_option,
    overwrite_option,
)
from foveal.train.builtin import NAMES
from foveal.train.options import COUNT


@click.command()
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="[RUN] PATHS...")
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
@device_option
def score(
    paths: tuple[Path, ...],
    model: str | None,
    form: str | None,
    device: str,
    out: Path | None,
    **output: Any,
) -> None:
    """Score the photos in PATHS, which are files or folder trees.

    With no RUN, the built-in model gives each photo's beauty, its technical quality, and a score
    that combines them. Its beauty head is for research only, and `--model quality` is for any use.
    """
    from foveal.tools.scoring.formats import choose_format

    form = choose_format(form, out)

    from foveal.tools.scoring.arguments import split_arguments
    from foveal.tools.scoring.command import Output, score_photos

    run, photos = split_arguments(paths, model)
    score_photos(run, photos, Output(form, file=out, **output), device, model)
