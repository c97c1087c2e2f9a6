import io
import json
import math
import os
import shutil
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner
from lxml import etree
from PIL import Image, PngImagePlugin

from foveal.pipeline.datasets import DatasetSpec, read_dataset
from foveal.pipeline.metadata.stars import Kind, RatingReader
from foveal.pipeline.metadata.xmp import NAMESPACES, Xmp
from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.runtime.errors import FovealError
from foveal.shards import open_shards
from foveal.tools.cli import main
from foveal.tools.stars.ranks import stars_by_rank
from tests.samples import contents, times
from tests.scenery import landscape

IN_DARKTABLE = 'darktable:xmp_version="5"'
KEYWORD = "<dc:subject><rdf:Bag><rdf:li>Ålesund &amp; fjord</rdf:li></rdf:Bag></dc:subject>"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def packet(attributes="", elements=""):
    declared = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in NAMESPACES.items())
    return (
        '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF {declared}>'
        f'<rdf:Description rdf:about="" {attributes}>{elements}</rdf:Description>'
        '</rdf:RDF></x:xmpmeta>\n   \n<?xpacket end="w"?>'
    ).encode()


def rated(stars, more=""):
    return packet(f'xmp:Rating="{stars}" {more}')


def exif(**tags):
    numbers = {"rating": 0x4746, "percent": 0x4749, "artist": 0x13B, "keywords": 0x9C9E}
    block = Image.Exif()
    block.update({numbers[name]: value for name, value in tags.items()})
    return block.tobytes()


def save(path, **options):
    Image.new("RGB", (16, 16), "teal").save(path, **options)
    return path


def iptc(*keywords):
    return b"".join(b"\x1c\x02\x19" + struct.pack(">H", len(word)) + word for word in keywords)


def with_iptc(jpeg, block):
    resource = b"Photoshop 3.0\08BIM\4\4\0\0" + struct.pack(">I", len(block)) + block
    content = jpeg.read_bytes()
    segment = b"\xff\xed" + struct.pack(">H", len(resource) + 2) + resource
    jpeg.write_bytes(content[:2] + segment + content[2:])


def keywords(sidecar):
    return etree.parse(sidecar).xpath("//dc:subject//rdf:li/text()", namespaces=NAMESPACES)


def shown(sidecar):
    """The rating, as any XML reader would find it."""
    query = "string(//rdf:Description/@xmp:Rating | //rdf:Description/xmp:Rating)"
    return etree.parse(sidecar).xpath(query, namespaces=NAMESPACES)


def change(sidecar, stars, more=""):
    """Set a rating as a photo program does, which keeps the properties that it does not know."""
    old = f'xmp:Rating="{shown(sidecar)}"'
    sidecar.write_text(sidecar.read_text().replace(old, f'xmp:Rating="{stars}" {more}'))


def foveal(*words, ok=True):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result


def give(root, *options, order="abcde", ok=True):
    """Run `foveal stars` on scores that rise in this order."""
    names = [name if "." in name else f"{name}.jpg" for name in order]
    rows = "".join(f"{root / name},{score}\n" for score, name in enumerate(names))
    (scores := root.parent / "scores.csv").write_text(f"path,score\n{rows}")
    return foveal("stars", scores, *options, ok=ok)


def labels(root, **options):
    dataset = read_dataset(DatasetSpec("folder", root, stars=True, **options))
    return dict(zip(dataset.labels.ids, dataset.labels.scores, strict=True)), dataset.notes


def rating(photo):
    return RatingReader().read(photo).rating[:2]


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "photos").mkdir()
    for name in "abcde":
        save(root / f"{name}.jpg")
    return root


@pytest.mark.parametrize(
    ("scores", "cuts", "expected"),
    [
        (range(10), (20, 40, 60, 80), [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]),
        (range(10), (0, 50, 90, 100), [2] * 5 + [3] * 4 + [4]),
        ([7, 7, 7, 7], (20, 40, 60, 80), [3] * 4),
        ([9, 1, 1, 5], (20, 40, 60, 80), [5, 2, 2, 4]),
    ],
)
def test_stars_follow_rank_and_ties_share_them(scores, cuts, expected):
    assert stars_by_rank(list(scores), cuts) == expected


def test_stars_are_written_follow_new_scores_and_never_touch_a_photo(root):
    photos = contents(root)
    listed = give(root, "--dry-run").stdout
    assert f"5 stars  {root}/e.jpg.xmp" in listed and "Would write 5 sidecars" in listed
    assert contents(root) == photos
    give(root)
    assert [shown(root / f"{name}.jpg.xmp") for name in "abcde"] == list("12345")
    before = times(root)
    assert "Wrote 0 sidecars" in give(root).stdout and times(root) == before
    give(root, order="edcba")
    assert [shown(root / f"{name}.jpg.xmp") for name in "abcde"] == list("54321")
    assert contents(root, "*.jpg") == photos and len(contents(root)) == 10


@pytest.mark.parametrize("name", ["e.jpg.xmp", "e.xmp", "e.XMP", "e.jpg.XMP", "e.jpg"])
@pytest.mark.parametrize(
    "content",
    [
        rated(2),
        rated(-1),
        rated("2.0"),
        rated(9),
        packet(elements="<xmp:Rating> 2 </xmp:Rating>"),
        packet('acdsee:rating="2"'),
        packet('MicrosoftPhoto:Rating="25"').replace(b"photo/1.0/", b"photo/1.0"),
        packet('digiKam:PickLabel="1"'),
        rated(2).replace(b"xmp:", b"xap:").replace(b"xmlns:xmp=", b"xmlns:xap="),
    ],
)
def test_a_persons_rating_is_kept(root, name, content):
    if name == "e.jpg":
        save(root / name, xmp=content)
    else:
        (root / name).write_bytes(content)
    before = contents(root, "e.*")
    assert "Wrote 4 sidecars" in give(root).stdout
    assert contents(root, "e.*") == before


@pytest.mark.parametrize(("stars", "learnt"), [(5, {"a.jpg": 5}), (-1, {"a.jpg": np.nan}), (0, {})])
def test_a_change_to_foveals_stars_is_the_persons(root, stars, learnt):
    give(root)
    change(root / "a.jpg.xmp", stars)
    change(root / "b.jpg.xmp", 1, f'xmlns:darktable="{NAMESPACES["darktable"]}" {IN_DARKTABLE}')
    change(root / "e.jpg.xmp", 2)
    give(root, order="cdabe")
    assert (shown(root / "a.jpg.xmp"), shown(root / "c.jpg.xmp")) == (str(stars), "1")
    # A rejected photo has no score, and is learnt from as the loser of pairs.
    np.testing.assert_equal(labels(root)[0], learnt | {"b.jpg": 1, "e.jpg": 2})


@pytest.mark.parametrize("between", [4, 0])
@pytest.mark.parametrize(
    "more", ["", f'xmlns:darktable="{NAMESPACES["darktable"]}" {IN_DARKTABLE}']
)
def test_stars_set_back_to_foveals_stay_the_persons(root, between, more):
    give(root)
    change(sidecar := root / "a.jpg.xmp", between, more)
    give(root)
    assert "Wrote 0 sidecars" in give(root).stdout
    change(sidecar, 1)
    give(root, "--one-star=unrated", order="edcba")
    assert shown(sidecar) == "1" and labels(root)[0] == {"a.jpg": 1}


def test_stars_set_back_to_foveals_inside_a_photo_stay_the_persons(root):
    for stars in 4, 2:
        save(root / "e.jpg", xmp=rated(stars, 'foveal:Stars="2"'))
        give(root)
        assert shown(root / "e.jpg.xmp") == str(stars) and labels(root)[0] == {"e.jpg": stars}


def test_stars_that_come_back_after_a_rejection_are_still_foveals(root):
    give(root)
    change(root / "b.jpg.xmp", -1)
    give(root)
    change(root / "b.jpg.xmp", 2)
    assert rating(root / "b.jpg") == (Kind.FOVEAL, 2)


def test_claimed_stars_are_kept_and_learnt(root):
    assert "a photo with no stars" in foveal("stars", "--claim", root / "a.jpg", ok=False).stderr
    (root / "c.jpg.xmp").write_bytes(rated(1, IN_DARKTABLE))
    give(root)
    before, photos = contents(root), [root / "b.jpg", root / "c.jpg"]
    foveal("stars", "--claim", *photos, "--dry-run")
    foveal("stars", "--claim", *photos, root.parent / "scores.csv", ok=False)
    assert contents(root) == before
    foveal("stars", "--claim", *photos)
    give(root, "--one-star=unrated", order="edcba")
    assert labels(root)[0] == {"b.jpg": 2, "c.jpg": 1}


def test_a_raw_files_sidecar_counts_only_for_a_jpeg_with_no_rating_of_its_own(root):
    for name in "abce":
        (root / f"{name}.xmp").write_bytes(rated(5, 'photoshop:SidecarForExtension="DNG"'))
    for name in "abc":
        save(root / f"{name}.dng", format="JPEG")
    save(root / "a.jpg", xmp=rated(2))
    (root / "b.jpg.xmp").write_bytes(rated(3))
    before = contents(root, "?.xmp")
    give(root, order="eabcd")
    assert contents(root, "?.xmp") == before and shown(root / "e.jpg.xmp") == "1"
    raws = dict.fromkeys(["a.dng", "b.dng", "c.dng"], 5)
    assert labels(root)[0] == raws | {"a.jpg": 2, "b.jpg": 3, "c.jpg": 5}


@pytest.mark.parametrize(
    "files",
    [
        {"a.jpg.xmp": rated(-1), "a.xmp": rated(4)},
        {"a.jpg.xmp": rated(4, 'digiKam:PickLabel="1"')},
        {"a.xmp": rated(4, 'xmpDM:pick="-1"')},
        {"a.jpg.pp3": b"[General]\r\nRank=0\r\nInTrash=true\r\n", "a.xmp": rated(4)},
    ],
)
def test_any_rejection_counts_whatever_the_stars(root, files):
    for name, content in files.items():
        (root / name).write_bytes(content)
    assert rating(root / "a.jpg") == (Kind.REJECTED, -1)


def test_photos_with_stars_in_another_programs_sidecar_are_left_alone_and_named(root):
    (root / "a.jpg.pp3").write_text("[General]\nRank=5\nInTrash=false\n")
    (root / "b.jpg.rrdata").write_text('{"version": 1, "rating": 5}')
    (root / "c.jpg.pp3").write_text("[General]\nRank=0\nInTrash=false\n")
    (root / "d.jpg.rrdata").write_text('{"version": 1, "rating": 0}')
    message = give(root).stderr
    assert "a.jpg.pp3" in message and "b.jpg.rrdata" in message
    assert sorted(contents(root, "*.xmp")) == ["c.jpg.xmp", "d.jpg.xmp", "e.jpg.xmp"]


def test_nothing_is_written_inside_a_photo_programs_library_or_cache(root):
    names = ["P.photoslibrary/originals/a.jpg", "Previews.lrdata/a.jpg"]
    for name in names:
        (root / name).parent.mkdir(parents=True)
        save(root / name)
    message = give(root, order=[*names, "a"]).stderr
    assert all(name in message for name in names)
    assert list(root.rglob("*.xmp")) == [root / "a.jpg.xmp"]


def test_a_photo_that_changed_after_the_scoring_gets_no_stars(root):
    with (photo := root / "a.jpg").open("rb") as file:
        row = f"{photo},5,{fingerprint(file)}"
    (scores := root.parent / "scores.csv").write_text(f"path,score,fingerprint\n{row}\n")
    foveal("stars", scores, "--dry-run")
    Image.new("RGB", (16, 16)).save(photo)
    assert "a.jpg changed" in foveal("stars", scores, ok=False).stderr
    assert not contents(root, "*.xmp")
    assert "Wrote 1" in foveal("stars", scores, "--allow-changed").stdout


def test_work_that_is_only_in_darktables_database_is_never_hidden(root, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "darktable").mkdir()
    with closing(sqlite3.connect(library := tmp_path / "darktable/library.db")) as database:
        database.executescript(f"""
            CREATE TABLE film_rolls AS SELECT 1 AS id, '{root}' AS folder;
            CREATE TABLE color_labels AS SELECT 3 AS imgid;
            CREATE TABLE images (id, film_id, filename, version, flags);
            INSERT INTO images VALUES (1, 1, 'a.jpg', 0, 36), (2, 1, 'b.jpg', 0, 40),
                (3, 1, 'c.jpg', 0, 32), (4, 1, 'd.jpg', 0, 32);
        """)
    for name in "bcd":
        (root / f"{name}.jpg.xmp").write_bytes(rated(0, IN_DARKTABLE))
    before = contents(root, "[abc].*")
    result = give(root)
    assert "Wrote 2" in result.stdout and "3 photos whose stars or labels" in result.stderr
    assert contents(root, "[abc].*") == before
    library.write_text("damaged" * 100)
    assert "--darktable-library" in give(root, ok=False).stderr
    assert "Wrote 3" in give(root, "--darktable-library=").stdout


def test_foveals_sidecar_never_hides_a_rating_set_later_in_the_photo(root):
    give(root)
    save(root / "a.jpg", exif=exif(rating=4))
    assert labels(root)[0] == {"a.jpg": 4}
    give(root)
    assert shown(root / "a.jpg.xmp") == "4"


def test_stars_that_darktable_puts_back_or_copies_are_not_the_persons(root):
    give(root)
    give(root, order="edcba")
    change(root / "b.jpg.xmp", 2, f'xmlns:darktable="{NAMESPACES["darktable"]}" {IN_DARKTABLE}')
    assert rating(root / "b.jpg") == (Kind.STALE, 2)
    assert "may have put back" in give(root, order="edcba").stderr
    assert shown(root / "b.jpg.xmp") == "2"

    save(root / "export.jpg", xmp=rated(4, 'foveal:Stars="4"'), exif=exif(rating=4))
    (root / "export.jpg.xmp").write_bytes(rated(4, IN_DARKTABLE))
    assert rating(root / "export.jpg") == (Kind.FOVEAL, 4)


def test_darktables_one_star_is_neither_replaced_nor_learnt_unless_the_user_says(root):
    (root / "a.jpg.xmp").write_bytes(rated(3, IN_DARKTABLE))
    (root / "e.jpg.xmp").write_bytes(rated(1, IN_DARKTABLE))
    assert "--one-star" in give(root).stderr and shown(root / "e.jpg.xmp") == "1"
    found, notes = labels(root)
    assert found == {"a.jpg": 3} and any("--one-star" in note for note in notes)
    assert labels(root, one_star="score")[0] == {"a.jpg": 3, "e.jpg": 1}
    give(root, "--one-star=unrated")
    assert shown(root / "e.jpg.xmp") == "5"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_rest_of_a_sidecar_is_kept(root, encoding):
    nested = '<o:Parts xmlns:o="urn:other"><rdf:Description xmp:Rating="1"/></o:Parts>'
    body = f"<!-- mine -->{KEYWORD}{nested}<xmp:Rating>0</xmp:Rating>"
    old = packet('xmp:Label="a&#xA;b"', body).replace(b'about=""', b'about="uuid:1"')
    (sidecar := root / "e.jpg.xmp").write_text(old.decode(), encoding)
    sidecar.chmod(0o640)
    give(root)
    tree = etree.parse(sidecar)
    added = tree.getroot()[0][-1]
    assert sorted(added.values()) == ["5", "uuid:1"]
    added.getparent().remove(added)
    expected = etree.parse(io.BytesIO(old.replace(b">0<", b">5<")))
    assert etree.tostring(tree, method="c14n") == etree.tostring(expected, method="c14n")
    assert sidecar.stat().st_mode & 0o777 == 0o640


def test_a_new_sidecar_repeats_the_photos_keywords_but_not_its_edits(root):
    edits = f'{IN_DARKTABLE} crs:Exposure="1" xmp:Label="Red" xmp:Rating="0"'
    save(root / "e.jpg", xmp=packet(edits, KEYWORD), exif=exif(artist="Ann"))
    give(root)
    text = (root / "e.jpg.xmp").read_text()
    assert KEYWORD in text and ">Ann<" in text and 'xmp:Label="Red"' in text
    assert "darktable" not in text and "crs" not in text and text.count("Rating") == 1


def test_a_new_sidecar_has_every_keyword_as_it_was_typed(root):
    with_iptc(root / "a.jpg", iptc("München".encode(), "Köln".encode("cp1252")))
    save(root / "b.jpg", exif=exif(keywords="東京;sea\0".encode("utf-16-le")))
    block = iptc(b"wedding", b"Ann").ljust(20, b"\0")
    tiff = save(root / "c.tif", tiffinfo={33723: block}).read_bytes()
    start = tiff.index(struct.pack("<H", 33723)) + 2  # Photoshop marks the block as five longs.
    (root / "c.tif").write_bytes(tiff[:start] + struct.pack("<HI", 4, 5) + tiff[start + 6 :])
    save(root / "d.jpg", xmp=packet(elements=KEYWORD.replace("Ålesund &amp; fjord", "Łódź")))
    with_iptc(root / "d.jpg", iptc(b"?\xf3d?", b"river"))
    give(root, order=(names := ["a.jpg", "b.jpg", "c.tif", "d.jpg"]))
    assert [keywords(root / f"{name}.xmp") for name in names] == [
        ["München", "Köln"],
        ["東京", "sea"],
        ["wedding", "Ann"],
        ["Łódź", "river"],
    ]


def test_a_new_sidecar_does_not_override_the_time_in_exif(root):
    dates = packet('xmp:CreateDate="2020-01-02T03:04" exif:DateTimeOriginal="2020-01-02T03:04"')
    save(root / "a.jpg", xmp=dates, exif=exif(artist="Ann"))
    save(root / "b.jpg", xmp=dates)
    (root / "c.xmp").write_bytes(dates)
    give(root)
    assert [(root / f"{name}.jpg.xmp").read_text().count("2020") for name in "abc"] == [0, 2, 2]


def test_a_short_named_sidecar_gets_stars_only_if_it_is_one_photos(root):
    for name in "de":
        (root / f"{name}.xmp").write_bytes(packet(elements=KEYWORD))
    save(root / "d.png")
    give(root)
    assert [shown(root / n) for n in ("d.xmp", "d.jpg.xmp", "e.xmp", "e.jpg.xmp")] == ["", *"455"]
    assert KEYWORD in (root / "e.jpg.xmp").read_text()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        rated(2)[:-60],
        b"<html/>",
        rated("many"),
        rated("nan"),
        packet('xmp:Rating="0"', "<xmp:Rating>3</xmp:Rating>"),
        b'<!DOCTYPE x [<!ENTITY e "0">]>' + packet(elements="<xmp:Rating>&e;</xmp:Rating>"),
    ],
)
def test_a_sidecar_that_cannot_be_read_is_left_alone_and_named(root, content):
    (root / "e.xmp").write_bytes(content)
    before = contents(root, "e.*")
    result = give(root)
    assert "e.xmp (" in result.stderr and "Wrote 4" in result.stdout
    assert contents(root, "e.*") == before


def test_links_and_read_only_sidecars_are_not_replaced(root):
    for path in (locked := root / "a.jpg.xmp"), (target := root.parent / "elsewhere.xmp"):
        path.write_bytes(packet())
    locked.chmod(0o444)
    (root / "b.jpg.xmp").symlink_to(target)
    result = give(root, ok=False)
    assert "a.jpg.xmp (read-only)" in result.stderr and "b.jpg.xmp (a link)" in result.stderr
    assert locked.read_bytes() == target.read_bytes() == packet()
    assert shown(root / "e.jpg.xmp") == "5"


def test_a_new_sidecar_is_as_private_as_its_photo(root):
    for name, mode in ("a", 0o400), ("b", 0o775):
        (root / f"{name}.jpg").chmod(mode)
    give(root)
    assert [(root / f"{name}.jpg.xmp").stat().st_mode & 0o777 for name in "ab"] == [0o600, 0o664]


def test_rows_that_are_not_photo_files_are_named(root):
    (root / "notes.txt").write_text("text")
    result = give(root, order=["gone.jpg", "notes.txt", "a"])
    assert "gone.jpg" in result.stderr and "notes.txt" in result.stderr
    assert list(contents(root, "*.xmp")) == ["a.jpg.xmp"]
    assert "two scores" in give(root, order="aba", ok=False).stderr
    (scores := root / "tar.csv").write_text(f"path,key,score\n{root}/b.jpg,001,5\n")
    assert "inside a tar" in foveal("stars", scores, ok=False).stderr


@pytest.mark.parametrize("text", ["20,40", "80,60,40,20", "a,b,c,d", ".2,.4,.6,.8", "1,2,3,nan"])
def test_wrong_percentiles_are_refused(root, text):
    assert "30,60,85,95" in give(root, "--percentiles", text, ok=False).stderr


def test_stars_imports_no_torch(root):
    give(root, "--dry-run")
    script = (
        "import sys; from foveal.tools.cli import main; "
        "main(['stars', 'scores.csv'], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=root.parent, check=True)
    assert shown(root / "e.jpg.xmp") == "5"


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "tif", "heic"])
@pytest.mark.parametrize("where", ["xmp", "rating", "percent"])
def test_a_rating_inside_a_photo_is_read(tmp_path, suffix, where):
    path, options = tmp_path / f"a.{suffix}", {"xmp": rated(4)}
    if where != "xmp":
        options = {"exif": exif(**{where: 4 if where == "rating" else 75})}
    elif suffix == "tif":
        options = {"tiffinfo": {700: rated(4)}}
    elif suffix == "png":
        options = {"pnginfo": PngImagePlugin.PngInfo()}
        options["pnginfo"].add_itxt("XML:com.adobe.xmp", rated(4).decode())
    if suffix == "heic":
        pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 64))).save(
            path, **options
        )
    else:
        save(path, **options)
    assert rating(path) == (Kind.STARS, 4)


def test_a_rating_after_a_pngs_pixels_is_read(tmp_path):
    content = (path := save(tmp_path / "a.png")).read_bytes()
    with path.open("wb") as file:
        file.write(content[:-12])
        PngImagePlugin.putchunk(file, b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + rated(2))
        file.write(content[-12:])
    assert rating(path) == (Kind.STARS, 2)


def test_a_rating_that_imagemagick_wrote_into_a_png_is_read(tmp_path):
    text, content = PngImagePlugin.PngInfo(), rated(2)
    text.add_text("Raw profile type xmp", f"\nxmp\n{len(content):8}\n{content.hex()}\n", zip=True)
    assert rating(save(tmp_path / "a.png", pnginfo=text)) == (Kind.STARS, 2)


def test_a_rating_inside_a_raw_file_is_read(tmp_path):
    tiff = save(tmp_path / "a.tif", tiffinfo={700: rated(3) + b"\0"}).read_bytes()
    jpeg = save(tmp_path / "a.jpg", xmp=rated(3)).read_bytes()
    layouts = {
        "nef": tiff,
        "orf": b"IIRO" + tiff[4:],
        "rw2": b"IIU\0" + struct.pack("<IHI", 8, 0, 0) + jpeg,
        "RW2": b"IIU\0" + struct.pack("<IHHHIII", 8, 1, 0x8769, 4, 1, 22, 0) + exif(rating=3),
        "raf": b"FUJIFILMCCD-RAW " + bytes(132) + jpeg,
        "cr3": b"\0\0\0\x18ftypcrx " + bytes(9000) + b"uuid" + rated(3),
        "CR3": b"\0\0\0\x18ftypcrx " + b"CMT1" + exif(rating=3)[6:],
    }
    for suffix, content in layouts.items():
        (path := tmp_path / f"b.{suffix}").write_bytes(content)
        assert rating(path) == (Kind.STARS, 3), suffix


def test_every_photo_is_learnt_from_or_counted(root):
    save(root / "a.jpg", xmp=rated(2))
    save(root / "zero.jpg", xmp=rated(4))
    save(root / "both.jpg", xmp=rated(3), exif=exif(rating=1))
    save(root / "e.png")
    for name in "pair.jpg", "pair.dng":
        save(root / name, format="JPEG")
    sidecars = {"a.jpg": 5, "b": 0, "c": -1, "d": 2, "d.jpg": 3, "e": 4, "pair": 1, "zero": 0}
    for name, stars in sidecars.items():
        (root / f"{name}.xmp").write_bytes(rated(stars))
    found, notes = labels(root)
    assert math.isnan(found.pop("c.jpg"))
    assert found == {"a.jpg": 5, "both.jpg": 3, "pair.dng": 1, "pair.jpg": 1}
    assert [note.partition(". ")[0] for note in notes] == [
        "Took the labels from 4 photos with your stars: 2 with 1, 1 with 3, 1 with 5.",
        "Took 1 photo that you rejected as worse than those with stars.",
        "Left out 1 photo with no stars.",
        "Left out 2 photos with ratings that disagree: d.jpg, zero.jpg",
        "Left out 2 photos with a rated sidecar that fits several photos: e.jpg, e.png",
    ]


def test_only_fit_reads_stars(root):
    (root / "a.xmp").write_bytes(rated(5))
    assert read_dataset(DatasetSpec("folder", root)).scale.kind == "none"
    with pytest.raises(FovealError, match="--direction is for a table"):
        labels(root, direction="lower")


def test_fit_refuses_a_folder_with_only_foveals_stars(root):
    give(root)
    message = foveal("fit", root, "--out", root / "run", ok=False).stderr
    assert "5 photos with Foveal's stars" in message and "Found no ratings of yours" in message


@pytest.mark.slow
def test_fit_follows_stars_as_they_are_set_changed_and_removed(root):
    def fit():
        result = foveal("fit", root, "--out", root / "run", "--device=cpu", "--json")
        stored = open_shards(root / "run/shards").labels()
        stars = {photo: s for photo, s in zip(stored.ids, stored.scores, strict=True) if s > 0}
        assert json.loads(result.stdout)["model"]["n"] == len(stars)
        return stars

    for number, name in enumerate("abcde"):
        landscape(number, (96, 64)).save(root / f"{name}.jpg")
    give(root)
    for name, stars in zip("abc", (4, 3, 2), strict=True):
        change(root / f"{name}.jpg.xmp", stars)
    assert fit() == {"a.jpg": 4, "b.jpg": 3, "c.jpg": 2}
    for name, stars in zip("abde", (0, 5, 1, 2), strict=True):
        change(root / f"{name}.jpg.xmp", stars)
    (root / "c.jpg").unlink()
    assert fit() == {"b.jpg": 5, "d.jpg": 1, "e.jpg": 2}


@needs("exiftool")
def test_exiftool_reads_the_sidecars_and_keeps_foveals_record(root):
    def exiftool(*words):
        return subprocess.run(["exiftool", *words], cwd=root, capture_output=True, check=True)

    exiftool("-iptc:keywords=Tromsø", "-iptc:keywords=sea", "-overwrite_original", "e.jpg")
    give(root)
    (tags,) = json.loads(exiftool("-j", "-validate", "-xmp:all", "e.jpg.xmp").stdout)
    assert (tags["Validate"], tags["Rating"], tags["Subject"]) == ("OK", 5, ["Tromsø", "sea"])
    exiftool("-title=Mine", "e.jpg.xmp", "-execute", "-rating=2", "d.jpg.xmp")
    assert [rating(root / n) for n in ("d.jpg", "e.jpg")] == [(Kind.STARS, 2), (Kind.FOVEAL, 5)]


@pytest.mark.slow
@needs("darktable-cli")
def test_darktable_reads_the_stars_and_keeps_foveals_record(root, tmp_path):
    save(root / "d.jpg", xmp=packet(elements=KEYWORD))
    give(root, order="abcd")
    options = ["--configdir", tmp_path, "--library", tmp_path / "library.db"]
    options += ["--conf", "write_sidecar_files=on import"]
    words = ["darktable-cli", root, tmp_path / "out/$(FILE_NAME).jpg", "--core", *options]
    subprocess.run(words, env=os.environ | {"HOME": str(tmp_path)}, check=True)
    rewritten = Xmp((root / "d.jpg.xmp").read_bytes())
    assert "darktable:xmp_version" in rewritten and "dc:subject" in rewritten
    assert rating(root / "d.jpg") == rating(tmp_path / "out/d.jpg") == (Kind.FOVEAL, 5)
    assert rating(root / "e.jpg") == (Kind.DEFAULT, 1)
    (root / "e.jpg.xmp").unlink()
    result = give(root, "--darktable-library", tmp_path / "library.db", order="edcba")
    assert "1 photo whose stars or labels" in result.stderr and shown(root / "a.jpg.xmp") == "5"
