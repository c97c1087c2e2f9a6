import numpy as np
import pytest

from foveal.pipeline.datasets import DatasetSpec, read_dataset
from foveal.runtime.errors import FovealError
from foveal.shards.splits import PHOTONET_PROPORTIONS, hash_splits
from tests.pipeline.datasets.copies import read, reasons, scores, touch


def table(ids):
    """Every vote in row n is for rating n, so a score shows which row a photo was given."""
    rows = (
        f"{n} {photo_id} 99 1.5 0.2 {' '.join('5' if k == n else '0' for k in range(1, 8))}\r\n"
        for n, photo_id in enumerate(ids, 1)
    )
    return "".join(rows)


def read_copy(root, ids, stems, **options):
    touch(root, *(f"images/{stem}.jpg" for stem in stems))
    dataset = read("photonet", root, table(ids), **options)
    return dataset, dict(zip(dataset.files, dataset.labels.scores.tolist(), strict=True))


def test_the_real_layout(reference_data):
    dataset = read_dataset(DatasetSpec("photonet", reference_data / "oasis"))
    expected = np.loadtxt(reference_data / "oasis" / "photonet_dataset.txt", dtype=str)
    assert dataset.files == [f"images/{photo_id}.jpg" for photo_id in expected[:, 1]]
    np.testing.assert_array_equal(dataset.labels.votes, expected[:, 5:].astype(float))
    assert dataset.labels.splits == hash_splits(expected[:, 1], PHOTONET_PROPORTIONS, seed=0)


def test_the_histogram_is_trusted_and_the_mean_stands_in_for_it(tmp_path):
    touch(tmp_path, "images/10.jpg", "images/20.jpg", "images/30.jpg")
    rows = table([10, 10]) + f"3 20 4 5.25 1{' -1' * 7}\n4 30 0 -1 -1{' -1' * 7}\n"
    dataset = read("photonet", tmp_path, rows)
    assert scores(dataset) == {"10": 1, "20": 5.25}
    assert dataset.labels.has_votes.tolist() == [True, False]
    assert reasons(dataset) == [("10", "repeated id"), ("30", "no votes")]


@pytest.mark.parametrize(
    ("stems", "expected"),
    [
        ([2, 3, 50, 60], {2: 1, 3: 2, 50: 3, 60: 4}),
        (["2-md", "3-md", 50], {"2-md": 1, "3-md": 2, 50: 3}),
        ([1, 2, 3, 4], {1: 1, 2: 2, 3: 3, 4: 4}),
        # Id 2 is absent, and its row must not fall back to the stray 1.jpg.
        ([1, 3, 50, 60], {3: 2, 50: 3, 60: 4}),
        # Index 1 is absent, and its row must not fall back to 2.jpg.
        ([2, 3, 4], {2: 2, 3: 3, 4: 4}),
        ([2, 3], {2: 1, 3: 2}),
    ],
)
def test_one_naming_holds_for_the_whole_folder(tmp_path, stems, expected):
    dataset, found = read_copy(tmp_path, [2, 3, 50, 60], stems)
    assert found == {f"images/{stem}.jpg": row for stem, row in expected.items()}
    assert dataset.labels.ids == [["2", "3", "50", "60"][row - 1] for row in expected.values()]


def test_a_naming_that_cannot_be_told_is_asked_for(tmp_path):
    with pytest.raises(FovealError, match="--photo-column id or --photo-column index"):
        read_copy(tmp_path, [2, 1], [1, 2])
    assert read_copy(tmp_path, [2, 1], [], photo_column="id")[1]["images/1.jpg"] == 2
    assert read_copy(tmp_path, [2, 1], [], photo_column="index")[1]["images/1.jpg"] == 1
