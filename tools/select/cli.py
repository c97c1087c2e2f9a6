"""The options of `foveal select`."""

import math
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from foveal.runtime.commands import PATH


def _parse_top(_ctx: click.Context, _option: object, text: str | None) -> int | Fraction | None:
    """A number of photos, or a share of them."""
    if text is None:
        return None
    if re.fullmatch(r"\d{1,18}", text) and int(text):
        return int(text)
    if (match := re.fullmatch(r"(\d*\.?\d+) ?%", text)) and 0 < Fraction(match[1]) <= 100:
        return Fraction(match[1]) / 100
    raise click.BadParameter("Give a count such as 500, or a share up to 100% such as 2.5%.")


def _parse_minimum(text: str) -> tuple[str, float]:
    column, _, number = text.rpartition("=")
    if not (column.strip() and re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", number.strip())):
        raise click.BadParameter("Give a column and a number, such as width=1024.")
    return column.strip(), float(number)


@click.command()
@click.argument("scores", type=PATH)
@click.option("--top", metavar="N|P%", callback=_parse_top, help="Keep this many of the best.")
@click.option("--min-score", type=float, help="Keep those that score at least this.")
@click.option(
    "--min",
    "minimums",
    metavar="COLUMN=N",
    type=_parse_minimum,
    multiple=True,
    help="Likewise for any column, as in quality=60 or width=1024. It can be repeated.",
)
@click.option("--rank-by", metavar="COLUMN", default="score", help="What --top goes by.")
@click.option(
    "--best-of-group",
    is_flag=True,
    help="Keep one photo of each burst or set of copies: the best of those that are sharp.",
)
@click.option("--choices", type=PATH, help="Obey the choices that a gallery saved.")
@click.option("--out", type=PATH, required=True, help="A new or empty folder.")
@click.option(
    "--as",
    "form",
    type=click.Choice(["files", "links", "tars", "parquet"]),
    help="[default: the form that they came in]",
)
@click.option(
    "--allow-changed", is_flag=True, help="Accept pictures that changed after the scoring."
)
def select(scores: Path, out: Path, form: str | None, allow_changed: bool, **which: Any) -> None:
    """Copy the best photos or samples in SCORES, a file that `foveal score` wrote.

    Captions, JSON and sidecars go with them. No original is changed or removed.
    """
    from foveal.tools.select.chosen_rows import Rule
    from foveal.tools.select.command import select_best

    if (min_score := which.pop("min_score")) is not None:
        if not math.isfinite(min_score):
            raise click.UsageError("Give --min-score a number.")
        which["minimums"] += (("score", min_score),)
    if (rule := Rule(**which)) == Rule():
        raise click.UsageError(
            "Say which to keep, with --top, --min-score, --min, --best-of-group or --choices."
        )
    if rule.rank_by != "score" and not rule.top:
        raise click.UsageError("--rank-by needs --top. For a threshold, give --min COLUMN=N.")
    select_best(scores, rule, out, form, allow_changed)
