"""Reads a data set's labels and finds its photos, without opening them."""

from collections.abc import Callable
from dataclasses import replace

from foveal.pipeline.datasets.ava import read_ava
from foveal.pipeline.datasets.dataset import Dataset, Source
from foveal.pipeline.datasets.folder import read_folder
from foveal.pipeline.datasets.listing import Listing, list_objects, walk
from foveal.pipeline.datasets.photonet import read_photonet
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.urls import Listed, Location, Url

__all__ = ["DATASETS", "Dataset", "Source", "read_dataset"]

DATASETS: dict[str, Callable[[Source, Listing], Dataset]] = {
    "ava": read_ava,
    "photonet": read_photonet,
    "folder": read_folder,
}


def read_dataset(source: Source) -> Dataset:
    check_choice("data set", source.dataset, DATASETS)
    if source.decimal:
        check_choice("--decimal", source.decimal, ("point", "comma"))
    if source.scale and source.dataset != "folder":
        raise FovealError(f"The scale of {source.dataset} is fixed. Leave out --scale.")
    if source.test_list and source.dataset != "ava":
        raise FovealError("--test-list is for AVA. Give the table a split column instead.")
    try:
        listing, listed = _list(source.root)
        return replace(DATASETS[source.dataset](source, listing), listed=listed)
    except OSError as error:
        raise FovealError(
            f"Cannot read {error.filename or source.root}: {error.strerror}. "
            "Check the path and its permissions."
        ) from None


def _list(root: Location) -> tuple[Listing, dict[str, Listed]]:
    if isinstance(root, Url):
        if listed := root.objects():
            return list_objects(listed), listed
    elif root.is_dir():
        return dict(walk(root)), {}
    raise FovealError(f"There is no folder {root}. Give --root the photos' folder.")
