"""The options of `foveal fit`."""

from pathlib import Path
from typing import Any

import click

from foveal.pipeline.options import label_options, one_star_option
from foveal.runtime.cluster.compute import Compute
from foveal.runtime.commands import PATH, compute_options, json_option


@click.command()
@click.argument("photos", type=PATH)
@click.option("--out", type=PATH, default="runs/fit", help="The run's folder.")
@click.option(
    "--init",
    metavar="[builtin|beauty|quality|fast|none|RUN]",
    help="What to start from.  [default: as in the last fit, else builtin]",
)
@click.option(
    "--stars", "stars_only", is_flag=True, help="Learn from the photos' stars, and from no table."
)
@click.option("--prune", is_flag=True, help="Forget photos whose files or rows are gone.")
@json_option
@compute_options(remote=False)
@one_star_option
@label_options
def fit(
    photos: Path,
    out: Path,
    init: str | None,
    prune: bool,
    as_json: bool,
    compute: Compute,
    **labels: Any,
) -> None:
    """Learn a model from the rated photos in the folder PHOTOS, and say how good it is.

    The ratings come from a table of scores or pairs, from a gallery's file of choices, or from the
    stars that you set in a photo program. Repeat the command after rating more photos: it reads
    only the new ones, and keeps to the same table or stars until you give --labels or --stars.
    """
    from foveal.pipeline.datasets import DatasetSpec
    from foveal.runtime.terminal import show, show_json
    from foveal.runtime.text import command
    from foveal.tools.fit.command import fit_folder
    from foveal.tools.fit.verdict import in_words

    source = DatasetSpec("folder", photos, stars=True, keep_scale=False, **labels)
    report = fit_folder(source, out, init, prune, compute)
    if as_json:
        show_json(report)
        return
    for line in in_words(report):
        show(line)
    show(f"The run is in {out}. Next: {command('foveal', 'score', out, photos, '--sort')}")
