"""The options of `foveal stars`."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from foveal.pipeline.options import one_star_option
from foveal.runtime.commands import PATH


def _parse_percentiles(_context: object, _option: object, text: str) -> list[float]:
    try:
        cuts = [float(part.strip().removesuffix("%")) for part in text.split(",")]
    except ValueError:
        cuts = []
    if len(cuts) != 4 or not all(low <= high for low, high in pairwise([0, *cuts, 100])):
        raise click.BadParameter("Give four rising numbers from 0 to 100, such as 30,60,85,95.")
    if cuts[-1] <= 1:
        raise click.BadParameter("Give percentages, such as 30,60,85,95, and not fractions.")
    return cuts


@click.command()
@click.argument("files", metavar="SCORES", type=PATH, nargs=-1, required=True)
@click.option(
    "--percentiles",
    default="20,40,60,80",
    callback=_parse_percentiles,
    help="Where 2, 3, 4 and 5 stars begin, among the shots in SCORES.",
)
@click.option("--choices", type=PATH, help="Write the ratings and rejections that a gallery saved.")
@click.option(
    "--adobe",
    "for_adobe",
    is_flag=True,
    help="Also write photo.xmp beside raw files, for Lightroom, Bridge and Capture One.",
)
@one_star_option
@click.option(
    "--claim", is_flag=True, help="Give photos in place of SCORES. Their stars become yours."
)
@click.option(
    "--darktable-library",
    metavar="FILE",
    help="darktable's library.db, or '' for none. It is only read.  [default: found]",
)
@click.option("--allow-changed", is_flag=True, help="Accept photos that changed after the scoring.")
@click.option("--dry-run", is_flag=True, help="List what would be written, and write nothing.")
def stars(
    files: tuple[Path, ...],
    percentiles: list[float],
    choices: Path | None,
    claim: bool,
    allow_changed: bool,
    **how: Any,
) -> None:
    """Give the photos in SCORES one to five stars, in XMP sidecars for photo programs.

    SCORES is a file that `foveal score` wrote. Your own ratings are kept, and no photo is changed.
    """
    from foveal.tools.stars.command import Writer, claim_stars, give_stars

    if len(files) > 1 and not claim:
        raise click.UsageError("Give one file of scores, or give photos and --claim.")
    if claim and choices:
        raise click.UsageError("Give --choices with a file of scores, and not with --claim.")
    writer = Writer(**how)
    if claim:
        claim_stars(files, writer)
    else:
        give_stars(files[0], choices, percentiles, allow_changed, writer)
