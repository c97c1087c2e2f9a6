"""A person chooses in a real browser, and runs the commands that the page gives."""

import random
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from foveal.pipeline.metadata.choices import read_choices
from foveal.runtime.text import as_csv
from foveal.tools import cli
from tests.samples import picture
from tests.tools.preview.test_gallery import preview
from tests.tools.score_files.test_what_was_scored import REJECTED

pytestmark = pytest.mark.slow

HEADER = "path", "score", "quality", "group", "width", "height"
ODD_NAME = '=1+1 "é", <img src=x> it\'s.jpg'


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_page(rows, *options):
    for number, (path, *_) in enumerate(rows):
        Path(path).parent.mkdir(exist_ok=True)
        picture(number, (64, 48)).save(path)
    Path("my scores.csv").write_text(as_csv([HEADER, *rows]), "utf-8")
    preview("my scores.csv", *options)
    return Path("preview.html")


@pytest.fixture
def burst():
    """A burst of three, and two photos alone."""
    frames = [(f"{n}.jpg", (6, 1.5, 1)[n], 50 - n, "g", 64, 48) for n in range(3)]
    return make_page([*frames, (ODD_NAME, 3, 9, "h", 64, 48), ("4.jpg", 2, 9, "i", 64, 48)])


def verdicts(page):
    return page.locator("main .verdict").all_text_contents()


def save(page):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(file := Path("Downloads", download.value.suggested_filename))
    return file


def selected(page):
    """The names of the photos that the page's command copies."""
    words = shlex.split(page.input_value("#select").replace("~/", ""))
    if "--choices" in words and not Path(words[-3]).exists():
        save(page)
    shutil.rmtree(words[-1], ignore_errors=True)
    result = CliRunner().invoke(cli.main, words[1:], catch_exceptions=False)
    assert result.exit_code == 0 or "Nothing is left" in result.stderr, result.stderr
    return {path.name for path in Path(words[-1]).rglob("*.jpg")}


@pytest.mark.parametrize(("room", "folder"), [(40, "."), (16, "absolute")])
def test_what_the_page_shows_as_kept_is_what_its_command_selects(visit, room, folder):
    draw = random.Random(room)
    folder = Path.cwd() / folder if folder == "absolute" else Path(folder)
    rows = [  # With ties, groups of every size, and copies too small to stand for them.
        (
            str(folder / f"{n}.jpg"),
            draw.randrange(30, 60, 2) / 10,
            draw.randrange(4),
            draw.choice([None, *"abcdefghijkl"]),
            *draw.choice([(64, 48), (64, 48), (32, 24)]),
        )
        for n in range(36)
    ]
    page = visit(make_page(rows, f"--thumbnails={room}"))
    shown = page.locator("main .name").all_text_contents()
    buttons = page.locator("main :is([name=keep], [name=reject], [name=best])")
    thresholds = page.locator("[name=threshold]")
    for turn in range(24):
        if turn >= 6:
            buttons.nth(draw.randrange(buttons.count())).dispatch_event("click")
        if page.is_checked("#groups") == (turn % 3 == 0):
            page.dispatch_event("#groups", "click")
        if turn % 2:
            page.fill("#count", str(draw.randrange(1, 20)))
        else:
            thresholds.nth(draw.randrange(thresholds.count())).dispatch_event("click")
        kept = {n for n, said in zip(shown, verdicts(page), strict=True) if said.startswith("Kept")}
        copied = selected(page)
        assert copied & set(shown) == kept, page.input_value("#select")
        assert len(copied) == int(page.text_content("#total"))


@pytest.mark.parametrize("key", ["p", "u"])
def test_a_rejection_can_be_taken_back_once_stars_has_written_it(visit, burst, key):
    page = visit(burst)
    page.locator("main .picture").last.press("x")
    CliRunner().invoke(cli.main, ["stars", "my scores.csv", "--choices", str(save(page))])
    assert 'Rating="-1"' in Path("4.jpg.xmp").read_text()
    page.locator("main .picture").last.press(key)
    assert verdicts(page)[-1].startswith("Kept") and "4.jpg" in selected(page)


def test_choices_by_keyboard_survive_a_reload_and_are_saved(visit, burst):
    page = visit(burst)
    for _ in range(3):
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.value").startswith("foveal select 'my scores.csv'")
    first_command = page.input_value("#select")
    page.focus("main .picture")
    for key in "c", "Shift+X", "ArrowRight":
        page.keyboard.press(key)
    assert page.locator("dialog .crop").count() == 3
    for key in "Shift+B", "p", "4", "Escape":
        page.keyboard.press(key)
    page.fill("#count", "2")
    page.reload()
    expected = ["Rejected", "Another frame is kept", "Kept", "Kept by you ★★★★", "Below the cut"]
    assert verdicts(page) == expected
    assert [(row.path, row.choice, row.rating, row.best) for row in read_choices(save(page))] == [
        ("0.jpg", "reject", None, False),
        ("1.jpg", None, None, False),
        ("2.jpg", None, None, True),
        (ODD_NAME, "keep", 4, False),
    ]
    assert "\n\"'=1+1" in (file := save(page)).read_text("utf-8")
    assert selected(page) == {"2.jpg", ODD_NAME}
    Path("0.jpg.xmp").write_text(REJECTED)  # As `stars` would. The pick keeps this photo's place.
    assert selected(page) == {"2.jpg", ODD_NAME}
    assert page.input_value("#select").split()[-1] != first_command.split()[-1]
    page.click("main [name=reject] >> nth=0")
    assert save(page) != file  # Else a browser would add "(1)", and the command read the old one.


def test_choosing_by_touch_on_a_phone(visit, burst):
    page = visit(burst, 340)
    page.tap("main [name=reject] >> nth=4")
    assert page.locator("main img").last.evaluate("img => getComputedStyle(img).opacity") != "1"
    page.tap("main [name=group] >> nth=0")
    left, right, _ = (crop.bounding_box() for crop in page.locator("dialog .crop").all())
    assert left["y"] == right["y"] and right["x"] + right["width"] <= 340
    page.tap("dialog [name=best] >> nth=1")
    page.tap("dialog .picture >> nth=1")
    assert page.locator("dialog img").bounding_box()["width"] > 300
    page.tap("dialog [name=rate][value='2']")
    page.tap("[name=close]")
    assert verdicts(page)[1::3] == ["Kept ★★", "Rejected"]
    assert page.evaluate("document.documentElement.scrollWidth") == 340
