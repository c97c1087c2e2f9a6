"""A folder's labels, from the stars that a person has set."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from foveal.pipeline.datasets.dataset import NEED_A_TABLE, DatasetSpec
from foveal.pipeline.metadata.stars import THREADS, Kind, Rating, RatingReader, Tally
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location, on_disk
from foveal.runtime.terminal import say
from foveal.runtime.text import command
from foveal.runtime.threads import map_ahead
from foveal.shards.labels import Scale

SCALE = Scale("score", (1.0, 2.0, 3.0, 4.0, 5.0))
TRUE_OF_STARS = {"scale": "1-5", "direction": "higher", "zero": "unrated"}


def read_stars(
    source: DatasetSpec, files: Mapping[str, str], advice: str
) -> tuple[dict[str, float], list[str]]:
    """The stars of the rated photos among `files`, by id, and notes that account for the rest.

    A stored photo that has lost its stars is kept, with NaN. `advice` says how to give a table.
    """
    for name in *NEED_A_TABLE, *TRUE_OF_STARS:
        if getattr(source, name) not in (None, "", TRUE_OF_STARS.get(name)):
            option = "--" + name.replace("_", "-")
            problem = f"{option} is for a table of labels, and none is in use. {advice}"
            raise FovealError(f"{problem} To learn from stars, give {option} ''.")
    stars, tally = {}, Tally()
    for photo, rating in zip(files, _ratings(source, files.values()), strict=True):
        tally.add(photo, rating)
        if rating.kind is Kind.STARS and rating.stars:
            stars[photo] = rating.stars

    others = tally.counts(Kind.FOVEAL, Kind.NONE, Kind.REJECTED, Kind.CLEARED)
    notes = [f"Left out {line}" for line in ([f"{others}."] if others else []) + tally.doubts()]
    if not stars:
        for note in notes:
            say(note)
        raise FovealError(
            f"Found no ratings of yours for the photos in {source.root}. Give some of them stars "
            f"in your photo program, or rate them in a table. {advice}"
        )
    counts = ", ".join(f"{n:,} with {s:g}" for s, n in sorted(Counter(stars.values()).items()))
    notes.insert(0, f"Took the labels from {tally.counts(Kind.STARS)}: {counts}.")
    kept = {photo: math.nan for photo in files if photo in source.stored_ids}
    return kept | stars, notes


def refuse_rival_table(source: DatasetSpec, files: list[str], table: Location) -> None:
    """Stop if a person's stars and a table that nobody named could both be the labels."""
    for file, rating in zip(files, _ratings(source, files), strict=True):
        if rating.kind is Kind.STARS:
            raise FovealError(
                f"{source.root} holds both the table {table.name} and photos with your stars, such "
                f"as {file}. Choose the labels with --stars or {command('--labels', table)}."
            )


def _ratings(source: DatasetSpec, files: Iterable[str]) -> Iterator[Rating]:
    root, reader = on_disk(source.root), RatingReader(source.one_star)
    return map_ahead(lambda file: reader.read(root / file).rating, files, THREADS, 100)
