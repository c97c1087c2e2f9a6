"""Reads containers: the WebDataset tars and Parquet files that hold a data set's samples.

A container is named by its path or URL, as in the `path` column of the scores. Nothing here imports
torch, and nothing that a container holds is run, unpickled or opened as a path.
"""

from collections.abc import Iterator

from foveal.shards.containers.parquet import is_parquet, read_parquet
from foveal.shards.containers.sample import Sample
from foveal.shards.containers.tar import is_tar, read_tar


def is_container(path: str) -> bool:
    return is_tar(path) or is_parquet(path)


def read_samples(path: str, image_column: str | None = None) -> Iterator[Sample]:
    """Stream a container's samples. Raises FovealError if it is damaged or cut short."""
    return read_parquet(path, image_column) if is_parquet(path) else read_tar(path)
