"""The options of the commands that evaluate."""

import os
from pathlib import Path
from typing import Any

import click

from foveal.runtime.commands import (
    PATH,
    comma_separated,
    device_option,
    json_option,
    option_group,
    overwrite_option,
    shards_option,
)
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.storage import Location
from foveal.train.options import split_option, with_torchrun

FORMATS = ("text", "markdown", "latex", "json")

results_options = option_group(
    shards_option,
    split_option,
    click.option("--keep-copies", is_flag=True, help="Count photos whose copies a run trained on."),
    click.option("--photo-column", help="A table's column of ids, file names or paths."),
    click.option(
        "--root",
        metavar="NAME",
        help="The folder in a table's paths that holds the store's photos.  "
        "[default: the name that it had in the build]",
    ),
    click.option(
        "--same-scale/--other-scale",
        default=None,
        help="Whether a table's scores are on the labels' scale.  [default: if they look it]",
    ),
    click.option(
        "--decimal", type=click.Choice(["point", "comma"]), help="A table's decimal mark."
    ),
    click.option("--encoding", help="A table's text encoding.  [default: utf-8]"),
    device_option,
)


def _is_rank_zero() -> bool:
    """As in `distributed`, which would import torch only to evaluate a table."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"


@click.command()
@click.argument("run", type=PATH)
@click.option("--predictions", type=PATH, help="Write each photo's prediction to this CSV file.")
@overwrite_option
@json_option
@results_options
@with_torchrun
def evaluate(
    run: Path,
    shards: Location,
    predictions: Path | None,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Evaluate RUN on shards of any rating scale.

    RUN is a folder from `train run`, a checkpoint file, a built-in model's name, or a table of
    predictions: FILE.csv, or FILE.csv:COLUMN to name its column of scores.
    """
    from foveal.runtime.outputs import check_may_write
    from foveal.runtime.terminal import show_json
    from foveal.shards import open_shards
    from foveal.train.evaluation import report, statistics
    from foveal.train.evaluation.arguments import NOT_CSV_SUFFIXES, Method, results_of
    from foveal.train.evaluation.predictions_csv import write_predictions

    store, method = open_shards(shards), Method.parse(str(run), may_have_name=False)
    if predictions:
        check_may_write(predictions, overwrite, [method.path, shards])
        if predictions.suffix.lower() in NOT_CSV_SUFFIXES:
            raise FovealError(f"--predictions writes CSV. Give {predictions.with_suffix('.csv')}.")
    (results,) = results_of([method], store, **options)
    if not _is_rank_zero():
        return
    if predictions:
        write_predictions(results, predictions)
    (show_json if as_json else report.show_evaluation)(statistics.evaluate(results))


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(), metavar="[NAME=]RUN...")
@click.option("--format", "form", type=click.Choice(FORMATS), help="[default: text]")
@json_option
@click.option(
    "--metrics",
    callback=comma_separated,
    help="The table's columns, such as srcc,emd.  [default: srcc,lcc,mae,accuracy]",
)
@results_options
@with_torchrun
def compare(
    runs: tuple[str, ...],
    shards: Location,
    form: str | None,
    as_json: bool,
    metrics: tuple[str, ...] | None,
    **options: Any,
) -> None:
    """Compare runs and tables of predictions on the same photos, each against the first.

    A RUN is anything that `train evaluate` takes. NAME is its name in the table.
    """
    from foveal.runtime.terminal import show_json
    from foveal.shards import open_shards
    from foveal.train.evaluation import report, statistics
    from foveal.train.evaluation.arguments import Method, results_of
    from foveal.train.metrics import TITLES

    if as_json and form not in (None, "json"):
        raise FovealError(f"--json contradicts --format {form}. Leave one of them out.")
    for metric in metrics or ():
        check_choice("metric", metric, TITLES)
    methods = list(map(Method.parse, runs))
    by_name = {method.name: method for method in methods}
    for method in methods:
        if by_name[method.name] != method:
            raise FovealError(f"Two runs are named {method.name!r}. Give each its own name.")
    results = results_of(methods, open_shards(shards), **options)
    if not _is_rank_zero():
        return
    result = statistics.compare([(m.name, one) for m, one in zip(methods, results, strict=True)])
    if as_json or form == "json":
        show_json(result)
    else:
        report.show_comparison(result, form or "text", metrics)


COMMANDS = evaluate, compare
