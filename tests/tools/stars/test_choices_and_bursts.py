from pathlib import Path

import pytest

from foveal.pipeline.metadata.stars import Kind
from foveal.pipeline.metadata.xmp import NAMESPACES
from tests.tools.stars.test_stars import IN_DARKTABLE, change, foveal, rated, rating, save, shown


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored(*names, groups=""):
    """Scores rise in this order. `groups` has a letter, or a space, for each photo."""
    rows = ["path,score,group,fingerprint"]
    for score, name in enumerate(name if "." in name else f"{name}.jpg" for name in names):
        save(name, format="JPEG")
        rows.append(f"{name},{score},{groups[score : score + 1].strip()},")
    Path("s.csv").write_text("\n".join(rows))


def choose(*rows, options=(), ok=True):
    header = "path,choice,rating,best,group,fingerprint,key"
    padded = (row + "," * (6 - row.count(",")) for row in rows)
    Path("c.csv").write_text("\n".join([header, *padded]))
    return foveal("stars", "s.csv", "--choices=c.csv", *options, ok=ok).output


def stars(names):
    return [int(shown(f"{name}.jpg.xmp")) for name in names]


def test_choices_become_the_persons_ratings_and_outlast_foveals_stars():
    scored(*"abcde")
    foveal("stars", "s.csv")
    rows = "a.jpg,,5", "b.jpg,keep", "c.jpg,,3", "e.jpg,reject,4", "gone.jpg,,2"
    assert "Would write 3" in choose(*rows, options=["--dry-run"])
    assert stars("abcde") == [1, 2, 3, 4, 5]
    printed = choose(*rows)
    assert "choices for 3 photos" in printed and "1 choice (gone.jpg)" in printed
    assert "Wrote 0" in choose(*rows)
    scored(*"edbca")
    foveal("stars", "s.csv")
    assert [rating(Path(f"{name}.jpg")) for name in "abce"] == [
        *[(Kind.STARS, 5), (Kind.FOVEAL, 3), (Kind.STARS, 3), (Kind.REJECTED, -1)]
    ]


def test_a_choice_replaces_an_earlier_one_but_no_rating_that_was_set_elsewhere():
    scored(*"abcde")
    foveal("stars", "s.csv")
    Path("c.jpg.xmp").write_bytes(rated(2))
    choose("a.jpg,,5", "b.jpg,,5", "d.jpg,reject", "e.jpg,reject")
    change(Path("b.jpg.xmp"), 3)
    change(Path("d.jpg.xmp"), 4)  # The rejection is taken back.
    printed = choose("a.jpg,,4", "b.jpg,,5", "c.jpg,,5", "d.jpg,reject", "e.jpg,,1")
    assert stars("abcde") == [4, 3, 2, 4, 1]
    assert "3 photos rated elsewhere: b.jpg, c.jpg, d.jpg" in printed


def test_a_later_row_takes_back_only_a_rejection_that_was_a_choice():
    scored(*"abcde")
    choose("c.jpg,,1")
    choose("a.jpg,reject", "b.jpg,reject", "c.jpg,reject", "d.jpg,reject")
    change(Path("e.jpg.xmp"), -1)
    choose("a.jpg,keep", "b.jpg", "c.jpg,keep", "e.jpg,keep")
    assert [rating(Path(f"{name}.jpg")) for name in "abcde"] == [
        *[(Kind.FOVEAL, 1), (Kind.FOVEAL, 2), (Kind.STARS, 1), *[(Kind.REJECTED, -1)] * 2]
    ]
    choose("a.jpg,reject")
    assert stars("a") == [-1]


def test_foveals_stars_that_darktable_puts_back_over_a_choice_are_not_the_persons():
    scored(*"abcde")
    foveal("stars", "s.csv")
    choose("b.jpg,,5")
    change(Path("b.jpg.xmp"), 2, f'xmlns:darktable="{NAMESPACES["darktable"]}" {IN_DARKTABLE}')
    assert rating(Path("b.jpg")) == (Kind.STALE, 2)


def test_a_choice_for_another_picture_of_that_name_is_not_written():
    scored("a")
    Path("s.csv").write_text("path,score,fingerprint\na.jpg,1,new")
    assert "Found no photo" in choose("a.jpg,,5,,,old", options=["--allow-changed"], ok=False)
    assert not list(Path().glob("*.xmp"))


def test_a_burst_ranks_once_and_only_its_best_frame_gets_its_stars():
    scored(*"abcdwxyz", groups="    gggg")
    foveal("stars", "s.csv")
    assert stars("abcdwxyz") == [1, 2, 3, 4, 4, 4, 4, 5]
    choose("w.jpg,,,1,g")
    assert stars("wxyz") == [5, 4, 4, 4] and rating(Path("w.jpg"))[0] is Kind.FOVEAL
    choose("z.jpg,reject")
    assert stars("wxyz") == [4, 4, 5, -1]
    foveal("stars", "s.csv")
    assert stars("wxyz") == [4, 4, 5, -1]


def test_two_files_of_the_best_frame_get_the_same_stars():
    scored(*"abcdy", "z.jpeg", "z", groups="    ggg")
    foveal("stars", "s.csv")
    assert (stars("yz"), shown("z.jpeg.xmp")) == ([4, 5], "5")
