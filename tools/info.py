"""The options of `foveal info`."""

import click


@click.command(hidden=True)
def info() -> None:
    raise NotImplementedError
