"""The pictures that the built-in heads are fitted on: rated ones, and synthetic copies of those."""

import csv
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple
from urllib.parse import quote
from urllib.request import urlopen

from PIL import Image

from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.errors import FovealError
from foveal.runtime.files import atomic_write
from foveal.tools.remake_builtin.synthetic import FAULTS

RATINGS = Path(__file__).with_name("ratings.csv")
GITHUB = "https://raw.githubusercontent.com"
RATED_SIDE = 384
# The least share of each side that a crop keeps, and the share of crops that also get a fault.
MIN_CROP, FAULTY_CROPS = 0.5, 0.3
CROP_FAULTS = ("blur", "shake", "dark", "upscaled", "watermark", "watermark")


class Rated(NamedTuple):
    """A row of ratings.csv, which docs/built-in.md describes."""

    photo: str
    score: str
    people: str
    kind: str
    licence: str
    source: str
    commit: str
    source_path: str
    box: str

    @property
    def publisher(self) -> str:
        return self.source.partition("/")[0]


class Synthetic(NamedTuple):
    """A picture that was made from the `original`, with a `fault` from `FAULTS`."""

    photo: str
    original: str
    fault: str


def read_ratings(table: Path = RATINGS) -> list[Rated]:
    with table.open(encoding="utf-8", newline="") as file:
        return [Rated(**row) for row in csv.DictReader(file)]


def download(picture: Rated, data: Path, host: str = GITHUB) -> None:
    """Fetch a picture that `data` lacks from its repository, and cut it to what was rated."""
    if (path := data / picture.photo).exists():
        return
    if not picture.commit:
        raise FovealError(f"There is no file {path}. Get it from {picture.source}.")
    url = f"{host}/{picture.source}/{picture.commit}/{quote(picture.source_path)}"
    try:
        with urlopen(url, timeout=60) as response:
            image = Ingest(working_size=4 * RATED_SIDE).from_file(response.read()).image
    except OSError as error:
        raise FovealError(f"Cannot download {url}: {error}. Save it as {path}.") from None
    if picture.box:
        fractions = map(float, picture.box.split())
        left, top, right, bottom = (f * n for f, n in zip(fractions, image.size * 2, strict=True))
        image = image.crop((left, top, right, bottom))
    image.thumbnail((RATED_SIDE, RATED_SIDE), Image.Resampling.LANCZOS)
    _save(image, path)


def synthesize(rated: Sequence[Rated], data: Path) -> list[Synthetic]:
    """Write each fault's pictures into `data`. The same table always gives the same ones."""
    originals = [picture.photo for picture in rated if picture.kind != "junk"]
    made: list[Synthetic] = []
    for name, fault in FAULTS.items():
        rng = Random(name)
        for original in rng.sample(originals, min(fault.pictures, len(originals))):
            made.append(Synthetic(f"synthetic/{len(made)}-{name}.jpg", original, name))
            with Image.open(data / original) as image:
                _save(fault.make(image.convert("RGB"), rng), data / made[-1].photo)
    return made


def crop(rated: Sequence[Rated], data: Path) -> list[Synthetic]:
    """Write a crop of each picture into `data`. Only `fast` learns from them, with no rating."""
    made: list[Synthetic] = []
    rng = Random("crops")
    for picture in rated:
        if picture.kind == "junk":
            continue
        with Image.open(data / picture.photo) as image:
            width, height = (round(side * rng.uniform(MIN_CROP, 0.85)) for side in image.size)
            left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
            part = image.convert("RGB").crop((left, top, left + width, top + height))
        fault = rng.choice(CROP_FAULTS) if rng.random() < FAULTY_CROPS else ""
        made.append(Synthetic(f"crops/{len(made)}.jpg", picture.photo, fault))
        _save(FAULTS[fault].make(part, rng) if fault else part, data / made[-1].photo)
    return made


def _save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        image.save(file, "JPEG", quality=90)
