"""The data sets of the demo and the bench: scikit-image's sample photos, with synthetic votes."""

import io
import shutil
import tarfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageEnhance, ImageFilter, ImageOps
from skimage import data

from foveal.pipeline.photos.expand import expand
from foveal.runtime.errors import FovealError
from foveal.runtime.files import write_csv, write_if_changed
from foveal.runtime.threads import core_count, in_batches, map_ahead

VOTES_NAME = "synthetic-votes.csv"
VOTES_HEADER = ["photo", "split", *(f"vote_{rating}" for rating in range(1, 11))]
SCENES = ("astronaut", "coffee", "chelsea", "rocket", "stereo_motorcycle", "immunohistochemistry")
BENCH_JPEG_QUALITY = 95  # Gives about AVA's 130 KB a photo.
CAMERA_SIZE = 4032, 3024
CAMERA_GRAIN = 2.5  # In levels. It gives files of about 3 MB, as a camera's are.
PHOTOS_PER_TAR = 1000
# The demo adds two scenes. Each is in one split only, so the model is tested on unseen scenes.
DEMO_SPLITS = {
    "astronaut": "train",
    "rocket": "train",
    "hubble_deep_field": "train",
    "immunohistochemistry": "train",
    "stereo_motorcycle": "train",
    "camera": "val",
    "chelsea": "test",
    "coffee": "test",
}
STRENGTHS = (0.0, 0.3, 0.6, 1.0)

Degradation = Callable[[Image.Image, float, np.random.Generator], Image.Image]


def _add_noise(image: Image.Image, strength: float, rng: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image)
    noisy = pixels + rng.normal(0, 90 * strength, pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


DEGRADATIONS: dict[str, Degradation] = {
    "blur": lambda image, strength, _: image.filter(ImageFilter.GaussianBlur(9 * strength)),
    "noise": _add_noise,
    "haze": lambda image, strength, _: ImageEnhance.Contrast(image).enhance(1 - 0.9 * strength),
    "blocks": lambda image, strength, _: image.reduce(1 + round(15 * strength)).resize(
        image.size, Image.Resampling.NEAREST
    ),
}


def write_demo_photos(folder: Path) -> None:
    """Degrade each scene in known ways. The worse the damage, the lower its synthetic votes."""
    rng = np.random.default_rng(0)
    rows: list[list[object]] = [[*VOTES_HEADER]]
    for subject, split in DEMO_SPLITS.items():
        (folder / subject).mkdir(parents=True, exist_ok=True)
        scene = _load_scene(subject)
        for kind, degrade in DEGRADATIONS.items():
            for strength in STRENGTHS:
                # A different crop each time, so that no two photos are the same.
                left, top, right, bottom = rng.uniform(0, 0.12, 4) * (scene.size * 2)
                image = scene.crop((left, top, scene.width - right, scene.height - bottom))
                jpeg = io.BytesIO()
                degrade(image, strength, rng).save(jpeg, "JPEG", quality=92)
                name = f"{subject}/{kind}-{strength * 100:03.0f}.jpg"
                write_if_changed(folder / name, jpeg.getvalue())
                votes = rng.normal(8 - 5.5 * strength, 1.2, 100).round().clip(1, 10).astype(int)
                rows.append([name, split, *np.bincount(votes, minlength=11)[1:].tolist()])
    write_csv(folder.parent / VOTES_NAME, rows)


def write_bench_photos(folder: Path, count: int, root: Path | None, *, camera: bool) -> int:
    """Write `count` photos made from the scenes, or up to as many of `root`. Return how many.

    None is repeated, since a copy would be scored from the cache.
    """
    folder.mkdir(parents=True)
    if root:
        originals = list(islice(expand([root]), count)) if root.is_dir() else []
        if not originals:
            raise FovealError(f"There are no photos under {root}.")
        for number, original in enumerate(originals):
            shutil.copyfile(original, folder / f"{number}{original.suffix}")
    else:
        scenes = [_load_scene(name) for name in SCENES[:count]]
        write = partial(_write_photo, folder, list(map(_as_camera, scenes)) if camera else scenes)
        list(map_ahead(write, range(count), core_count(), 4 * core_count()))

    rows: list[list[object]] = [[*VOTES_HEADER]]
    for number, path in enumerate(sorted(folder.iterdir())):
        votes = [0, 5, 20, 5, 0, 0, 0, 0, 0, 0]
        rows.append([path.name, "train", *(votes if number % 2 else reversed(votes))])
    write_csv(folder / VOTES_NAME, rows)
    return len(rows) - 1


def write_bench_tars(folder: Path, photos: Path) -> None:
    """Put the photos of `write_bench_photos` in WebDataset tars."""
    folder.mkdir()
    files = (path for path in sorted(photos.iterdir()) if path.name != VOTES_NAME)
    for number, group in enumerate(in_batches(files, PHOTOS_PER_TAR)):
        with tarfile.open(folder / f"{number:05}.tar", "w") as tar:
            for path in group:
                tar.add(path, path.name)


def _random_size(rng: np.random.Generator) -> tuple[int, int]:
    """A size like AVA's: mostly 640 pixels long, with a ratio near 1.4, and a third in portrait."""
    length = rng.choice([640, 720, 800, int(rng.integers(450, 800))], p=[0.61, 0.10, 0.11, 0.18])
    size = int(length), round(length / max(1, rng.lognormal(np.log(1.38), 0.15)))
    return size if rng.random() > 0.33 else size[::-1]


def _as_camera(scene: Image.Image) -> Image.Image:
    pixels = np.asarray(ImageOps.fit(scene, CAMERA_SIZE))
    grain = np.random.default_rng(0).standard_normal((*pixels.shape[:2], 1), np.float32)
    return Image.fromarray((pixels + CAMERA_GRAIN * grain).clip(0, 255).astype(np.uint8))


def _write_photo(folder: Path, scenes: list[Image.Image], number: int) -> None:
    rng, scene = np.random.default_rng(number), scenes[number % len(scenes)]
    if scene.size == CAMERA_SIZE:  # A new crop of this size is slow to make.
        image, subsampling = ImageChops.offset(scene, number, number), "4:2:0"
    else:
        framing = {"bleed": rng.uniform(0, 0.1), "centering": (rng.random(), rng.random())}
        image, subsampling = ImageOps.fit(scene, _random_size(rng), **framing), "4:4:4"  # type: ignore[arg-type]
    image.save(folder / f"{number}.jpg", quality=BENCH_JPEG_QUALITY, subsampling=subsampling)


def _load_scene(name: str) -> Image.Image:
    pixels = getattr(data, name)()  # A stereo pair comes as a tuple.
    return Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")
