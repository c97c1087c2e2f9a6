"""Small data sets on disk. A photo with a known suffix is not opened, so empty files do."""

from foveal.pipeline.datasets import DatasetSpec, read_dataset


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read(dataset, root, table, name="table.csv", **options):
    (root / name).write_bytes(table.encode() if isinstance(table, str) else table)
    return read_dataset(DatasetSpec(dataset, root, [root / name], **options))


def reasons(dataset):
    return sorted((skip.id, skip.reason) for skip in dataset.skipped)


def scores(dataset):
    return dict(zip(dataset.labels.ids, dataset.labels.scores.tolist(), strict=True))
