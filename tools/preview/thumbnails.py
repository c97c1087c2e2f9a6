"""Small JPEGs for a page. They are encoded from pixels alone, so they hold no metadata."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from foveal.pipeline.photos.decoder_pool import DecoderPool
from foveal.pipeline.photos.decoding import Rejected, read_header
from foveal.pipeline.photos.decoding.formats import identify
from foveal.pipeline.photos.decoding.heif import open_heic
from foveal.pipeline.photos.decoding.reasons import rejecting_damage
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages.ingest import Ingest
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location, storage
from foveal.runtime.terminal import progress, say, warn
from foveal.runtime.text import pluralize, summarize_names
from foveal.runtime.threads import core_count, map_ahead
from foveal.shards.containers import read_samples
from foveal.shards.recipe import REDUCED
from foveal.tools.score_files.changes import Changes
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.row import Score

SIDE, QUALITY = 256, 75
SMALLEST_COPY = 160, 160
CHANGED = "changed since it was scored"

Content = str | bytes | Rejected  # A file, its content, or why there is neither.


@dataclass(frozen=True)
class Thumbnail:
    """A photo's data URL, or the reason why it has none."""

    url: str | None = None
    error: str | None = None


class ThumbnailIngest(Ingest):
    """Decodes a JPEG at its smallest scale that will do, and takes a HEIC's own small copy.

    That is several times quicker than the decode for a model, whose pixels have to be accurate.
    """

    def from_file(self, source: Location | bytes) -> Photo:
        with (
            suppress(Rejected, OSError),
            io.BytesIO(source) if isinstance(source, bytes) else storage(source).open() as file,
            rejecting_damage(),
        ):
            is_heic = identify(file) == "HEIF"
            image = open_heic(file) if is_heic else read_header(file)
            if image and image.draft(None, SMALLEST_COPY if is_heic else (SIDE, SIDE)):
                return self.from_image(image)
        return super().from_file(source)


def data_url(image: Image.Image, side: int = 480, quality: int = 88) -> str:
    """An image made from an array, as a JPEG of at most `side` pixels for the `src` of an `img`."""
    image = image.copy()
    image.thumbnail((side, side))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=quality, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def _thumbnail_url(file: Location | bytes) -> str:
    return data_url(ThumbnailIngest(SIDE, REDUCED).from_file(file).image, SIDE, QUALITY)


def make_thumbnails(
    scores: Sequence[Score],
    find: Find,
    changes: Changes | None = None,
) -> dict[Score, Thumbnail]:
    """Decode these photos and samples. `find` says where a score's `path` leads."""
    decoders = DecoderPool()

    def make(item: tuple[Score, Content]) -> tuple[Score, Thumbnail]:
        score, content = item
        if isinstance(content, Rejected):
            return score, Thumbnail(error=str(content))
        if changes and changes.has_changed(score, content if isinstance(content, bytes) else None):
            return score, Thumbnail(error=CHANGED)
        (url,) = decoders.map(_thumbnail_url, [content])
        return score, Thumbnail(error=str(url)) if isinstance(url, Rejected) else Thumbnail(url)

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
