"""The store: its format, writing, reading and streaming. It knows no stage and no model."""

from foveal.shards.reader import Dataset
from foveal.shards.store import Store, open_shards

__all__ = ["Dataset", "Store", "open_shards"]
