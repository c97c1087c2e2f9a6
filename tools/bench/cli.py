"""The options of `foveal bench`."""

from typing import Any

import click

from foveal.runtime.commands import PATH, comma_separated, device_option, json_option
from foveal.train.options import COUNT


@click.command()
@click.option(
    "--jobs",
    default="build,train-ffven,score,score-siglip,score-siglip-camera",
    callback=comma_separated,
    help="The jobs to time, or all. A wrong name lists them.",
)
@click.option("--photos", type=COUNT, help="How many.  [default: by job, and more on a GPU]")
@click.option(
    "--root", type=PATH, help="Use photos from this folder, each once, not synthetic ones."
)
@click.option("--batch-size", type=COUNT, default=16, help="For training.")
@click.option("--baseline/--no-baseline", default=True, help="Also time the plain baseline.")
@click.option("--steady/--whole", default=None, help="Leave out start-up.  [default: on a GPU]")
@json_option
@device_option
def bench(as_json: bool, **options: Any) -> None:
    """Time Foveal beside a plain baseline. Scratch files go to $TMPDIR."""
    from foveal.runtime.terminal import show_json
    from foveal.tools.bench.command import run_bench, show_bench

    result = run_bench(**options)
    (show_json if as_json else show_bench)(result)
