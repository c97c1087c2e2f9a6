"""Synthetic pictures that teach the built-in heads to mark down faults which their ratings lack.

Each function takes a picture and returns a spoiled copy, or a page that may show the picture.
"""

from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

import matplotlib
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

Colour = tuple[int, ...]

FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "STIXGeneralItalic")
WORDS = (
    "the of and to in for with from account order total date report search home settings message "
    "share open file edit view help new next price number page section result system time name"
)
MARKS = ("© {} {}", "{} {} Photography", "{}stock", "www.{}{}.com", "PROOF", "SAMPLE", "@{}_{}")
PAGE_SIZES = ((1280, 800), (1280, 720), (1024, 768), (540, 1170), (600, 1066))


def blur(picture: Image.Image, rng: Random) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(rng.uniform(0.003, 0.012) * max(picture.size)))


def shake(picture: Image.Image, rng: Random) -> Image.Image:
    radius = rng.uniform(0.006, 0.025) * max(picture.size)
    return picture.filter(ImageFilter.BoxBlur(rng.choice([(radius, 0), (0, radius)])))


def darken(picture: Image.Image, rng: Random) -> Image.Image:
    return ImageEnhance.Brightness(picture).enhance(rng.uniform(0.1, 0.4))


def upscale(picture: Image.Image, rng: Random) -> Image.Image:
    small = ImageOps.contain(picture, (rng.randint(60, 170),) * 2)
    return small.resize(picture.size, rng.choice(list(Image.Resampling)))


def blank(picture: Image.Image, rng: Random) -> Image.Image:
    colour = rng.choice([(0, 0, 0), (255, 255, 255), _grey(rng, 0, 255), _colour(rng)])
    return Image.new("RGB", picture.size, colour)


def watermark(picture: Image.Image, rng: Random) -> Image.Image:
    """Text that is tiled over the picture, written across it, or signed near an edge."""
    text = rng.choice(MARKS).format(_words(rng, 1).title(), _words(rng, 1).title())
    layout, side = rng.choice(["tiled", "across", "signed"]), max(picture.size)
    share = rng.uniform(0.55, 0.9) if layout == "across" else rng.uniform(0.2, 0.4)
    font = _font(rng, 100)
    font = font.font_variant(size=100 * share * picture.width / font.getlength(text))
    mask = Image.new("L", (2 * side, 2 * side))
    draw, opacity = ImageDraw.Draw(mask), rng.randint(150 if layout == "signed" else 80, 230)
    places = [(0.0, 0.0)]
    if layout == "tiled":
        step = share * picture.width * rng.uniform(1.1, 1.6)
        places = [
            ((x + y % 2 / 2) * step, y * step / 2) for x in range(-5, 6) for y in range(-9, 9)
        ]
    elif layout == "signed":
        x, y = rng.choice([-1, 0, 1, 1]), rng.choice([-1, 1, 1, 1])
        places = [(x * (0.47 - share / 2) * picture.width, y * (0.48 * picture.height - font.size))]
    for left, top in places:
        draw.text((side + left, side + top), text, opacity, font, anchor="mm")
    if layout != "signed":
        mask = mask.rotate(rng.choice([0, rng.uniform(-40, 40)]), Image.Resampling.BICUBIC)
    left, top = side - picture.width // 2, side - picture.height // 2
    mask = mask.crop((left, top, left + picture.width, top + picture.height))
    ink = Image.new("RGB", picture.size, rng.choice(["white"] * 4 + ["black", "grey"]))
    return Image.composite(ink, picture, mask)


def screenshot(picture: Image.Image, rng: Random) -> Image.Image:
    """A program's window or a phone's screen, with bars, text, buttons and often the picture."""
    width, height = rng.choice(PAGE_SIZES)
    paper, ink = _grey(rng, 235, 255), _grey(rng, 0, 70)
    if rng.random() < 0.35:
        paper, ink = _grey(rng, 0, 50), _grey(rng, 190, 255)
    page, font = Image.new("RGB", (width, height), paper), _font(rng, rng.randint(14, 24))
    draw, accent, line = ImageDraw.Draw(page), _colour(rng), round(1.6 * font.size)
    left = rng.choice([0, width // 5]) if width > height else 0
    draw.rectangle((0, 0, left, height), _grey(rng, paper[0] - 20, paper[0] + 20))
    draw.text((10, 3 * line), _lines(rng, 15, 2) if left else "", ink, font, spacing=line / 2)
    draw.rectangle((0, 0, width, 2 * line), rng.choice([accent, _grey(rng, 40, 220)]))
    draw.text((20, line / 2), _words(rng, 6).title().replace(" ", "     "), ink, font)
    left, top = left + 20, 3 * line
    while top < height:
        match rng.choice(["text", "text", "buttons", "picture"]):
            case "text":
                count = rng.randint(2, 7)
                text = _lines(rng, count, round((width - left) / font.size / 3))
                draw.text((left, top), text, ink, font, spacing=line - font.size)
                top += (count + 1) * line
            case "buttons":
                for x in range(left, rng.randint(left + 1, width), 6 * line):
                    draw.rounded_rectangle((x, top, x + 5 * line, top + 1.5 * line), 8, accent)
                    draw.text((x + line, top + line / 3), _words(rng, 1), paper, font)
                top += 3 * line
            case "picture":
                shown = ImageOps.contain(picture, (width - left - 20, rng.randint(120, 480)))
                page.paste(shown, (rng.randint(left, width - shown.width), top))
                top += shown.height + line
    return page


def document(picture: Image.Image, rng: Random) -> Image.Image:
    """A printed page, scanned or lying askew on the picture."""
    page, columns = Image.new("RGBA", (850, 1100), _grey(rng, 215, 280)), rng.choice([1, 1, 2, 3])
    draw, font = ImageDraw.Draw(page), _font(rng, rng.randint(9, 30 // columns + 4))
    draw.text((50, 40), _words(rng, 3).title(), "black", _font(rng, rng.randint(20, 60)))
    width = 750 // columns
    for left in range(50, 800, width):
        top = 130.0
        while top < 1000:
            text = _lines(rng, rng.randint(1, 14), round(width / font.size / 2.9))
            draw.text((left, top), text, _grey(rng, -60, 60), font, spacing=2)
            top = draw.textbbox((left, top), text, font, spacing=2)[3] + font.size
            if rng.random() < 0.15:
                figure = ImageOps.contain(picture.convert("L"), (width - 20, 260))
                page.paste(figure, (left, round(top)))
                top += figure.height + font.size
    if rng.random() < 0.5:
        return page.convert("RGB")
    page = page.rotate(rng.uniform(-8, 8), Image.Resampling.BICUBIC, expand=True)
    desk = blur(picture, rng).resize(page.size).convert("RGBA")
    return Image.alpha_composite(desk, page).convert("RGB")


def _font(rng: Random, size: float) -> ImageFont.FreeTypeFont:
    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    return ImageFont.truetype(folder / f"{rng.choice(FONTS)}.ttf", size)


def _words(rng: Random, count: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=count))


def _lines(rng: Random, count: int, words: int) -> str:
    return "\n".join(_words(rng, rng.randint(words // 2, words)) for _ in range(count))


def _grey(rng: Random, darkest: int, lightest: int) -> Colour:
    return (min(max(rng.randint(darkest, lightest), 0), 255),) * 3


def _colour(rng: Random) -> Colour:
    return tuple(rng.randrange(256) for _ in range(3))


class Fault(NamedTuple):
    """How to make a kind of synthetic picture, how many to make, and how to label them.

    A label is the original's, from 0 to 100, times the factor for that head.
    """

    make: Callable[[Image.Image, Random], Image.Image]
    pictures: int
    beauty: float
    quality: float


FAULTS = {
    "blur": Fault(blur, 120, beauty=0.7, quality=0.5),
    "shake": Fault(shake, 80, beauty=0.7, quality=0.55),
    "dark": Fault(darken, 150, beauty=0.7, quality=0.6),
    "upscaled": Fault(upscale, 150, beauty=0.8, quality=0.6),
    "watermark": Fault(watermark, 500, beauty=0.85, quality=0.7),
    "screenshot": Fault(screenshot, 200, beauty=0.2, quality=0.3),
    "document": Fault(document, 120, beauty=0.2, quality=0.3),
    "blank": Fault(blank, 30, beauty=0.05, quality=0.05),
}
