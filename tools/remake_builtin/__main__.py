"""The options of `make builtin`."""

from pathlib import Path

import click

from foveal.runtime.commands import PATH, Commands
from foveal.runtime.terminal import progress
from foveal.tools.remake_builtin.heads import remake
from foveal.tools.remake_builtin.pictures import download, read_ratings
from foveal.train.builtin import FOLDER


@click.group(cls=Commands, invoke_without_command=True, subcommand_metavar="")
@click.option("--data", type=PATH, default="data", help="The folder for pictures. It holds live/.")
@click.option("--work", type=PATH, default="out/builtin", help="The folder for stores and runs.")
@click.option("--out", type=PATH, default=FOLDER, help="The folder for the checkpoints.")
def main(data: Path, work: Path, out: Path) -> None:
    """Remake the built-in models."""
    rated = read_ratings()
    with progress("Fetching pictures", len(rated)) as advance:
        for picture in rated:
            download(picture, data)
            advance(1)
    remake(rated, data, work, out)


if __name__ == "__main__":
    main()
