"""Tables of predictions in place of runs, and comparisons of several."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from foveal.train.evaluation.markup import escape_latex, escape_markdown
from tests.train.evaluation.conftest import invoke, json_of

pytestmark = pytest.mark.slow

NOISE = np.random.default_rng(0).normal(size=(3, 60))


@pytest.fixture(scope="module")
def labels(scenes):
    """Row n is set/n.jpg, and the first 25 are the test split."""
    labels = scenes.labels()
    return labels.take([labels.ids.index(f"set/{n}.jpg") for n in range(60)])


@pytest.fixture
def table(tmp_path, labels, monkeypatch):
    """Writes a row for each photo, from a pattern with its number, score and shares of votes."""
    monkeypatch.chdir(tmp_path)

    def write(header, row, scores=labels.scores + NOISE[0] / 4, name="t.csv", skip=(), more=""):
        shares = labels.votes / labels.votes.sum(axis=1, keepdims=True)
        rows = (
            row.format(n=n, s=scores[n], p=",".join(f"{share:.4f}" for share in shares[n]))
            for n in range(60)
            if n not in skip
        )
        (tmp_path / name).write_text("\n".join([header, *rows, more]))
        return name

    return write


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,score", "set/{n}.jpg,{s}"),
        ("Image Name;NIMA", "{n}.JPG;{s}"),
        (",file,mos,pred,pred_std", "{n},C:\\photos\\set\\{n}.jpg,3,{s},0.5"),
        ("path,key,score,spread,percentile,beauty", "all/7.tar,{n},{s},1,50,3"),
        ("", "/home/me/photos/set/{n}.jpg {s}"),
    ],
)
def test_rows_are_matched_by_id_file_name_or_path(scenes, labels, table, header, row):
    result = json_of(scenes, "evaluate", table(header, row))
    actual, errors = labels.scores[:25], NOISE[0, :25] / 4
    assert (result["n"], result["missing"], result["unmatched"]) == (25, [], [])
    assert result["srcc"] == pytest.approx(stats.spearmanr(actual, actual + errors)[0])
    assert result["mae"] == pytest.approx(np.abs(errors).mean())
    assert result["emd"] is result["trained_on"] is None


def test_a_namesake_in_another_folder_is_another_photo(scenes, table):
    file = table("id,score", "other/set/{n}.jpg,{s}")
    assert "--root" in invoke(scenes, "evaluate", file, ok=False).stderr
    assert json_of(scenes, "evaluate", file, "--root=other")["n"] == 25
    file = table("id,score", "photos/set/{n}.jpg,{s}", skip=[1], more="other/set/1.jpg,3")
    result = json_of(scenes, "evaluate", file)
    assert (result["missing"], result["unmatched"]) == (["set/1.jpg"], ["other/set/1.jpg"])


@pytest.mark.parametrize("factor", [0.1, 0.5, 100])
def test_scores_on_another_scale_get_only_correlations(scenes, labels, table, factor):
    file = table("id,score", "{n},{s}", labels.scores * factor)
    result = json_of(scenes, "evaluate", file)
    assert (result["lcc"], result["mae"], result["accuracy"]) == (pytest.approx(1), None, None)
    forced = json_of(scenes, "evaluate", file, "--same-scale")["mae"]
    assert forced == pytest.approx(abs(1 - factor) * labels.scores[:25].mean())


def test_a_distribution_gives_the_emd_only_over_the_stores_ratings(scenes, labels, table):
    def evaluate(first, score=None):
        header = "id," + ",".join(f"p{first + n}" for n in range(7))
        if score is None:
            return json_of(scenes, "evaluate", table(header, "{n},{p}"))
        return json_of(scenes, "evaluate", table(f"{header},score", "{n},{p},{s}", score))

    assert evaluate(1)["emd"] < 1e-4 and evaluate(0, labels.scores)["emd"] < 1e-4
    assert evaluate(0)["emd"] is None and evaluate(0)["lcc"] == pytest.approx(1)
    assert evaluate(1, 8 - labels.scores)["emd"] is None


def test_what_is_missing_or_unknown_is_named(scenes, table):
    file = table("id,score", "set/{n}.jpg,{s}", skip=(3, 4, 40), more="set/4.jpg,\nother.jpg,sum")
    result, done = json_of(scenes, "evaluate", file), invoke(scenes, "evaluate", file)
    assert (result["n"], sorted(result["missing"])) == (23, ["set/3.jpg", "set/4.jpg"])
    assert result["unmatched"] == ["other.jpg"] and "other.jpg" in done.stderr
    assert "2 of the 25 photos" in done.stderr and "set/3.jpg" in done.stderr


@pytest.mark.parametrize(
    ("header", "row", "more", "message"),
    [
        ("id,a,b", "{n},{s},1", "", "several columns fit ('a', 'b'). Choose with t.csv:COLUMN"),
        ("id,mos,score", "{n},{s},1", "", "several columns fit ('mos', 'score')"),
        ("id,score,prediction", "{n},{s},error", "", "several columns fit"),
        ("id,mos,prediction", "{n},{s},", "", "no prediction for any labelled photo"),
        ("id,score", "{n},{s}", "./set/5.jpg,1", "line 62 gives the photo set/5.jpg another"),
        ("id,score", "{n},{s}", "5,high", "line 62: 'high' in 'score' is not a number"),
        ("id,image,score", "{n},1.jpg,{s}", "", "Choose with --photo-column"),
        ("id,score", "x{n}.jpg,{s}", "", "No photo in t.csv is in the store"),
        ("id,p1,p2,p3,p4,p5,p6,p7", "{n},{p}", "5,1,1,0,0,0,0,0", "does not add up to 1"),
    ],
)
def test_an_ambiguous_table_is_refused(scenes, table, header, row, more, message):
    assert message in invoke(scenes, "evaluate", table(header, row, more=more), ok=False).stderr


def test_labels_that_pass_for_predictions_and_other_scales_are_pointed_out(scenes, labels, table):
    exact = table("id,mos,mine", "{n},{s},", labels.scores)
    other = table("id,score", "{n},{s}", labels.scores * 100, name="other.csv")
    done = invoke(scenes, "compare", exact, other, "--format=latex")
    assert "t.csv equal the labels" in done.stderr and "other.csv equal" not in done.stderr
    assert "% other.csv predicts on another scale" in done.stdout


def test_a_file_that_was_written_for_other_labels_gets_a_warning(scenes, table):
    invoke(scenes, "evaluate", table("id,score", "{n},{s}"), "--predictions=own.csv")
    assert "other labels" not in invoke(scenes, "evaluate", "own.csv").stderr
    other = table("id,split,actual,predicted,actual_high,predicted_high", "{n},test,3,{s},,")
    assert "written for other labels" in invoke(scenes, "evaluate", other).stderr


def test_scores_are_found_below_many_rows_that_have_none(scenes, labels, table):
    file = table("id,score", "{n},{s}", np.where(np.arange(60) < 55, np.nan, labels.scores))
    assert json_of(scenes, "evaluate", file, "--split=all")["n"] == 5


def test_a_column_can_be_named_and_a_row_repeated(scenes, labels, table):
    table("id,a,b", "{n},1,{s}", labels.scores, more=f"set/5.jpg,1,{labels.scores[5]}")
    assert json_of(scenes, "evaluate", "t.csv:b")["mae"] == 0
    assert json_of(scenes, "compare", "flat=t.csv:a", "t.csv:b")["runs"][0]["srcc"] is None


def test_a_table_needs_no_torch(scenes, table):
    script = "import sys; from foveal.train.cli import main; main(standalone_mode=False); "
    words = "evaluate", table("id,score", "{n},{s}"), "--shards", scenes.folder
    check = "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script + check, *words], check=True)


@pytest.fixture
def three(table, labels):
    sizes = {"good.csv": 0.1, "lr=1.csv": 0.11, "bad.csv": 1.5}
    return [
        table("id,score", "{n},{s}", (labels.scores + noise * size).clip(1, 7), name, skip=[n])
        for n, (noise, (name, size)) in enumerate(zip(NOISE, sizes.items(), strict=True))
    ]


def test_a_comparison_tells_a_real_difference_from_noise(scenes, three):
    result = json_of(scenes, "compare", "ours=good.csv", "lr=1.csv", "a=bad.csv")
    assert [run["name"] for run in result["runs"]] == ["ours", "lr=1.csv", "a"]
    assert result["n"] == 22 and sorted(result["runs"][0]["left_out"]) == ["set/1.jpg", "set/2.jpg"]
    verdicts = [pair["metrics"]["mae"]["verdict"] for pair in result["pairs"]]
    assert verdicts == ["within noise", "first is better", "first is better"]

    mae = json_of(scenes, "compare", "bad.csv", "good.csv")["metrics"]["mae"]
    assert mae["interval"][0] < mae["difference"] == mae["first"] - mae["second"]
    assert mae["verdict"] == "second is better"
    few = json_of(scenes, "compare", "bad.csv", "good.csv", "--split=val")
    assert few["metrics"]["mae"]["verdict"] == "too few photos to say"
    assert "named 'a'" in invoke(scenes, "compare", "a=bad.csv", "a=good.csv", ok=False).stderr


def test_every_format_has_the_same_rows_and_escapes_names(scenes, three):
    words = "compare", "a_1|%=good.csv", "b=bad.csv", "--metrics=srcc"
    gain = -json_of(scenes, *words)["metrics"]["srcc"]["difference"]
    text, markdown, latex = (
        invoke(scenes, *words, "--format", form).stdout for form in ("text", "markdown", "latex")
    )
    assert f"b minus a_1|%   {gain:.3f} (-" in text and ") *" in text
    assert f"| b minus a_1\\|% | {gain:.3f} (-" in markdown
    assert rf"b minus a\_1\textbar{{}}\% & $-${-gain:.3f} ($-$" in latex
    assert escape_latex("[\\input{x}") == r"{[}\textbackslash{}input\{x\}"
    assert escape_markdown("<b>_[x](y)\n") == r"\<b\>\_\[x\](y)\\n"
