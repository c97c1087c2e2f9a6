"""The `foveal` command. Each subcommand imports what it needs, so that --help answers at once."""

from pathlib import Path
from typing import Any

import click

from foveal.runtime.cluster.compute import Compute
from foveal.runtime.commands import (
    PATH,
    Commands,
    NameIn,
    comma_separated,
    compute_options,
    overwrite_option,
)
from foveal.tools.bench.cli import bench
from foveal.tools.fit.cli import fit
from foveal.tools.info import info
from foveal.tools.preview.cli import preview
from foveal.tools.reproduce.cli import reproduce
from foveal.tools.score.cli import score
from foveal.tools.select.cli import select
from foveal.tools.stars.cli import stars
from foveal.train.builtin import COMBINED


@click.group(cls=Commands)
@click.version_option(package_name="foveal")
def main() -> None:
    """Score photos with aesthetics models. `pipeline` builds shards, and `train` trains models."""


for command in score, select, stars, fit, preview, info, reproduce, bench:
    main.add_command(command)


@main.command()
@click.option("--out", type=PATH, default="out/demo", help="The folder to write into.")
@compute_options(remote=False)
def demo(out: Path, compute: Compute) -> None:
    """Build, train and evaluate on sample photos with synthetic votes."""
    from foveal.tools.demo import run_demo

    run_demo(out, compute)


@main.command()
@click.argument("run", type=PATH, default=COMBINED)
@click.option("--out", type=PATH, default="model.onnx")
@overwrite_option
def export(run: Path, out: Path, overwrite: bool) -> None:
    """Write RUN as ONNX that takes resized 8-bit RGB and returns the distribution.

    RUN can also be a built-in model: builtin, which is the default, beauty, quality or fast.
    """
    from foveal.runtime.terminal import show
    from foveal.tools.export import export

    difference = export(run, out, overwrite=overwrite)
    show(f"Wrote {out}. In onnxruntime its scores are within {difference:.4f} of {run}'s.")


@main.command()
@click.option("--shards", type=PATH, required=True, help="The folder of shards.")
@click.option("--model", type=NameIn("foveal.train.models:MODELS"), default="siglip")
@click.option("--backbone", help="As in `train run`.")
@click.option("--views", callback=comma_separated, help="As in `train run`.")
@compute_options(per_gpu=False)
def features(shards: Path, compute: Compute, **options: Any) -> None:
    """Compute a model's frozen features ahead of training, here or on a Dask cluster."""
    from foveal.runtime.terminal import show
    from foveal.tools.features import compute_features
    from foveal.train.settings import Settings

    show(f"The features are in {compute_features(shards, Settings(**options), compute)}.")


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that makes Tab complete `foveal`, `pipeline` and `train`.

    \b
    bash, zsh:  eval "$(foveal completion bash)"
    fish:       foveal completion fish | source
    """
    from click.shell_completion import get_completion_class

    from foveal.pipeline.cli import main as pipeline
    from foveal.train.cli import main as train

    script = get_completion_class(shell)
    assert script
    for name, group in {"foveal": main, "pipeline": pipeline, "train": train}.items():
        click.echo(script(group, {}, name, f"_{name.upper()}_COMPLETE").source())
