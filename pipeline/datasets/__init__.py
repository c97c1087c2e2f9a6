"""Reads a data set's labels and finds its photos."""

from dataclasses import replace

from foveal.pipeline.datasets.benchmarks import read_ava, read_photonet
from foveal.pipeline.datasets.dataset import FOR_PAIRS, Dataset, DatasetSpec
from foveal.pipeline.datasets.folder import read_folder
from foveal.pipeline.datasets.splits import draw_validation
from foveal.pipeline.photos.listing import find_photos, list_files
from foveal.runtime.errors import FovealError, check_choice
from foveal.runtime.text import pluralize
from foveal.shards.splits import with_groups

DATASETS = {"ava": read_ava, "photonet": read_photonet, "folder": read_folder}
CHOICES = {"decimal": "point comma", "direction": "higher lower", "zero": "score unrated"}


def read_dataset(source: DatasetSpec) -> Dataset:
    """Check the options, list the files under the root, and call the data set's reader."""
    check_choice("data set", source.dataset, DATASETS)
    for name, choices in CHOICES.items():
        if given := getattr(source, name):
            check_choice(f"--{name}", given, choices.split())
    if source.dataset != "folder":
        own = "scale", "direction", "zero", "rater", "rater_column", *FOR_PAIRS
        source.refuse(own, "is for your own labels.")
    if source.test_list and source.dataset != "ava":
        raise FovealError("--test-list is for AVA. Give the table a split column instead.")
    if source.stars_only and source.labels:
        raise FovealError("Give --stars or --labels, not both.")
    root = source.root
    try:
        listing, listed = list_files(root)
        files = [prefix + name for prefix, names in listing.items() for name in names]
        photos = find_photos(root, files)
        dataset = DATASETS[source.dataset](source, listing, photos)
    except OSError as error:
        problem = f"Cannot read {error.filename or root}: {error.strerror}."
        raise FovealError(f"{problem} Check the path and its permissions.") from None
    if source.val_share:
        dataset = draw_validation(dataset, source.val_share)
        dataset.notes.append(f"Drew {source.val_share} of the training photos for validation.")
    if (labels := dataset.labels).pairs:
        dataset = replace(dataset, labels=with_groups(labels, labels.groups, dataset.proportions))
    tables = {table.name for table in dataset.tables}
    others = [f for f in set(files).difference(photos) if f.split("/")[-1] not in tables]
    if others := [file for file in others if not file.lower().endswith(".xmp")]:
        count = pluralize(len(others), "file")
        dataset.notes.append(f"Not photos: {count}, such as {min(others)}.")
    return replace(dataset, listed=listed)
