"""The options of `foveal select`."""

import click


@click.command(hidden=True)
def select() -> None:
    raise NotImplementedError
