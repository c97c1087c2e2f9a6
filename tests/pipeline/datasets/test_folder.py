import math
from collections import Counter
from unicodedata import normalize

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from foveal.pipeline.datasets import DatasetSpec, read_dataset
from foveal.pipeline.datasets.ratings import rounded_range
from foveal.runtime.errors import FovealError
from foveal.shards.labels import Scale
from tests.pipeline.datasets.copies import read, reasons, scores, touch


@pytest.fixture
def root(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg")
    return tmp_path


def two_rows(header, a, b):
    return f"photo,{header}\na.jpg,{a}\nb.jpg,{b}\n"


@pytest.mark.parametrize(
    ("table", "options", "kind", "ratings", "expected"),
    [
        (("vote_0,vote_1,vote_2", "2,0,2", "0,0,4"), {}, "votes", (0, 1, 2), [1, 2]),
        (("1,0,-1", "3,0,1", "0,0,4"), {}, "votes", (-1, 0, 1), [0.5, -1]),
        (("1 star,2 stars,3 stars,mean", "1,,1,2", ",,4,3"), {}, "votes", (1, 2, 3), [2, 3]),
        (("c2,c3,c4", "2,0,2", "0,0,4"), {"scale": "0-10"}, "votes", (0, 5, 10), [5, 10]),
        (("meh,ok", "1,1", "0,4"), {"label_column": "meh,ok"}, "votes", (1, 2), [1.5, 2]),
        (("MOS,mos_std,width", "1.2,1,9", "4.8,1,9"), {}, "score", range(1, 6), [1.2, 4.8]),
        (("Note", 3, 97), {"label_column": "note"}, "score", range(0, 101, 10), [3, 97]),
        (("score", 0, 1), {"scale": "-3-3"}, "score", range(-3, 4), [0, 1]),
        (("label", "Good", "BAD"), {}, "binary", (0, 1), [1, 0]),
        (("keep", 0, 1.0), {}, "binary", (0, 1), [0, 1]),
    ],
)
def test_kinds_of_label(root, table, options, kind, ratings, expected):
    dataset = read("folder", root, two_rows(*table), **options)
    assert dataset.scale == Scale(kind, tuple(ratings))
    assert dataset.labels.scores.tolist() == expected
    assert dataset.labels.votes.shape == (2, len(ratings))
    assert dataset.labels.has_votes.tolist() == [kind == "votes"] * 2
    assert str(dataset.scale) in dataset.notes[0]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (("score,rating", "1,2", "3,4"), {}, "'score', 'rating'.*--label-column"),
        (("rating1,rating2,rating3", "1,2,3", "3,4,5"), {}, "--rater-column"),
        (("c2,c3,c4", "2,0,2", "0,0,4"), {}, "--scale 1-3 or --scale 2-4"),
        (("c1,c2,c4", "2,0,2", "0,0,4"), {}, "even steps"),
        (("c1,c2,c3", "1,0,1", "0,-2,4"), {}, "line 3: '-2' in 'c2'"),
        (("score", 3, 7), {"scale": "1-5"}, "line 3: '7'.*--scale"),
        (("score", 3, 7), {"scale": "9-1"}, "not LOW-HIGH"),
        (("score", 3, 3), {}, "only score.*--scale"),
        (("score", 3, 4), {"label_column": "mark"}, "no column 'mark'.*photo, score"),
        (("label", "good", "fine"), {}, "line 3: 'fine'"),
        (("score,split", "3,0", "4,1"), {}, "line 2: '0'.*train, val or test"),
    ],
)
def test_doubtful_labels_are_refused_with_the_remedy(root, table, options, message):
    with pytest.raises(FovealError, match=message):
        read("folder", root, two_rows(*table), **options)


@given(st.floats(-1e9, 1e9), st.floats(-1e9, 1e9))
def test_a_score_scale_covers_the_scores_closely(low, high):
    assume(high - low > 1e-3)
    first, last = rounded_range([low, high])
    assert first <= low and high <= last
    assert last - first <= 2.001 * (high - low)


def test_names_as_people_write_them(tmp_path):
    root = tmp_path / "pics"
    decomposed = normalize("NFD", "été/v1.2 final.JPG")
    touch(
        root, decomposed, *["x/a.jpg", "y/a.jpg", "x/b.jpg", "x/c.png", "x/d.jpg", "e.jpg", "f.jpg"]
    )
    cells = ["été/v1.2 final.JPG", "x\\a.jpg", "./y/a.jpg", "B.JPG", "x/c", f"{root}/x/d.jpg"]
    cells += ["C:\\Me\\pics\\e.jpg"]
    rows = "".join(f"{cell},{n}\n" for n, cell in enumerate(cells))
    dataset = read("folder", root, f"file,score\n{rows}")
    ids = ["été/v1.2 final.JPG", "x/a.jpg", "y/a.jpg", "x/b.jpg", "x/c.png", "x/d.jpg", "e.jpg"]
    assert scores(dataset) == {photo_id: n for n, photo_id in enumerate(ids)}
    assert dataset.files == [decomposed, *ids[1:]]
    assert "Matched 3 names" in dataset.notes[1] and "1 photo" in dataset.notes[2]


def test_no_photo_gets_a_label_meant_for_another(tmp_path):
    root = tmp_path / "pics"
    touch(tmp_path, "secret.jpg", "pics/x/a.jpg", "pics/y/a.jpg", "pics/x/b.jpg", "pics/secret.jpg")
    rows = "photo,score\n"
    rows += f"a.jpg,1\nb.jpg,2\nx/b.jpg,3\n../secret.jpg,4\n{tmp_path}/secret.jpg,5\nx/b.jpg,3"
    dataset = read("folder", root, rows, scale="1-5")
    assert scores(dataset) == {"x/b.jpg": 3}
    assert dict(reasons(dataset)) == {
        "a.jpg": "ambiguous name",
        "b.jpg": "missing",
        ".../secret.jpg": "outside the folder",
        "x/b.jpg": "repeated id",
    }
    with pytest.raises(FovealError, match=r"line 3: '5'.*second label"):
        read("folder", root, "photo,score\nx/b.jpg,1\nx/b.jpg,5")
    with pytest.raises(FovealError, match=r"'a\.jpg'.*fits several photos"):
        read("folder", root, "photo,score\na.jpg,1")


@pytest.mark.parametrize("heading", ["Split", "Teil"])
def test_a_split_column_is_followed(root, heading):
    dataset = read("folder", root, two_rows(f"score,{heading}", "1,Validation", "5,testing"))
    assert dataset.labels.splits == ["val", "test"]
    assert "no photo in train" in dataset.notes[-1]


def test_a_folder_without_labels_lists_only_the_users_photos(tmp_path):
    photos = [f"sub/{n}.JPG" for n in range(1000)]
    touch(tmp_path, *photos, "notes.txt", "sub/._1.jpg", ".cache/a.jpg", "__MACOSX/a.jpg")
    touch(tmp_path, "sub/manifest.json", "run/run.json", "run/best.pt", "run/curves.png")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(tmp_path / "sub")
    dataset = read_dataset(DatasetSpec("folder", tmp_path))
    assert dataset.files == dataset.labels.ids == sorted(photos)
    assert (dataset.scale, dataset.labels.votes.shape) == (Scale("none", ()), (1000, 0))
    assert all(map(math.isnan, dataset.labels.scores))
    expected = {"train": 800, "val": 100, "test": 100}
    assert Counter(dataset.labels.splits) == pytest.approx(expected, abs=40)


def test_only_a_single_obvious_table_is_used_unasked(root):
    source = DatasetSpec("folder", root)
    (root / "mine.csv").write_text(two_rows("author", "Ann", "Bo"))
    assert "mine.csv" in read_dataset(source).notes[0]
    assert read_dataset(source).scale.kind == "none"
    (root / "mine.csv").write_text(two_rows("rank", 2, 1))
    with pytest.raises(FovealError, match="--label-column"):
        read_dataset(source)
    (root / "mine.csv").write_text(two_rows("score", 2, 4))
    assert scores(read_dataset(source)) == {"a.jpg": 2, "b.jpg": 4}
    assert read_dataset(source).notes[0] == "Took the labels from mine.csv."
    touch(root, "other.tsv")
    with pytest.raises(FovealError, match=r"mine\.csv, other\.tsv.*--labels"):
        read_dataset(source)


def test_a_name_without_a_suffix_means_the_jpeg_of_a_raw_pair(tmp_path):
    touch(tmp_path, "IMG_1.jpg", "IMG_1.CR2", "IMG_2.NEF")
    dataset = read("folder", tmp_path, "photo,score\nIMG_1,2\nIMG_2,4\n")
    assert scores(dataset) == {"IMG_1.jpg": 2, "IMG_2.NEF": 4}
