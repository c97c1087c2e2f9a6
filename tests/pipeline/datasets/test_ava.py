import json
from collections import Counter

import numpy as np
import pytest

from foveal.pipeline.datasets import DatasetSpec, read_dataset
from foveal.pipeline.datasets.splits import OFFICIAL_PROTOCOL
from foveal.runtime.errors import FovealError
from tests.pipeline.datasets.copies import read, reasons, touch

VOTES = [1, 3, 12, 30, 51, 30, 12, 3, 1, 0]
COUNTS = ",".join(map(str, VOTES))


def ava_txt(ids):
    return "".join(f"{n} {i} {COUNTS.replace(',', ' ')} 1 22 1396\n" for n, i in enumerate(ids, 1))


def headings(stem, first=1):
    return ",".join(f"{stem}{n}" for n in range(first, first + 10))


def test_the_eight_real_forms_give_the_same_distributions(reference_data):
    forms = sorted((reference_data / "labels").iterdir())
    expected = np.loadtxt(reference_data / "labels" / "AVA.txt")
    counts = expected[:, 2:12]
    assert len(forms) == 8
    for form in forms:
        labels = read_dataset(DatasetSpec("ava", reference_data / "oasis", [form])).labels
        assert labels.ids == [f"{photo_id:.0f}" for photo_id in expected[:, 1]]
        shares = labels.votes / labels.votes.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(shares, counts / counts.sum(axis=1, keepdims=True))
        assert labels.scores[0] == 5


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("a.txt", ava_txt([7]).replace("\n", " \r\n")),
        ("a.txt", "AVA photo ratings\n\n" + ava_txt([7])),
        ("a.csv", f"7,{COUNTS}"),
        ("a.csv", f"image_id,{headings('score', 2)},tag1,tag2,tag3\n7.0,{COUNTS},1,2,3"),
        ("a.csv", f"id,image_id,{headings('rating_')}\n0,7,{COUNTS}"),
        ("a.csv", f"img_name,MOS,{headings('c')}\n7.jpg,9.9,{COUNTS}"),
        ("a.json", json.dumps([{"image_id": 7, "label": VOTES}])),
    ],
)
def test_label_forms(tmp_path, name, table):
    touch(tmp_path, "images/7.jpg", "images/0.jpg", "images/1.jpg")
    labels = read("ava", tmp_path, table, name).labels
    assert (labels.ids, labels.votes.tolist(), labels.scores[0]) == (["7"], [VOTES], 5)


@pytest.mark.parametrize(
    "folder", ["", "images/", "image/", "ava_images/", "AVA_dataset/images/images/"]
)
def test_layouts(tmp_path, folder):
    touch(tmp_path, f"{folder}7.jpg", "a_thumbnails/7.jpg", "AVA_dataset/tags.txt")
    (tmp_path / "AVA_dataset/AVA.txt").write_text(ava_txt([7]))
    assert read_dataset(DatasetSpec("ava", tmp_path)).files == [f"{folder}7.jpg"]


def test_every_row_of_a_partial_copy_is_accounted_for(tmp_path):
    touch(tmp_path, "images/7.jpg", "images/9.jpg", "images/11.jpg")
    table = ava_txt([5, 7, 7]) + f"4 9 {'0 ' * 10}1 2 3\n5 11 0 4 8"
    dataset = read("ava", tmp_path, table)
    assert dataset.labels.ids == ["7"]
    assert {skip.reason: skip.file for skip in dataset.skipped} == {
        "missing": "5.jpg",
        "repeated id": "table.csv, line 3",
        "no votes": "table.csv, line 4",
        "incomplete votes": "table.csv, line 5",
    }


def test_a_row_number_is_not_taken_for_the_id(tmp_path):
    touch(tmp_path, *(f"images/{n}.jpg" for n in (1, 2, 3, 70)))
    table = f"id,dpc,{headings('c')}\n" + "".join(f"{n},{n}0,{COUNTS}\n" for n in range(1, 8))
    with pytest.raises(FovealError, match=r"row number.*--photo-column"):
        read("ava", tmp_path, table)
    dataset = read("ava", tmp_path, table, photo_column="dpc")
    assert (dataset.labels.ids, len(reasons(dataset))) == (["70"], 6)


@pytest.fixture
def ids(tmp_path):
    touch(tmp_path, *(f"images/{n}.jpg" for n in range(2000)))
    return range(2000)


@pytest.mark.parametrize("folder", ["", "aesthetics_image_lists/"])
def test_the_official_list_and_the_official_column_split_alike(tmp_path, ids, folder):
    rows = "".join(f"{n},{COUNTS},{2 if n < 100 else 0}\n" for n in ids)
    by_column = read("ava", tmp_path, f"image,{headings('c')},official_split\n{rows}")
    touch(tmp_path, f"{folder}generic_test.jpgl")
    (tmp_path / folder / "generic_test.jpgl").write_text("".join(f"{n}\r\n" for n in range(100)))
    by_list = read("ava", tmp_path, ava_txt(ids))
    splits = by_list.labels.splits
    assert splits == by_column.labels.splits
    assert by_list.protocol.text == by_column.protocol.text == "AVA's official test list"
    assert splits[:100] == ["test"] * 100
    assert Counter(splits[100:]) == pytest.approx({"train": 1805, "val": 95}, abs=25)


def test_without_a_list_a_hash_splits_and_says_so(tmp_path, ids):
    whole, part = (read("ava", tmp_path, ava_txt(some)) for some in (ids, ids[::-3]))
    expected = {"train": 1752, "val": 92, "test": 156}
    assert Counter(whole.labels.splits) == pytest.approx(expected, abs=35)
    assert part.labels.splits == whole.labels.splits[::-3]
    assert "--test-list" in whole.notes[0]


def test_a_given_test_list_is_used_and_checked(tmp_path):
    touch(tmp_path, "images/7.jpg")
    mine = tmp_path / "mine.txt"
    mine.write_text("7.jpg\n")
    assert read("ava", tmp_path, ava_txt([7]), test_list=mine).labels.splits == ["test"]
    mine.write_text("7\n8 9\n")
    with pytest.raises(FovealError, match="line 2: '8 9'"):
        read("ava", tmp_path, ava_txt([7]), test_list=mine)


def test_what_is_absent_is_named(tmp_path):
    with pytest.raises(FovealError, match=r"no folder.*holds the photos"):
        read_dataset(DatasetSpec("ava", tmp_path / "absent"))
    with pytest.raises(FovealError, match=r"no AVA\.txt.*--labels"):
        read_dataset(DatasetSpec("ava", tmp_path))
    with pytest.raises(FovealError, match=r"looked for '7' among 0.*photos' folder"):
        read("ava", tmp_path, ava_txt([7]))
    with pytest.raises(FovealError, match="needs 10 columns of votes"):
        read("ava", tmp_path, "image,mos\n7,5.2")


def test_a_stores_test_ids_and_photos_stand_in_for_their_files(tmp_path):
    touch(tmp_path, "images/7.jpg")
    dataset = read(
        "ava",
        tmp_path,
        ava_txt([7, 8, 9]),
        stored_protocol=OFFICIAL_PROTOCOL,
        test_ids=["8", "9", "5"],
        stored_ids=["8"],
    )
    assert (dataset.files, dataset.labels.splits[1]) == (["images/7.jpg", ""], "test")
    assert (dataset.test_ids, dataset.proportions) == (["5", "8", "9"], (0.95, 0.05, 0))
    assert "1 of the test list's 3 ids are usable." in dataset.notes


def test_votes_must_give_the_mean_beside_them(tmp_path):
    touch(tmp_path, "images/7.jpg", "images/8.jpg")
    with pytest.raises(FovealError, match=r"line 2: '6'.*not the mean"):
        read("ava", tmp_path, f"image,MOS,{headings('c')}\n7,6,{COUNTS}\n8,6,{COUNTS}")
