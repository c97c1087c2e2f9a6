import pytest

from foveal.pipeline.metadata.choices import Chosen, match_choices, read_choices
from foveal.runtime.errors import FovealError

HEADER = "path,key,fingerprint,group,choice,rating,best"


def read(tmp_path, *lines):
    (tmp_path / "choices.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return read_choices(tmp_path / "choices.csv")


def test_choices_survive_a_spreadsheet(tmp_path):
    rows = [
        Chosen("=1+1.jpg", None, "abc", "g-1", "keep", 4, True),
        Chosen("a, b.jpg", None, "abd", "g-1"),
    ]
    assert read(tmp_path, HEADER, "'=1+1.jpg,,abc,g-1,keep,4,1", '"a, b.jpg",,abd,g-1,,,') == rows
    header = HEADER.title().replace(",", ";")
    saved = "'=1+1.jpg;;ABC;g-1;Keep;4,0;1,0", ";;;;;;", "a, b.jpg;;abd;g-1"
    assert read(tmp_path, "My choices", header, *saved) == rows


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b.jpg,,,,maybe,,", "line 3: 'maybe' in 'choice'"),
        ("b.jpg,,,,,4.5,", "line 3: '4.5' in 'rating'"),
        ("b.jpg,,,g,,,1", "line 3: b.jpg cannot be the best"),
        ("b.jpg,,,h,reject,,1", "line 3: b.jpg cannot be the best"),
        ("a.jpg,,,g,reject,,", "line 3: a.jpg has another row"),
        (",,,,keep,,", "line 3: it has no `path`"),
    ],
)
def test_a_doubtful_row_is_refused(tmp_path, row, message):
    with pytest.raises(FovealError, match=message):
        read(tmp_path, HEADER, "a.jpg,,,g,keep,,1", row)


def test_a_choice_finds_its_photo_and_no_copy_of_it(capsys):
    top, changed = Chosen("a.jpg", None, "x"), Chosen("b.jpg", None, "x")
    sample = Chosen("0.tar", "12")
    photos = [("/p/old/a.jpg", None, "x"), ("/p/a.jpg", None, "x"), ("/p/b.jpg", None, "y")]
    found = match_choices([top, changed, sample], [*photos, ("s3://b/0.tar", "0012", "z")])
    assert found == {("/p/a.jpg", None): top, ("s3://b/0.tar", "0012"): sample}
    assert "left out 1 choice (b.jpg)" in capsys.readouterr().err
    above = Chosen("../p/a.jpg")
    for paths in ["/p/a.jpg"], ["../p/a.jpg", "p/a.jpg"]:
        assert match_choices([above], [(p, None, None) for p in paths]) == {(paths[0], None): above}
    with pytest.raises(FovealError, match="Found no photo"):
        match_choices([top], [("data.jpg", None, "x")])
    with pytest.raises(FovealError, match="fuller path"):
        match_choices([top], [("/p/a.jpg", None, None), ("/q/a.jpg", None, None)])
