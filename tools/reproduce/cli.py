"""The options of `foveal reproduce`."""

from pathlib import Path
from typing import Any

import click

from foveal.runtime.commands import PATH, device_option, shards_option
from foveal.runtime.storage import Location
from foveal.train.options import protocol_options, schedule_options, seed_list


@click.command()
@shards_option
@click.option("--out", type=PATH, default="runs/reproduce", help="The folder for runs and tables.")
@click.option("--paper", type=click.Choice(["ffven", "multicolumn", "both"]), default="both")
@click.option("--backbone", type=click.Choice(["vgg19", "vgg16"]), default="vgg19")
@click.option("--seeds", default="0", callback=seed_list, help="Such as 0,1,2.")
@click.option("--plan", is_flag=True, help="List the runs and their status, and stop.")
@schedule_options
@protocol_options
@device_option
def reproduce(
    shards: Location,
    out: Path,
    paper: str,
    backbone: str,
    seeds: list[int],
    plan: bool,
    device: str,
    **options: Any,
) -> None:
    """Train what the two papers' tables need, and write the tables as Markdown and CSV."""
    from foveal.shards import open_shards
    from foveal.train.settings import Settings

    store = open_shards(shards)  # A wrong folder is refused before torch is imported.

    from foveal.tools.reproduce.command import reproduce
    from foveal.tools.reproduce.experiments import Experiments

    experiments = Experiments(store, out, Settings(**options), seeds, device)
    reproduce(experiments, paper, backbone, only_plan=plan)
