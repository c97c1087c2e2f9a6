"""The options of `make builtin`."""

from pathlib import Path

import click

from foveal.runtime.commands import PATH, Commands
from foveal.runtime.terminal import progress
from foveal.tools.remake_builtin.distil import distil
from foveal.tools.remake_builtin.heads import fit_heads
from foveal.tools.remake_builtin.pictures import download, read_ratings, synthesize
from foveal.train.builtin import COMBINED, FOLDER, PARTS
from foveal.train.checkpoints.builtin import load_builtin


@click.group(cls=Commands, invoke_without_command=True, subcommand_metavar="")
@click.option("--data", type=PATH, default="data", help="The folder for pictures. It holds live/.")
@click.option("--work", type=PATH, default="out/builtin", help="The folder for stores and runs.")
@click.option("--out", type=PATH, default=FOLDER, help="The folder for the checkpoints.")
@click.option("--only-fast", is_flag=True, help="Keep the other models, and distil from them.")
def main(data: Path, work: Path, out: Path, only_fast: bool) -> None:
    """Remake the built-in models."""
    rated = read_ratings()
    with progress("Fetching pictures", len(rated)) as advance:
        for picture in rated:
            download(picture, data)
            advance(1)
    inputs = rated, synthesize(rated, data), data, work
    made = {} if only_fast else fit_heads(*inputs)
    teacher = made or {name: load_builtin(name) for name in (COMBINED, *PARTS)}
    made |= distil(teacher, *inputs)
    out.mkdir(parents=True, exist_ok=True)
    for name, checkpoint in made.items():
        checkpoint.save(out / f"{name}.pt")


if __name__ == "__main__":
    main()
