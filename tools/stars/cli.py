"""The options of `foveal stars`."""

import click


@click.command(hidden=True)
def stars() -> None:
    raise NotImplementedError
