"""A folder's labels, from the stars that a person has set and the photos that they rejected."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from foveal.pipeline.datasets.dataset import NEED_A_TABLE, DatasetSpec
from foveal.pipeline.metadata.stars import THREADS, Kind, Rating, RatingReader, Tally
from foveal.runtime.errors import FovealError
from foveal.runtime.storage import Location, on_disk
from foveal.runtime.terminal import say
from foveal.runtime.text import command
from foveal.runtime.threads import map_ahead
from foveal.shards.splits import unit_hashes

TRUE_OF_STARS = {"scale": "1-5", "direction": "higher", "zero": "unrated"}
OPPONENTS = 10  # More pairs of one photo say little more about it.


class Judgements(NamedTuple):
    """A person's stars by id, their pairs of a winner and a loser, and notes on both."""

    stars: dict[str, float]
    pairs: list[tuple[str, str]]
    notes: list[str]


def kept_over_rejected(kept: list[str], rejected: list[str]) -> list[tuple[str, str]]:
    """Pairs in which each photo of the larger set meets up to OPPONENTS of the other."""
    # Shuffled, since neighbours by name are often one scene.
    kept, rejected = ([ids[n] for n in unit_hashes(ids, 0).argsort()] for ids in (kept, rejected))
    fewer, more = sorted([len(kept), len(rejected)])
    meetings = [(n, (n + k) % fewer) for k in range(min(fewer, OPPONENTS)) for n in range(more)]
    if len(kept) == more:
        return [(kept[n], rejected[other]) for n, other in meetings]
    return [(kept[other], rejected[n]) for n, other in meetings]


def read_stars(source: DatasetSpec, files: Mapping[str, str], advice: str) -> Judgements:
    """A photo with stars beats a rejected one. `advice` says how to give a table."""
    for name in *NEED_A_TABLE, *TRUE_OF_STARS:
        if getattr(source, name) not in (None, "", TRUE_OF_STARS.get(name)):
            option = "--" + name.replace("_", "-")
            problem = f"{option} is for a table of labels, and none is in use. {advice}"
            raise FovealError(f"{problem} To learn from stars, give {option} ''.")
    stars, rejected, tally = {}, [], Tally()
    for photo, rating in zip(files, read_ratings(source, files.values()), strict=True):
        tally.add(photo, rating)
        if rating.kind is Kind.STARS and rating.stars:
            stars[photo] = rating.stars
        elif rating.kind is Kind.REJECTED:
            rejected.append(photo)

    unpaired = () if stars else (Kind.REJECTED,)
    others = tally.counts(Kind.FOVEAL, Kind.NONE, *unpaired, Kind.CLEARED)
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
    if rejected:
        notes.insert(1, f"Took {tally.counts(Kind.REJECTED)} as worse than those with stars.")
    return Judgements(stars, kept_over_rejected(list(stars), rejected), notes)


def refuse_rival_table(source: DatasetSpec, files: list[str], table: Location) -> None:
    """Stop if a person's stars and a table that nobody named could both be the labels."""
    for file, rating in zip(files, read_ratings(source, files), strict=True):
        if rating.kind is Kind.STARS:
            raise FovealError(
                f"{source.root} holds both the table {table.name} and photos with your stars, such "
                f"as {file}. Choose the labels with --stars or {command('--labels', table)}."
            )


def read_ratings(source: DatasetSpec, files: Iterable[str]) -> Iterator[Rating]:
    root, reader = on_disk(source.root), RatingReader(source.one_star)
    return map_ahead(lambda file: reader.read(root / file).rating, files, THREADS, 100)
