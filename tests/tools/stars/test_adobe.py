from pathlib import Path

import pytest

from foveal.pipeline.metadata.stars import OWNER_SUFFIX, Kind
from foveal.pipeline.metadata.xmp import NAMESPACES, Xmp
from tests.tools.stars.test_choices_and_bursts import choose, scored
from tests.tools.stars.test_stars import change, foveal, packet, rated, rating, save, shown


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def short_sidecars():
    return sorted(path.name for path in Path().glob("?.xmp"))


def test_only_raw_files_get_a_short_sidecar_and_the_others_are_named():
    scored("a.jpg", "b.dng", "c.nef", "c.jpg", "d.CR2")
    foveal("stars", "s.csv")
    assert short_sidecars() == []
    assert "3 photos: a.jpg, b.dng, c.jpg" in foveal("stars", "s.csv", "--adobe").output
    assert short_sidecars() == ["c.xmp", "d.xmp"]
    assert shown("d.xmp") == "5" and Xmp(Path("d.xmp").read_bytes()).get(OWNER_SUFFIX) == "CR2"
    assert "Wrote 0" in foveal("stars", "s.csv", "--adobe").output


def test_later_runs_keep_it_current_until_the_person_rates_the_photo():
    scored("a.jpg", "b.jpg", "c.jpg", "d.jpg", "d.nef")
    foveal("stars", "s.csv", "--adobe")
    scored("d.nef", "d.jpg", "c.jpg", "b.jpg", "a.jpg")
    foveal("stars", "s.csv")
    assert shown("d.xmp") == shown("d.nef.xmp") == "1"
    change(Path("d.xmp"), 4)
    foveal("stars", "s.csv")
    assert rating(Path("d.nef")) == rating(Path("d.jpg")) == (Kind.STARS, 4)


@pytest.mark.parametrize(("choice", "stars"), [("reject", "-1"), (",2", "2")])
@pytest.mark.parametrize("options", [[], ["--adobe"]])
def test_a_choice_reaches_lightroom_and_a_later_rating_there_wins(choice, stars, options):
    scored("a.jpg", "b.nef")
    choose(f"b.nef,{choice}", options=options)
    foveal("stars", "s.csv", "--adobe")
    assert shown("b.xmp") == stars
    change(Path("b.xmp"), 4)
    assert rating(Path("b.nef")) == (Kind.STARS, 4)
    foveal("stars", "s.csv", "--adobe")
    assert rating(Path("b.nef")) == (Kind.STARS, 4)
    change(Path("b.nef.xmp"), 3)
    assert rating(Path("b.nef"))[0] is Kind.CONFLICT


@pytest.mark.parametrize("undo", ["in Lightroom", "in the gallery"])
@pytest.mark.parametrize(("stars", "kind"), [(-1, Kind.REJECTED), (0, Kind.CLEARED)])
def test_a_rejection_that_was_taken_back_does_not_hide_a_later_rating(undo, stars, kind):
    scored("a.jpg", "b.nef")
    choose("b.nef,reject", options=["--adobe"])
    if undo == "in Lightroom":
        change(Path("b.xmp"), 0)
        foveal("stars", "s.csv", "--adobe")
        assert "rated elsewhere" in choose("b.nef,reject")
    else:
        choose("b.nef", options=["--adobe"])
    assert rating(Path("b.nef"))[0] is Kind.FOVEAL
    change(Path("b.xmp"), stars)
    choose("b.nef,,3", options=["--adobe"])
    assert (shown("b.xmp"), rating(Path("b.nef"))) == (str(stars), (kind, stars))


def test_a_rating_in_a_jpeg_after_a_choice_is_named():
    scored("a", "b")
    choose("b.jpg,reject")
    save("b.jpg", format="JPEG", xmp=rated(5))
    assert "ratings that disagree: b.jpg" in choose("b.jpg")
    assert shown("b.jpg.xmp") == "-1"


def test_lightrooms_own_sidecar_keeps_its_edits():
    scored("a.jpg", "a.nef")
    edit = 'xmlns:crs="http://ns.adobe.com/camera-raw-settings/1.0/" crs:Exposure2012="+0.50"'
    Path("a.xmp").write_bytes(packet(edit))
    foveal("stars", "s.csv", "--adobe")
    assert shown("a.xmp") == shown("a.nef.xmp") and b"+0.50" in Path("a.xmp").read_bytes()


def test_a_sidecar_that_may_be_another_photos_is_not_written():
    scored("a.nef", "a.cr2", "b.nef", "c.nef")
    owner = f'xmlns:photoshop="{NAMESPACES["photoshop"]}" {OWNER_SUFFIX}="CR2"'
    theirs = {"b.xmp": packet(owner), "c.xmp": b"damaged"}
    for name, content in theirs.items():
        Path(name).write_bytes(content)
    assert "stars of 4 photos" in foveal("stars", "s.csv", "--adobe").output
    assert {name: Path(name).read_bytes() for name in short_sidecars()} == theirs
