"""Which columns are taken for labels, and how they are read."""

import json
import re
import shlex
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from foveal.pipeline.datasets import DatasetSpec, read_dataset
from foveal.runtime.errors import FovealError
from foveal.shards.labels import Labels, Scale
from tests.pipeline.datasets.copies import read, reasons, scores, touch


@pytest.fixture
def root(tmp_path):
    touch(tmp_path, *(f"{letter}.jpg" for letter in "abcdefgh"))
    return tmp_path


def table(header, *rows):
    lines = (f"{letter}.jpg,{row}\n" for letter, row in zip("abcdefgh", rows, strict=False))
    return f"photo,{header}\n{''.join(lines)}"


VOTES = "photo,judge,score\na.jpg,1,2\nb.jpg,1,5\na.jpg,2,3\nb.jpg,2,\nc.jpg,2,1"
VOTES += "\nx.jpg,1,1\nx.jpg,2,1"
RANKS = table("judge_1_rank,judge_2_rank", "1,2", "3,3")
FIVE_VOTES = "vote_1,vote_2,vote_3,vote_4,vote_5"
CUT_SCORES = "path,score\na.jpg,6.5583\nb.jpg,4.827"
READ = [
    (RANKS, {"direction": "lower"}, "votes", [2.5, 1]),
    (table("bad,fair,good", "1,0,1", "0,0,2"), {"label_column": "2,3,4"}, "votes", [2, 3]),
    (table("rater1_score,rater2_score,rater1_ms,rater2_ms", "4,5,90,70"), {}, "votes", [4.5]),
    (table("n_votes_1,n_votes_2,n_votes_3,score", "1,0,3,2.5", "4,0,0,1"), {}, "votes", [2.5, 1]),
    # The cells' own mean, 2, fits all but the last row.
    (table("vote1,vote2,vote3,score", "2,2,2,2", "3,0,3,2", "0,0,6,3"), {}, "votes", [2, 2, 3]),
    (table("R1,R2,R3,mean", "4,5,5,4.7", "2,1,1,1.3"), {}, "votes", [14 / 3, 4 / 3]),
    (table("r1,r2,r3,mean", "1,0,3,2.5", "4,0,0,1"), {}, "votes", [2.5, 1]),
    (table("vote_1,vote_2,vote_3", "0,4,4", "6,2,0"), {}, "votes", [2.5, 1.25]),
    # Photos with many votes have more in every column.
    (table(FIVE_VOTES, "0,0,2,0,0", "1,9,30,9,1", "0,0,3,1,0"), {}, "votes", [3, 3, 3.25]),
    (table("vote_1,vote_2,vote_3", "150,100,50"), {}, "votes", [5 / 3]),
    (table("1 star,2 stars,3 stars", "1,2,1", "2,2,4"), {}, "votes", [2, 2.25]),
    (table("count_1,count_2,count_3", "1,2,1", "2,2,4"), {}, "votes", [2, 2.25]),
    (table("score,winner", "4,yes", "2,no"), {}, "score", [4, 2]),
    (table("file,score", "x/a.jpg,4", "x/b.jpg,2"), {"photo_column": "1"}, "score", [4, 2]),
    (table("original,mos", "h.jpg,4", "h.jpg,2"), {"photo_column": "photo"}, "score", [4, 2]),
    ("path,score\na.jpg,4.5\nb.jpg,2.25", {}, "score", [4.5, 2.25]),
    (CUT_SCORES, {"label_column": "score"}, "score", [6.5583, 4.827]),
    (table("p1,p2,p3", "0.5,0,0.5", "0,0,1"), {}, "votes", [2, 3]),
    (table("rater 1,rater 2", "4,", "2,1"), {}, "votes", [4, 1.5]),
    (table("judge1,judge2", "4.5,3", "2,1"), {}, "score", [3.75, 1.5]),
    (table("judge1,judge2", "good,bad", "bad,bad"), {}, "votes", [0.5, 0]),
    (table("Ann,Bo", "40,90", "2,10"), {"rater_column": "Ann,Bo"}, "score", [65, 6]),
    (table("Ann,Bo", "4,9", "2,1"), {"rater": "bo"}, "score", [9, 1]),
    (VOTES, {}, "votes", [2.5, 5, 1]),
    (VOTES, {"rater": "1"}, "score", [2, 5]),
    (VOTES, {"direction": "lower"}, "votes", [3.5, 1, 5]),
    ("photo,score\na.jpg,1\nb.jpg,3\na.jpg,2", {"rater_column": "none"}, "votes", [1.5, 3]),
    (table("stars", "★★☆☆☆", "★★★★★", "★★½☆☆", "⭐️"), {}, "score", [2, 5, 2.5, 1]),
    (table("rating", "4/5", "2.5 / 5", "3 out of 5"), {}, "score", [4, 2.5, 3]),
    (table("rating", "4 stars", "1 Star"), {}, "score", [4, 1]),
    (table("score", "80%", "12.5 %"), {}, "score", [80, 12.5]),
    (table("Rating (1-5),ISO", "4,100", "2,200"), {}, "score", [4, 2]),
    (table("average,ratings", "4,30", "2,70"), {}, "score", [4, 2]),
    (table("rank", 2, 1, 3), {"label_column": "rank", "direction": "lower"}, "score", [2, 3, 1]),
    (table("cut", "yes", "no"), {"label_column": "cut", "direction": "lower"}, "binary", [0, 1]),
    (table("rating", 4, 0, 2), {"zero": "score"}, "score", [4, 0, 2]),
    (table("rating", 4, 0, 2), {"zero": "unrated"}, "score", [4, 2]),
    (table("Rating", 4, 0, 1, -1).replace("photo", "SourceFile"), {}, "score", [4, 1]),
    (table("score", 1, 2, 2, 1, 9), {}, "score", [1, 2, 2, 1, 9]),
]


@pytest.mark.parametrize(("text", "options", "kind", "expected"), READ)
def test_layouts_and_the_scale_that_a_store_gives_back(root, text, options, kind, expected):
    dataset = read("folder", root, text, **options)
    labels, scale = dataset.labels, dataset.scale
    assert (scale.kind, labels.scores.tolist()) == (kind, pytest.approx(expected))
    if kind == "votes":
        assert scale.mean(labels.votes) == pytest.approx(expected)
    if kind != "binary":
        bounds = f"{scale.ratings[0]:g}-{scale.ratings[-1]:g}"
        again = read("folder", root, text, scale=bounds, **options)
        assert (again.scale, scores(again)) == (scale, scores(dataset))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (table("R1,R2,R3", "0,5,4", "1,,2"), {}, "--rater-column R1,R2,R3.*--label-column R1,"),
        (table("vote_1,vote_2,vote_3", "4,5,5", "1,1,2"), {}, "--rater-column vote_1,vote_2,"),
        (table("Vote 1,Vote 2,Vote 3", "8,9,7", "0,2,1", "5,4,6"), {}, "two ways"),
        (table("vote_1,vote_2,vote_3", "0,5,2", "4,1,3", "2,3,0"), {}, "two ways"),
        (table(FIVE_VOTES, "0,4,2,3,1", "5,3,4,2,3", "3,1,5,4,2", "4,2,0,5,3"), {}, "two ways"),
        (table("stars_1,stars_2,stars_3", "4,,5", "1,1,2"), {}, "two ways"),
        (CUT_SCORES, {}, "Foveal's own scores.*--label-column score"),
        ("path;quality\na.jpg;6,5583\nb.jpg;4,8271", {}, "Foveal's own scores"),
        (table("other,label", "c.jpg,1", "d.jpg,0"), {}, "--pair-columns"),
        (table("rival,label", "c,1", "d,0"), {}, "two photos in a row.*--photo-column"),
        (table("1,2,3", "3,5,4", "1,1,2"), {}, "--rater-column"),
        (table("vote1,vote2,vote3,MOS", "5,5,4,3.7", "1,1,2,3.3"), {}, "line 2.*not the mean"),
        (table("vote_1,vote_2,vote_3,score", "5,5,4,3.7"), {}, "not the mean.*column score for"),
        (table("vote_1,vote_2,vote_3,score", "1,2,3,2", "2,2,1,2"), {}, "two ways"),
        (table("p1,p2,p3,score", ".5,0,.5,7", "0,0,1,4"), {}, "not the mean"),
        (table("rater_1,rater_2,score", "11,12,4", "12,13,2"), {}, "not the mean"),
        (table("rater1,rater2,score", "7,8,4", "8,9,2"), {"rater_column": "none"}, "not the mean"),
        (table("annotator_id_1,annotator_id_2", "11,12", "12,13"), {}, "no heading"),
        (table("face_count_1,face_count_2,face_count_3", "1,0,2"), {}, "no heading"),
        (RANKS, {}, "--direction lower"),
        (RANKS, {"rater_column": "2,3"}, "--direction lower"),
        (RANKS, {"rater": "judge_1_rank"}, "--direction lower"),
        (table("judge1rank,judge2rank", "1,2", "3,3"), {}, "--direction lower"),
        (table("reviewer1_rejected,reviewer2_rejected", "yes,no"), {}, "--direction lower"),
        (table("rank1,rank2,rank3", "1,0,2"), {"label_column": "2,3,4"}, "--direction lower"),
        (table("rank", 1, 2), {}, "--label-column.*--direction"),
        (table("rejected", "no", "yes"), {}, "--label-column.*--direction"),
        (table("quality rank", 1, 2), {"label_column": "2"}, "--direction lower"),
        (table("ISO", 100, 200), {}, "--label-column"),
        (table("blur_score,ratings", "1,5", "2,7"), {}, "--label-column"),
        ("a.jpg,100\nb.jpg,200", {}, "--label-column"),
        (table("rating", 4, 0, 2), {}, "line 3.*--zero unrated"),
        (table("score", 3, 2, 35, 1, 4), {}, "line 4: '35'.*--scale"),
        (table("score", 3, 88, 45, 1, 4, 2, 2, 5), {}, "line 4: '45'.*--scale"),
        (table("score", 30, 80, 55, -999), {}, "line 5: '-999'"),
        (table("score", "4/5", "8/10"), {}, "line 2.*one unit"),
        (table("score", "80%", "0.7"), {}, "line 3.*one unit"),
        (table("score", "4/5", "7/5"), {}, "line 3.*outside 1 to 5"),
        (VOTES, {"rater": "Ann"}, "--rater 'Ann'.*1, 2"),
        (table("score,note", '4,"wide', "2,x", '3,6"'), {}, "line 2.*quotation marks"),
        (table("score,split", "4,0", "2,1"), {}, "--split-codes.*--split-column none"),
        (table("score", 1, 2), {"direction": "up"}, "higher"),
    ],
)
def test_a_guess_is_refused(root, text, options, message):
    with pytest.raises(FovealError, match=message):
        read("folder", root, text, **options)


@pytest.mark.parametrize(
    ("stem", "mean"), [("vote_", "score"), ("stars_", "rating"), ("vote_", "overall_mean")]
)
def test_numbered_columns_are_raters_if_a_label_is_their_mean(root, stem, mean):
    text = table(f"{stem}1,{stem}2,{stem}3,{mean}", "4,5,5,4.67", "1,1,2,1.33", "3,3,3,3")
    assert read("folder", root, text).labels.scores == pytest.approx([14 / 3, 4 / 3, 3])


@pytest.mark.parametrize(
    "form", ["annotator_id_{}", "rater{}_seconds", "face_count_{}", "hist_bin_{}", "class_prob_{}"]
)
def test_numbered_columns_about_something_else_are_passed_over(root, form):
    text = table("score," + ",".join(map(form.format, "123")), "4,11,12,13", "2,12,14,11")
    assert scores(read("folder", root, text)) == {"a.jpg": 4, "b.jpg": 2}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Image A,Image B,Winner", "a.jpg,b.jpg,1"),
        ("img1,img2,label", "a,b,1"),
        ("left,right,score", "a.jpg,b.jpg,1"),
        ("photo,versus,Winner", "a.jpg,b.jpg,1"),
        ("before,after,Winner", "x/a.jpg,y/a.jpg,1"),
        ("photo,opponent,Winner", "1,2,1"),
        ("left_id,right_id,choice", "1,2,1"),
        ("winner,loser,score", "1,2,1"),
        ("chosen,rejected,score", "a.jpg,b.jpg,1"),
        ("image_0,image_1,label_0", "1,2,1"),
    ],
)
def test_pairs_are_no_scores_whichever_columns_are_named(root, header, row):
    with pytest.raises(FovealError, match="compares pairs"):
        read("folder", root, f"{header}\n{row}\n", photo_column="1", label_column="3")


def test_a_columns_position_is_not_looked_for_among_the_headings(tmp_path):
    touch(tmp_path, "7.jpg", "8.jpg", "9.jpg")
    dataset = read("folder", tmp_path, "nr,score\n7,1\n8,2\n9,3", photo_column="1")
    assert scores(dataset) == {"7.jpg": 1, "8.jpg": 2, "9.jpg": 3}


def test_json_lists_beside_a_score(root):
    items = [
        {"photo": "a.jpg", "votes": [4, 5, 5], "score": 4.67, "rater_ids": [11, 12, 13]},
        {"photo": "b.jpg", "votes": [1, 2], "score": 1.5, "rater_ids": [11, 12]},
    ]
    dataset = read("folder", root, "\n".join(map(json.dumps, items)), "a.jsonl")
    assert dataset.labels.scores == pytest.approx([14 / 3, 1.5])


def test_both_suggested_readings_work(root):
    text = table("rating 1,rating 2,rating 3", "5,5,2", "1,1,2")
    with pytest.raises(FovealError) as stop:
        read("folder", root, text)
    raters, histogram = (shlex.split(m)[0] for m in re.findall("'rating.*?'", str(stop.value)))
    assert scores(read("folder", root, text, rater_column=raters))["a.jpg"] == 4
    assert scores(read("folder", root, text, label_column=histogram))["a.jpg"] == 1.75


def test_a_caption_may_span_lines(root):
    text = table("score,note", '4,"red,\ngreen, blue"', "2,x")
    assert scores(read("folder", root, text)) == {"a.jpg": 4, "b.jpg": 2}


def test_votes_are_accounted_for_by_photo(root):
    everyone = read("folder", root, VOTES)
    assert reasons(everyone) == [("x.jpg", "missing")]
    assert "Left out 1 row with no vote." in everyone.notes
    one = read("folder", root, VOTES, rater="1")
    assert reasons(one) == [("c.jpg", "not rated by this rater"), ("x.jpg", "missing")]


def test_real_raters(reference_data):
    path = reference_data / "oasis-raters.csv"
    rows = np.loadtxt(path, str, delimiter=",", skiprows=1)
    for rater, votes in (None, rows), ("1", rows[rows[:, 1] == "1"]):
        dataset = read_dataset(DatasetSpec("folder", reference_data / "oasis", [path], rater=rater))
        means = {p: votes[votes[:, 0] == p, 2].astype(int).mean() for p in set(votes[:, 0])}
        assert scores(dataset) == pytest.approx(means)


def test_split_codes_are_given_or_ignored(root):
    text = table("score,split", "4,0", "2,1.0", "3,2")
    coded = read("folder", root, text, split_codes="0=train, 1=test,2=val")
    assert (coded.labels.splits, coded.proportions) == (["train", "test", "val"], (0, 0, 0))
    assert read("folder", root, text, split_column="none").proportions == (80, 10, 10)


def test_several_files_give_their_splits(root):
    def read_files(**texts):
        for name, text in texts.items():
            (root / f"{name}.csv").write_text(text)
        return read_dataset(DatasetSpec("folder", root, [root / f"{name}.csv" for name in texts]))

    train, other = table("score", 4, 2), "Score;Photo\n3;c.jpg\n;d.jpg"
    dataset = read_files(my_train=train, valid=other)
    assert scores(dataset) == {"a.jpg": 4, "b.jpg": 2, "c.jpg": 3}
    assert dataset.labels.splits == ["train", "train", "val"]
    assert [skip.file for skip in dataset.skipped] == ["valid.csv, line 3"]
    assert [path.name for path in dataset.tables] == ["my_train.csv", "valid.csv"]
    assert read_files(may=train, contest=other).proportions == (80, 10, 10)
    clash = r"second split to 2 photos: a\.jpg, b\.jpg\..*in train .*train\.csv.*test\.csv, line 2"
    with pytest.raises(FovealError, match=clash):
        read_files(train=train, test=train)
    with pytest.raises(FovealError, match=r"more\.csv"):
        read_files(train=train, more=other)
    with pytest.raises(FovealError, match=r"same columns.*mos, score"):
        read_files(train=train, test=table("mos", 1))


def test_validation_is_drawn_from_a_training_file_with_empty_columns(tmp_path):
    touch(tmp_path, *(names := [f"s ({n}).jpg" for n in range(300)]))
    rows = [f"{name},{n / 300}" for n, name in enumerate(names)]
    paths = [tmp_path / f"{split} (Images and MOS).csv" for split in ("Train", "Test")]
    paths[0].write_text(",,\n".join(["Image Name,MOS", *rows[:250], ""]))
    paths[1].write_text("\n".join(["Image Name,MOS", *rows[250:]]))
    given = read_dataset(DatasetSpec("folder", tmp_path, paths))
    assert "val" not in given.labels.splits and "--val-share" in given.notes[-1]
    for share in "20%", "0.2":
        splits = read_dataset(DatasetSpec("folder", tmp_path, paths, val_share=share)).labels.splits
        assert splits[250:] == ["test"] * splits.count("test")
        assert splits.count("val") == pytest.approx(50, abs=15)
    with pytest.raises(FovealError, match="not a share"):
        read_dataset(DatasetSpec("folder", tmp_path, paths, val_share="20"))
    with pytest.raises(FovealError, match="already have validation"):
        read_dataset(DatasetSpec("folder", tmp_path, paths[:1], val_share="20%"))


def test_parquet_and_json_lines_with_ids_saved_as_floats(tmp_path):
    touch(tmp_path, "12.jpg", "sub/13.png")
    items = [{"id": 12.0, "votes": [1, 0, 1]}, {"id": 13.0, "votes": [0, 0, 2]}]
    parquet.write_table(pa.Table.from_pylist(items), tmp_path / "labels.parquet")
    lines = "\n".join(map(json.dumps, items))
    for found in (
        read_dataset(DatasetSpec("folder", tmp_path)),
        read("folder", tmp_path, lines, "a.jsonl"),
    ):
        assert scores(found) == {"12.jpg": 2, "sub/13.png": 3}
    with pytest.raises(FovealError, match=r"a\.jsonl, line 4"):
        read("folder", tmp_path, lines + "\n\n{", "a.jsonl")
    with pytest.raises(FovealError, match=r"a\.parquet"):
        read("folder", tmp_path, lines, "a.parquet")


@pytest.mark.parametrize(("saved", "expected"), [(b"", None), (b"0", None), (b"4", 4)])
def test_formulas_need_their_results(root, saved, expected):
    book, path = openpyxl.Workbook(), root / "labels.xlsx"
    for row in (["photo", "score", "width"], ["a.jpg", "=2+2", 3], ["b.jpg", 1, 5]):
        book.active.append(row)
    book.save(root / "raw.zip")
    with zipfile.ZipFile(root / "raw.zip") as raw, zipfile.ZipFile(path, "w") as out:
        for name in raw.namelist():
            out.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%s</v>" % saved, raw.read(name)))
    assert scores(read_dataset(DatasetSpec("folder", root, label_column="width")))["a.jpg"] == 3
    if expected:
        assert scores(read_dataset(DatasetSpec("folder", root)))["a.jpg"] == expected
    else:
        with pytest.raises(FovealError, match=r"line 2.*never calculated"):
            read_dataset(DatasetSpec("folder", root))


OWN = {
    "ranked.csv": "path,score,spread,percentile,p_1,p_2,p_3\na.jpg,2,1,50,0.5,0,0.5\n",
    "scores.txt": "  score  spread  percentile  votes  path\n 2.0 1.0 50 ▁▂ a b.jpg\n",
    "scores.jsonl": '{"path": "a.jpg", "score": 2, "spread": null, "percentile": 5}',
    "p.csv": "id,split,actual,predicted,actual_high,predicted_high,p_1\na.jpg,test,1,2,0,0,1",
    "table-3.csv": "row,column,value,low,high,seed_sd,published\n",
    "labels.json": Labels(["a.jpg"], ["train"], np.ones(1), np.ones((1, 2))).to_json(),
}


@pytest.mark.parametrize("name", OWN)
def test_foveals_own_output_is_no_label(root, name):
    for column in None, "score":
        with pytest.raises(FovealError, match="own output"):
            read("folder", root, OWN[name], name, label_column=column)
    assert read_dataset(DatasetSpec("folder", root)).scale == Scale("none", ())
    (root / "mine.csv").write_text(table("score", 1, 5))
    assert scores(read_dataset(DatasetSpec("folder", root))) == {"a.jpg": 1, "b.jpg": 5}


def test_a_column_added_to_a_score_file_can_be_named(root):
    text = table("path,score,spread,percentile,mine", "x,1,1,1,4", "y,1,1,1,2")
    assert scores(read("folder", root, text, label_column="mine")) == {"a.jpg": 4, "b.jpg": 2}


def test_stored_photos_keep_their_rows_without_their_files(root):
    stored = ["old/a.jpg", "old/z.jpg", "y.jpg"]
    assert read_dataset(DatasetSpec("folder", root, stored_ids=stored)).files[-3:] == [""] * 3
    touch(root, "new/z.jpg")
    text = "photo,score\nold/a.jpg,1\nz,2\nY.JPG,\nb.jpg,3"
    dataset = read("folder", root, text, stored_ids=stored)
    expected = {"old/a.jpg": 1, "old/z.jpg": 2, "b.jpg": 3, "y.jpg": float("nan")}
    assert scores(dataset) == pytest.approx(expected, nan_ok=True)
    assert (dataset.files, reasons(dataset)) == (["", "", "b.jpg", ""], [])


def test_no_file_is_left_out_in_silence(root):
    touch(root, "notes.doc")
    notes = " ".join(read("folder", root, table("score", 1, 5)).notes)
    assert "no row for 6 photos" in notes and "1 file, such as notes.doc" in notes
