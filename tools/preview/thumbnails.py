"""The JPEGs in a page. They are encoded from pixels alone, so they hold no metadata."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.pipeline.photos.decoding import Rejected, open_image, to_srgb
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import progress, say, warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.containers import read_samples
from foveal.shards.recipe import REDUCED
from foveal.tools.score_files.changes import Changes
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.row import Score

SIDE, LARGE_SIDE, CROP_SIDE = 256, 1600, 512
QUALITY, CROP_QUALITY, CROWDED_QUALITY = 75, 85, 55
PIXELS_PER_BYTE = 10  # In the data URL of a plain photo. It sets the first size that is tried.
PAGE_BYTES = 100_000_000  # Only thumbnails may go past it.
CHANGED = "changed since it was scored"

Content = str | bytes | Rejected  # A file, its content, or why there is neither.
Spot = tuple[float, float]  # As shares of a photo's width and height.


@dataclass(frozen=True)
class Thumbnail:
    """A photo's data URLs, or the reason why it has none."""

    url: str | None = None
    large: str | None = None
    crop: str | None = None  # At full resolution.
    size: tuple[int, int] | None = None  # Of the original.
    error: str | None = None


def data_url(image: Image.Image, side: int = 480, quality: int = 88) -> str:
    """An image made from an array, as a JPEG of at most `side` pixels for the `src` of an `img`."""
    image = image.copy()
    image.thumbnail((side, side))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=quality, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def _thumbnail(source: Path | bytes, share: int, spot: Spot | None) -> Thumbnail:
    """The thumbnail, a crop of at most `share` bytes, and a large copy in the room that is left."""
    room, crop = 2 * share if spot else share, None
    side = min(max(math.isqrt(room * PIXELS_PER_BYTE), SIDE), LARGE_SIDE)
    photo = Ingest(side, REDUCED).from_file(source)
    if spot and photo.original_size:
        with suppress(Rejected, OSError):  # A photo may be too large to decode whole.
            file = io.BytesIO(source if isinstance(source, bytes) else source.read_bytes())
            whole = to_srgb(open_image(file, max(photo.original_size)))
            crop = _within(share, partial(_crop_url, whole, spot), CROP_SIDE)
    url = data_url(photo.image, SIDE, QUALITY)
    room -= len(url) + len(crop or "")
    quality = QUALITY if side == LARGE_SIDE else CROWDED_QUALITY
    large = _within(room, partial(data_url, photo.image, quality=quality), max(photo.image.size))
    return Thumbnail(url, large, crop, photo.original_size)


def _crop_url(image: Image.Image, spot: Spot, side: int) -> str:
    """A square around the spot, which is moved to lie within the image."""
    width, height = min(side, image.width), min(side, image.height)
    left = min(max(0, round(spot[0] * image.width - width / 2)), image.width - width)
    top = min(max(0, round(spot[1] * image.height - height / 2)), image.height - height)
    return data_url(image.crop((left, top, left + width, top + height)), side, CROP_QUALITY)


def _within(room: int, encode: Callable[[int], str], side: int) -> str | None:
    """Encode at this side or a smaller one that fits, unless that is no more than a thumbnail's."""
    while side > SIDE and room > 0:
        if len(url := encode(side)) <= room:
            return url
        side = int(0.95 * side * math.sqrt(room / len(url)))
    return None


def make_thumbnails(
    scores: Sequence[Score],
    spots: Mapping[Score, Spot],
    find: Find,
    changes: Changes | None = None,
) -> dict[Score, Thumbnail]:
    """Decode these photos and samples, and crop those that have `spots`."""
    decoders = DecoderPool()
    share = PAGE_BYTES // max(1, len(scores) + len(spots))  # A photo with a crop gets two.

    def make(item: tuple[Score, Content]) -> tuple[Score, Thumbnail]:
        score, content = item
        if isinstance(content, Rejected):
            return score, Thumbnail(error=str(content))
        if changes and changes.has_changed(score, content if isinstance(content, bytes) else None):
            return score, Thumbnail(error=CHANGED)
        (made,) = decoders.map(partial(_thumbnail, share=share, spot=spots.get(score)), [content])
        return score, Thumbnail(error=str(made)) if isinstance(made, Rejected) else made

    thumbnails = {}
    contents, threads = _contents(scores, find), core_count()
    with progress("Making thumbnails", len(scores)) as advance:
        for score, thumbnail in map_ahead(make, contents, threads, 2 * threads):
            thumbnails[score] = thumbnail
            advance(1)
    if failed := [f"{s.key or s.path} ({t.error})" for s, t in thumbnails.items() if t.error]:
        warn(f"no thumbnail for {pluralize(len(failed), 'photo')}: {summarize_names(failed)}.")
    if any(thumbnail.error == CHANGED for thumbnail in thumbnails.values()):
        say("Score the changed photos again or, to show them as they are, add --allow-changed.")
    return thumbnails


def _contents(scores: Sequence[Score], find: Find) -> Iterator[tuple[Score, Content]]:
    """Each score's file or encoded image. A container is read once, up to its last wanted key."""
    wanted: dict[tuple[str, str | None], dict[str, list[Score]]]
    wanted = defaultdict(lambda: defaultdict(list))
    for score in scores:
        path = find(str(score.path))
        if score.key is not None:
            wanted[path, score.image_column][score.key].append(score)
        else:
            yield score, path
    for (container, column), by_key in wanted.items():
        reason = "missing"
        try:
            for key, image, *_ in read_samples(container, column):
                if image is not None:
                    yield from ((score, image) for score in by_key.pop(key, ()))
                if not by_key:
                    break
        except (FovealError, OSError) as error:
            warn(str(error))
            reason = "unreadable"  # The error names a path, which the page must not.
        yield from ((score, Rejected(reason)) for rest in by_key.values() for score in rest)
