"""The `train` command. Each subcommand imports what it needs, so that --help answers at once."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from foveal.runtime import plugins
from foveal.runtime.commands import (
    PATH,
    Commands,
    NameIn,
    comma_separated,
    device_option,
    shards_option,
)
from foveal.runtime.storage import Location
from foveal.train.evaluation.cli import COMMANDS
from foveal.train.options import (
    SEED,
    method_options,
    protocol_options,
    schedule_options,
    seed_list,
    with_torchrun,
)
from foveal.train.settings import Settings


@click.group(cls=Commands, commands=COMMANDS)
@click.version_option(package_name="foveal")
def main() -> None:
    """Train and evaluate aesthetics models on shards."""


@main.command()
@shards_option
@click.option("--out", type=PATH, help="The run's folder.  [default: runs/MODEL]")
@click.option("--model", type=NameIn("foveal.train.models:MODELS"), help="[default: ffven]")
@click.option(
    "--backbone",
    help="For the column models: vgg19 (the default), vgg16 or alexnet. "
    "For siglip and dinov2: any in timm.",
)
@click.option(
    "--views", callback=comma_separated, help="What siglip and dinov2 see.  [default: resized]"
)
@click.option(
    "--init", type=PATH, help="Start from this run or built-in model, on any rating scale."
)
@click.option("--tap", type=click.IntRange(1, 4), help="FF-VEN's shallow block.  [default: 3]")
@click.option(
    "--fine-tune/--no-fine-tune",
    default=None,
    help="Whether siglip also trains its backbone.  [default: no]",
)
@click.option("--seed", type=SEED, default=Settings.seed)
@click.option("--seeds", callback=seed_list, help="Train once with each seed, such as 0,1,2.")
@click.option(
    "--folds", type=click.IntRange(2, 1000), metavar="K", help="Cross-validate: train all K folds."
)
@schedule_options
@method_options
@protocol_options
@device_option
@click.option(
    "--overwrite", is_flag=True, help="Replace the run in --out, once the new one is finished."
)
@click.option(
    "--save-every", type=click.FloatRange(min=0), default=60, help="Seconds between checkpoints."
)
@with_torchrun
def run(
    shards: Location,
    out: Path | None,
    init: Path | None,
    folds: int | None,
    seeds: list[int] | None,
    device: str,
    overwrite: bool,
    save_every: float,
    **options: Any,
) -> None:
    """Train a model. The same command resumes a run, and with more --epochs extends it."""
    from foveal.runtime.terminal import show
    from foveal.runtime.text import command
    from foveal.shards import open_shards

    store = open_shards(shards)

    from foveal.train import distributed
    from foveal.train.runs.launch import train
    from foveal.train.runs.launch_series import train_series
    from foveal.train.runs.lookup import load_run
    from foveal.train.runs.plan import inherit_architecture

    chosen = {name: value for name, value in options.items() if value is not None}
    settings, earlier = Settings(**chosen), load_run(init) if init else None
    if earlier:
        settings = inherit_architecture(earlier, settings, chosen)
    out = out or Path("runs", settings.model)
    launch = partial(train_series, folds=folds, seeds=seeds) if folds or seeds else train
    card = launch(
        store,
        settings,
        out,
        device=device,
        overwrite=overwrite,
        save_seconds=save_every,
        init=earlier,
    )
    if distributed.is_rank_zero():
        split = () if card.photos["test"] else ("--split", "all")
        code = plugins.options()
        evaluation = command("train", "evaluate", out, "--shards", shards, *split, *code)
        show(f"The run is in {out}. Next: {evaluation}")
