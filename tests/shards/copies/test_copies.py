import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from foveal.shards.copies import search as copies
from foveal.shards.copies.search import find_copies
from foveal.shards.copies.shots import FACTS, facts_of, group_photos
from foveal.shards.copies.signatures import from_bytes, signature
from tests.scenery import landscape, versions


def signatures(images):
    return from_bytes(b"".join(signature(np.asarray(image)) for image in images))


def grouped(images, known=()):
    ids = [f"{n:04d}" for n in range(len(images))]
    digests = [str(hash(image.tobytes())) for image in images]
    groups = [*known, *[None] * (len(ids) - len(known))]
    facts = np.array([facts_of(digest, None, None) for digest in digests], FACTS)
    return group_photos(ids, groups, signatures(images), facts)


@pytest.fixture(params=["exact", "hashed"])
def either_search(request, monkeypatch):
    if request.param == "hashed":
        monkeypatch.setattr(copies, "MOST_EXACT_PAIRS", 0)
        monkeypatch.setattr(copies, "BUCKET_SIZE", 30)


@pytest.mark.usefixtures("either_search")
def test_copies_share_a_group_and_other_photos_do_not():
    images = [copy for seed in range(60) for copy in versions(landscape(seed)).values()]
    assert grouped(images) == [f"{n - n % 4:04d}" for n in range(240)]


@pytest.mark.usefixtures("either_search")
def test_each_side_learns_its_copy():
    first = signatures(landscape(seed) for seed in range(100))
    second = signatures(versions(landscape(seed))["half"] for seed in range(80, 200))
    of_first, of_second = find_copies(first, second)
    assert of_first.tolist() == [-1] * 80 + list(range(20))
    assert of_second.tolist() == list(range(80, 100)) + [-1] * 100


@pytest.mark.usefixtures("either_search")
def test_mirrored_copies_are_found():
    photos = [landscape(seed, (320, 240)) for seed in range(60)]
    mirrored = [ImageOps.mirror(photo.reduce(2)) for photo in photos]
    assert find_copies(signatures(mirrored), signatures(photos))[0].tolist() == list(range(60))
    assert grouped(photos + mirrored) == [f"{n % 60:04d}" for n in range(120)]


def test_groups_do_not_depend_on_the_order_of_the_photos():
    wide = landscape(0, (1000, 240))
    frames = [wide.crop((x, 0, x + 320, 240)) for x in range(0, 600, 4)]
    forwards, backwards = grouped(frames), grouped(frames[::-1])[::-1]
    assert (
        len(set(forwards))
        == len(set(backwards))
        == len(set(zip(forwards, backwards, strict=True)))
        > 1
    )


def test_real_photos_match_their_copies_and_few_others(reference_data):
    photos = [Image.open(p).convert("RGB") for p in sorted(reference_data.glob("oasis/images/*"))]
    edited = [copy for photo in photos[::6] for copy in versions(photo).values()]
    edited += [ImageEnhance.Brightness(photo).enhance(1.3) for photo in photos[::6]]
    assert (find_copies(signatures(edited), signatures(photos))[0] >= 0).mean() > 0.99
    assert len(set(grouped(photos))) > 0.98 * len(photos)


def test_a_later_photo_joins_a_group_and_never_merges_two():
    scene = landscape(0, (680, 480))
    left, right, middle = (scene.crop((x, 0, x + 640, 480)) for x in (0, 16, 6))
    assert grouped([left, right, middle]) == ["0000"] * 3
    assert grouped([left, right, middle], known=["x", "y"]) == ["x", "y", "x"]


def test_a_slow_pan_is_not_chained_into_one_group():
    wide = landscape(0, (2400, 240))
    sizes = Counter(grouped([wide.crop((x, 0, x + 320, 240)) for x in range(0, 2000, 4)]))
    assert 2 < max(sizes.values()) < 30


def test_photos_on_one_backdrop_stay_apart_and_their_copies_do_not():
    def product(seed):
        photo = landscape(0)
        photo.paste(landscape(seed + 1, (220, 220)), (210, 130))
        return photo

    products = list(map(product, range(80)))
    jpeg = io.BytesIO()
    products[5].save(jpeg, "JPEG", quality=50)
    groups = grouped([*products, Image.open(jpeg)])
    assert len(set(groups)) > 70 and groups[-1] == groups[5]


def test_a_long_burst_is_one_group():
    shifts = np.random.default_rng(0).integers(11, size=(40, 2)).tolist()
    scenes = [landscape(seed, (490, 390)) for seed in range(3)]
    frames = [scene.crop((x, y, x + 480, y + 380)) for scene in scenes for x, y in shifts]
    assert grouped(frames) == [f"{n - n % 40:04d}" for n in range(120)]


def test_many_copies_of_one_photo_are_one_group():
    scene = landscape(0)
    assert len(set(grouped([scene.resize((300 + n, 225)) for n in range(100)]))) == 1


def test_flat_photos_match_only_their_own_pixels():
    flats = [Image.new("RGB", (64, 48), colour) for colour in ("red", "white", "red")]
    assert grouped(flats) == ["0000", "0001", "0000"]
