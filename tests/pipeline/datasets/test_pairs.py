import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from foveal.pipeline.datasets import DatasetSpec, read_dataset
from foveal.pipeline.datasets.star_labels import OPPONENTS, kept_over_rejected
from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.runtime.errors import FovealError
from foveal.shards.labels import Labels
from foveal.shards.splits import with_groups
from tests.pipeline.datasets.copies import read, reasons, touch
from tests.tools.stars.test_stars import rated

CHOICES = "path,key,fingerprint,group,choice,rating,best\n"


@pytest.fixture
def root(tmp_path):
    touch(root := tmp_path / "photos", *(f"{name}.jpg" for name in "abcdexyz123"))
    return root


def leads(dataset):
    """The first photo's share of each pair, by the letters of their names."""
    ids, pairs = dataset.labels.ids, dataset.labels.pairs
    found = {}
    for (a, b), (share, other) in zip(pairs.rows, pairs.shares.tolist(), strict=True):
        name = ids[a][0] + ids[b][0]
        found[min(name, name[::-1])] = share if name < name[::-1] else other
    return found


def read_all(root, options=None, **tables):
    for name, text in tables.items():
        (root.parent / f"{name}.csv").write_text(text)
    paths = [root.parent / f"{name}.csv" for name in tables]
    return read_dataset(DatasetSpec("folder", root, paths, **options or {}))


@pytest.mark.parametrize(
    ("header", "verdicts", "options"),
    [
        ("photo_a,photo_b,winner", "a|b|tie", {}),
        ("Image A,Image B,Winner", "Image A|B|Tie (bothbad)", {}),
        ("left,right,choice", "Left|right|equal", {}),
        ("img1,img2,preferred", "1|2.0|draw", {}),
        ("image_0,image_1,winner", "0|1|tie", {}),
        ("photo,versus,winner", "x.jpg|Z|both", {}),
        ("photo_a,photo_b,label", "a|b|=", {}),
        ("photo_a,photo_b,votes_a,votes_b", "3,0|0,2|4,4", {}),
        ("photo_a,photo_b,b_votes,a_votes,ties", "0,3,0|2,0,|0,0,5", {}),
        ("image_0_uid,image_1_uid,label_0,label_1", "1,0|0,1|0.5,0.5", {}),
        ("photo_a,photo_b,winner_a,winner_b,winner_tie", "1,0,0|0,1,0|0,0,1", {}),
        ("left,right,left_wins", "TRUE|false|0.5", {}),
        ("photo_a,photo_b,preference for B", "0|1|0.5", {}),
        ("photo_a,photo_b,winner", "1|-1|0", {"winner_codes": "1=a,-1=b,0=tie"}),
        ("this,that,verdict", "this|that|tie", {"pair_columns": "this,that,verdict"}),
        ("this,that,no,yes", "0,1|1,0|1,1", {"pair_columns": "1,2,yes,no"}),
    ],
)
def test_the_forms_of_a_verdict(root, header, verdicts, options):
    rows = zip(["x.jpg,y.jpg", "y.jpg,z.jpg", "z.jpg,x.jpg"], verdicts.split("|"), strict=True)
    dataset = read("folder", root, "\n".join([header, *map(",".join, rows)]), **options)
    assert leads(dataset) == {"xy": 1, "yz": 0, "xz": 0.5}
    assert dataset.scale.kind == "pairs" and np.isnan(dataset.labels.scores).all()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("winner,loser\n2,1\n2,3", {"12": 0, "23": 1}),
        ("rejected,chosen\nx.jpg,y.jpg", {"xy": 0}),
        ("loser_id,winner_id\n1,2", {"12": 0}),
        ("winner,loser,draw\nx,y,yes\ny,z,no", {"xy": 0.5, "yz": 1}),
        ("winner,loser,result\nx,y,Draw\ny,z,win", {"xy": 0.5, "yz": 1}),
        ("winner,loser,winner_votes,loser_votes\nx,y,5,5\ny,z,3,1", {"xy": 0.5, "yz": 0.75}),
        ("Photo A,Photo B,Which is better?\nx,y,Photo B", {"xy": 0}),
        ("chosen,rejected,preference\nx,y,tie\ny,z,skip", {"xy": 0.5}),
        ("winner,loser,count\nx,y,3\ny,x,1", {"xy": 0.75}),
        ("photo_b,photo_a,winner\nx,y,a\nx,z,left", {"xy": 0, "xz": 0}),
        ("reference,image_a,image_b,winner\nz,x,y,b", {"xy": 0}),
        ("photo_a,photo_b,winner\nx,y,a\ny,x,b\nx,y,tie\nX,y,b", {"xy": 0.625}),
        ("photo_1,photo_2,winner\n2,1,1\n2,3,3", {"12": 1, "23": 0}),
    ],
)
def test_other_layouts(root, text, expected):
    assert leads(read("folder", root, text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("photo_a,photo_b,winner\nx,y,1\ny,z,0", "line 2: '1' in 'winner' .* --winner-codes"),
        ("photo_1,photo_2,winner\nx,y,1\ny,z,0", "line 3: '0' in 'winner'"),
        ("image_0,image_1,label\nx,y,1\ny,z,0", "--winner-codes"),
        ("photo_a,photo_b,winner\nx,y,x\ny,z,x", "line 3: 'x' in 'winner' names neither"),
        ("photo_1,photo_2,winner\n2,1,1", "may be a photo or a side"),
        ("photo_a,photo_b,a_loses\nx,y,1", "do not say which one won"),
        ("img0,img1,left_wins\nx,y,1", "do not say which one won"),
        ("image_0,image_1,first_is_better\nx,y,1", "do not say which one won"),
        ("image_0,image_1,win\nx,y,1\ny,z,0", "--winner-codes"),
        ("left,right,not_chosen\nx,y,x", "do not say which one won"),
        ("photo_a,photo_b,least_preferred\nx,y,a", "do not say which one won"),
        ("photo_a,photo_b,model_choice,label\nx,y,a,b", "do not say which one won"),
        ("photo_a,photo_b,winner,vote\nx,y,a,b", "do not say which one won"),
        ("winner,loser,wins,losses\nx,y,5,4", "do not say which one won"),
        ("photo_a,photo_b,rank_a,rank_b\nx,y,1,2", "do not say which one won"),
        ("photo_a,photo_b,winner,choice\nx,y,a,b", "do not say which one won"),
        ("photo_a,photo_b,votes_a\nx,y,3", "not a share"),
        ("photo_a,photo_b,votes_a,votes_b\nx,y,3,", "is no count"),
        ("photo_a,photo_b,votes_a,votes_b\nx,y,3,-1", "below zero"),
        ("photo_a,photo_b,winner\nx,y,", "No row .* gives a pair. Left out 1 row with no winner"),
    ],
)
def test_what_is_unclear_stops(root, text, message):
    with pytest.raises(FovealError, match=message):
        read("folder", root, text)


def test_every_row_is_a_pair_or_counted(root):
    dataset = read("folder", root, "left,right,winner\nx,y,a\nx,gone,a\nx,x,b\ny,z,n/a\n,y,b")
    assert leads(dataset) == {"xy": 1}
    assert reasons(dataset) == [("gone", "missing"), ("z.jpg", "no label")]
    assert [note for note in dataset.notes if note.startswith("Left out")] == [
        "Left out 2 rows with a photo that was not found, such as table.csv, line 3.",
        "Left out 1 row with the same photo twice, such as table.csv, line 4.",
        "Left out 1 row with no winner, such as table.csv, line 5.",
    ]


def test_linked_photos_share_a_split_unless_most_are_linked(tmp_path):
    touch(tmp_path, *(f"{n}.jpg" for n in range(200)))

    def labels(step):
        rows = [f"{n}.jpg,{n + 1}.jpg" for n in range(199) if (n + 1) % step]
        return read("folder", tmp_path, "\n".join(["winner,loser", *rows])).labels

    def crossing(labels):
        return sum(labels.splits[a] != labels.splits[b] for a, b in labels.pairs.rows)

    fours, chain = labels(4), labels(200)
    assert set(fours.splits) == set(chain.splits) == {"train", "val", "test"}
    assert crossing(fours) == 0 < crossing(chain)

    # A copy takes its pairs with it.
    train, test = fours.splits.index("train"), fours.splits.index("test")
    groups = [fours.ids[train if n == test else n] for n in range(200)]
    grouped = with_groups(fours, groups, (80, 10, 10))
    assert grouped.splits[train] == grouped.splits[test] and crossing(grouped) == 0
    assert (
        Labels.from_json(grouped.to_json()).pairs.decided.tolist() == fours.pairs.decided.tolist()
    )


def test_a_photo_of_a_held_out_row_never_trains(root):
    text = "winner,loser,split\na,b,train\nb,c,train\nc,d,test\nd,c,train"
    dataset = read("folder", root, text)
    splits = dict(zip(dataset.labels.ids, dataset.labels.splits, strict=True))
    assert splits == {"a.jpg": "train", "b.jpg": "train", "c.jpg": "test", "d.jpg": "test"}
    assert leads(dataset) == {"ab": 1, "cd": 1}
    assert any("2 rows with a photo that is held out" in note for note in dataset.notes)
    with pytest.raises(FovealError, match="--split-column none"):
        read("folder", root, text.replace("a,b,train\n", ""))


def test_scores_and_pairs_mix(root):
    scores = "photo,score,split\na.jpg,1,train\nb.jpg,5,test\nc.jpg,,train"
    dataset = read_all(root, duels="winner,loser\nc,b\nd,c", marks=scores)
    labels = dataset.labels
    assert str(dataset.scale) == "scores from 1 to 5" and leads(dataset) == {"bc": 0, "cd": 0}
    assert [labels.row(labels.ids.index(f"{n}.jpg"))["score"] for n in "abc"] == [1, 5, None]
    assert Counter(labels.splits) == {"train": 3, "test": 1} and not dataset.skipped
    assert sum("no row for 7 photos" in note for note in dataset.notes) == 1
    with pytest.raises(FovealError, match="--winner-codes is for a table of pairs"):
        read_all(root, {"winner_codes": "1=a"}, marks=scores)


@pytest.mark.parametrize(("scored", "paired"), [("train", "test"), ("test", "train")])
def test_file_names_give_the_splits_of_scores_and_pairs(root, scored, paired):
    tables = {f"marks_{scored}": "photo,score\na,1\nb,5", f"duels_{paired}": "winner,loser\nc,d"}
    assert read_all(root, **tables).labels.splits == [scored, scored, paired, paired]
    with pytest.raises(FovealError, match=r"Which split is .*duels\.csv"):
        read_all(root, duels=tables.pop(f"duels_{paired}"), **tables)


def test_folders_give_the_splits_of_scores_beside_pairs(root):
    tables = {"train/marks": "photo,score\na,1\nb,5", "test/marks": "photo,score\nc,3"}
    for split in "train", "test":
        (root.parent / split).mkdir()
    dataset = read_all(root, duels="winner,loser\nb,a", **tables)
    assert dataset.labels.splits == ["train", "train", "test"]


def test_json_lines_of_pairs_are_found_in_the_root(root):
    (root / "labels.jsonl").write_text(json.dumps({"chosen": "y.jpg", "rejected": "x.jpg"}))
    assert leads(read_dataset(DatasetSpec("folder", root))) == {"xy": 0}


def test_choices_become_pairs_and_scores(root):
    rows = (
        "a.jpg,,,g,,,1\nb.jpg,,,g,,,\nc.jpg,,,h,keep,,\nd.jpg,,,h,reject,,\nphotos/e.jpg,,,,,4,\n"
    )
    dataset = read_all(root, choices=CHOICES + rows)
    assert leads(dataset) == {"ab": 1, "cd": 1, "de": 0} and dataset.scale.kind == "pairs"
    dataset = read_all(root, choices=CHOICES + rows, more=CHOICES + "x.jpg,,,,keep,2,")
    assert str(dataset.scale) == "scores from 1 to 5" and len(dataset.labels.pairs) == 3
    assert sorted(dataset.labels.scores[dataset.labels.has_score]) == [2, 4]
    with pytest.raises(FovealError, match="nothing to learn"):
        read_all(root, choices=CHOICES + "c.jpg,,,,keep,,")
    with pytest.raises(FovealError, match="no other kind of table"):
        read_all(root, choices=CHOICES + rows, duels="winner,loser\nc,b")


def test_a_rejection_outweighs_stars_and_counts_in_a_sidecar_unless_a_row_replaces_it(root):
    for name in "xy":
        (root / f"{name}.jpg.xmp").write_bytes(rated(-1))
    rows = "a.jpg,,,,,2,\nb.jpg,,,,,4,\nc.jpg,,,,reject,5,\ny.jpg,,,,,,"
    dataset = read_all(root, choices=CHOICES + rows)
    assert leads(dataset) == {"ac": 1, "bc": 1, "ax": 1, "bx": 1}
    assert sorted(dataset.labels.scores[dataset.labels.has_score]) == [2, 4]


def test_a_choice_is_not_for_another_photo_of_its_name(root):
    Image.new("RGB", (8, 8)).save(root / "a.jpg")
    with (root / "a.jpg").open("rb") as file:
        mark = fingerprint(file)
    rows = f"a.jpg,,{mark},,keep,,\nb.jpg,,{mark},,keep,,\nc.jpg,,,,reject,,"
    assert leads(read_all(root, choices=CHOICES + rows)) == {"ac": 1}


@pytest.mark.parametrize(("kept", "rejected"), [(3, 4), (30, 3000), (500, 20), (5, 0)])
def test_a_large_shoot_gives_a_bounded_number_of_pairs(kept, rejected):
    pairs = kept_over_rejected([f"k{n}" for n in range(kept)], [f"r{n}" for n in range(rejected)])
    assert len(set(pairs)) == max(kept, rejected) * min(kept, rejected, OPPONENTS)
    assert all(winner[0] + loser[0] == "kr" for winner, loser in pairs)
    assert len({photo for pair in pairs for photo in pair}) == (rejected and kept + rejected)
