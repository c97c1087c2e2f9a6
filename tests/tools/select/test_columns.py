import json
from pathlib import Path

import pytest

from tests.tools.select.test_selection import make, select, tree, write_scores

HEADER = "path", "score", "quality", "width", "height", "group", "p_-1", "p_1", "Clip Score"
ROWS = [
    ("a", 9, 50, "4,000", 3000, "g", 0.1, 0.9, "0,25"),
    ("b", 8, 70, 4000, 3000, "g", 0.2, 0.8, ""),
    ("c", 7, 90, 640, 480, "", 0.3, 0.7, 0.35),
    ("d", 6, 60, 2000, 1500, "", 0.4, 0.6, 0.3),
]


@pytest.fixture(autouse=True)
def scored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(dict.fromkeys("abcd", b""))
    write_scores(ROWS, HEADER)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--min width=2000", "abd"),
        ("--min width=1000 --min quality=60", "bd"),
        ("--min quality=80 --min quality=60", "c"),
        ("--min-score 7 --min quality=60 --top 1", "b"),
        ("--min width=1000 --rank-by quality --top 1", "b"),
        ("--rank-by p_-1 --top 1", "d"),
        ("--rank-by clip_score --top 4", "acd"),
        ("--best-of-group --rank-by quality --top 2", "bc"),
        ("--best-of-group --min p_1=0.85", "a"),
    ],
)
def test_any_column_can_filter_or_rank(options, kept):
    printed = select(*options.split())
    assert "".join(sorted(tree())) == kept
    assert ("1 row with no `clip_score`" in printed) == ("clip" in options)


def test_json_gives_its_columns_too():
    rows = (json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS)
    Path("scores.csv").write_text("\n".join(rows))
    select("--min", "Clip Score=0.3")
    assert sorted(tree()) == ["c", "d"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--min qualty=1", "no numbers in a column called `qualty`"),
        ("--rank-by beauty --top 1", "no numbers in a column called `beauty`"),
        ("--rank-by group --top 1", "row 2: 'g' is not a number"),
        ("--rank-by quality", "needs --top"),
        ("--min quality=95", "the highest is 90"),
        ("--min quality=90 --min width=1000", "Nothing is left"),
        *[(f"--min {text}", "a column and a number") for text in ("60", "width=", "width=nan")],
    ],
)
def test_a_column_that_cannot_be_used_is_named(options, error):
    select(*options.split(), error=error)


@pytest.mark.parametrize(("score", "likes"), [(1, "1,200"), ("1,5", "1.200")])
def test_a_mark_in_a_users_column_is_not_guessed_at(score, likes):
    write_scores([("a", score, likes), ("b", 2, 900)], ("path", "score", "likes"))
    select("--rank-by=likes", "--top=1", error="decimals or thousands")
