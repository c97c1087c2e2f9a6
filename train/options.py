"""Options, and support for torchrun, for every command that trains or evaluates."""

import math
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from foveal.runtime.commands import NameIn, comma_separated, option_group
from foveal.train.settings import OPTIMIZERS, Settings


class Finite(click.FloatRange):
    """A range that also refuses NaN and infinity."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value} is not finite.", param, ctx)


COUNT = click.IntRange(min=1)
SEED = click.IntRange(0, 2**32)
POSITIVE = Finite(min=0, min_open=True)


def seed_list(ctx: click.Context, option: click.Parameter, text: str | None) -> list[int] | None:
    """A click callback that reads `0,1,2`."""
    seeds = comma_separated(ctx, option, text)
    return None if seeds is None else [SEED.convert(click.INT(seed), option, ctx) for seed in seeds]


schedule_options = option_group(
    click.option("--batch-size", type=COUNT, default=Settings.batch_size),
    click.option("--epochs", type=COUNT, help="Epochs in each phase.  [default: the model's own]"),
    click.option("--head-epochs", type=COUNT, help="Epochs with the backbone frozen."),
    click.option("--max-steps", type=COUNT, help="End each phase after this many steps."),
    click.option("--lr", type=POSITIVE, help="The learning rate while the backbone trains."),
    click.option(
        "--head-lr", type=POSITIVE, help="The learning rate while the backbone is frozen."
    ),
    click.option("--optimizer", type=click.Choice(OPTIMIZERS)),
    click.option("--momentum", type=Finite(0, 1), default=Settings.momentum, help="For sgd only."),
    click.option("--weight-decay", type=Finite(min=0)),
)

method_options = option_group(
    click.option(
        "--augment",
        metavar="flip,crop",
        callback=comma_separated,
        help="Mirror training photos at random, crop them slightly, or both.  [default: neither]",
    ),
    click.option(
        "--loss",
        type=NameIn("foveal.train.engine.losses:LOSSES"),
        help="[default: emd, or cross-entropy for a classifier]",
    ),
    click.option(
        "--warmup-steps",
        type=click.IntRange(min=0),
        default=Settings.warmup_steps,
        help="Raise the learning rate from zero over the first steps of each phase.",
    ),
    click.option(
        "--dropout",
        type=Finite(0, 1, max_open=True),
        help="The share of the head's inputs to drop in training.  [default: the model's own]",
    ),
)

protocol_options = option_group(
    click.option(
        "--label-rule",
        type=click.Choice(["mode", "mean"]),
        help="High or low by the most-voted rating, or by the mean.  "
        "[default: mode for column models on AVA's scale, else mean]",
    ),
    click.option(
        "--threshold",
        type=float,
        help="A mean above this is high.  [default: 5 on AVA and Photo.net, else the median]",
    ),
    click.option(
        "--protocol",
        default=Settings.protocol,
        help="store (the splits that the build made), ffven, photonet, or all (none held out).",
    ),
    click.option("--fold", metavar="I/K", help="Cross-validate: test on fold I of K."),
    click.option("--split-seed", default=Settings.split_seed, help="For --protocol and --fold."),
    click.option("--max-variance", type=POSITIVE, help="Leave out photos whose votes vary more."),
    click.option("--keep-copies", is_flag=True, help="Train on copies of held-out photos too."),
)

split_option = click.option(
    "--split",
    default="test",
    callback=comma_separated,
    help="train, val, test or all. Join several with commas.",
)


def with_torchrun(command: Callable[..., None]) -> Callable[..., None]:
    """Under torchrun, run the command inside the process group."""

    @wraps(command)
    def wrapper(**options: Any) -> None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return command(**options)
        from foveal.train import distributed

        with distributed.process_group(options["device"]):
            return command(**options)

    return wrapper
