"""The options of the commands that evaluate."""

from pathlib import Path

import click

from foveal.runtime.commands import (
    PATH,
    device_option,
    json_option,
    overwrite_option,
    shards_option,
)
from foveal.runtime.storage import Location
from foveal.train.options import split_option
from foveal.train.torchrun import with_torchrun


@click.command()
@click.argument("run", type=PATH)
@shards_option
@split_option
@click.option("--predictions", type=PATH, help="Write each photo's prediction to this CSV file.")
@click.option("--keep-copies", is_flag=True, help="Count photos whose copies RUN trained on.")
@overwrite_option
@json_option
@device_option
@with_torchrun
def evaluate(
    run: Path,
    shards: Location,
    split: tuple[str, ...],
    predictions: Path | None,
    keep_copies: bool,
    overwrite: bool,
    as_json: bool,
    device: str,
) -> None:
    """Evaluate RUN: a run's folder, a checkpoint file, or builtin, beauty or quality."""
    from foveal.runtime.outputs import check_may_write
    from foveal.runtime.terminal import show_json
    from foveal.shards import open_shards

    store = open_shards(shards)
    if predictions:
        check_may_write(predictions, overwrite, [run, shards])

    from foveal.train.engine import distributed
    from foveal.train.evaluation import report, statistics
    from foveal.train.evaluation.predictions import predict

    predicted = predict(run, store, split, device, keep_copies=keep_copies)
    if not distributed.is_rank_zero():
        return
    if predictions:
        report.write_predictions(predicted, predictions)
    (show_json if as_json else report.show_evaluation)(statistics.evaluate(predicted))


@click.command()
@click.argument("runs", type=PATH, nargs=2)
@shards_option
@split_option
@json_option
@device_option
@with_torchrun
def compare(
    runs: tuple[Path, Path], shards: Location, split: tuple[str, ...], as_json: bool, device: str
) -> None:
    """Say whether two RUNS differ by more than noise, on the same photos."""
    from foveal.runtime.terminal import show_json
    from foveal.shards import open_shards
    from foveal.train.engine import distributed
    from foveal.train.evaluation import report, statistics
    from foveal.train.evaluation.predictions import predict

    store = open_shards(shards)
    first, second = (predict(run, store, split, device) for run in runs)
    if distributed.is_rank_zero():
        (show_json if as_json else report.show_comparison)(statistics.compare(first, second))


COMMANDS = evaluate, compare
