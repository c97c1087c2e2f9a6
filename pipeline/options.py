"""The command-line options that set stages' parameters and say how to read labels."""

from typing import Any

import click

from foveal.runtime.commands import PATH_OR_URL, option_group
from foveal.runtime.errors import FovealError


def _parse_settings(_context: object, _option: object, settings: list[str]) -> dict[str, Any]:
    """Group `stage.field=value` settings by stage."""
    parsed: dict[str, dict[str, str]] = {}
    for setting in settings:
        target, equals, value = setting.partition("=")
        stage, dot, field = target.partition(".")
        if not (equals and dot):
            raise FovealError(f"--set takes stage.field=value, not {setting!r}.")
        parsed.setdefault(stage, {})[field] = value
    return parsed


settings_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="STAGE.FIELD=VALUE",
    callback=_parse_settings,
    help="Set a stage's parameter. The store remembers it; `status` lists them all.",
)
one_star_option = click.option(
    "--one-star",
    type=click.Choice(["score", "unrated"]),
    help="What one star means in darktable, which gives it to every photo on import.",
)
label_options = option_group(  # Each is a field of `DatasetSpec`.
    click.option(
        "--labels",
        multiple=True,
        type=PATH_OR_URL,
        help="A table of scores, pairs or choices. Repeat it to give several.  "
        "[default: found in the photos' folder]",
    ),
    click.option(
        "--test-list", type=PATH_OR_URL, help="AVA's test ids.  [default: generic_test.jpgl]"
    ),
    click.option("--scale", metavar="LOW-HIGH", help="The range of your own ratings, such as 1-5."),
    click.option(
        "--photo-column", help="The column that names each photo; on Photo.net, id or index."
    ),
    click.option(
        "--label-column", help="The column of labels, or a histogram's columns with commas."
    ),
    click.option("--direction", metavar="higher|lower", help="Which labels are the better ones."),
    click.option("--zero", metavar="score|unrated", help="What a rating of 0 means."),
    click.option(
        "--rater-column",
        help="The column that says who voted (or none), or each rater's column with commas.",
    ),
    click.option("--rater", help="Use only this rater's ratings."),
    click.option(
        "--pair-columns",
        help="A table of pairs' columns, as WINNER,LOSER or A,B,WINNER or A,B,VOTES_A,VOTES_B.",
    ),
    click.option("--winner-codes", help="What a winner's codes mean, such as 1=a,0=b,2=tie."),
    click.option("--split-column", help="The column that holds train, val or test, or none."),
    click.option("--split-codes", help="What its codes mean, such as 0=train,1=val,2=test."),
    click.option(
        "--val-share",
        metavar="SHARE",
        help="Where the labels give no validation photos, draw this share of train, such as 10%.",
    ),
    click.option(
        "--decimal", metavar="point|comma", help="The decimal mark, if 1,234 is ambiguous."
    ),
    click.option("--encoding", help="The table's encoding, if it is not UTF-8."),
)
