"""A folder's labels, from the choices that a person made in a gallery."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from foveal.pipeline.datasets.dataset import DatasetSpec
from foveal.pipeline.datasets.star_labels import Judgements, kept_over_rejected, read_ratings
from foveal.pipeline.metadata.choices import KEEP, REJECT, Chosen, match_choices, read_choices
from foveal.pipeline.metadata.stars import Kind
from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.runtime.storage import Location, on_disk
from foveal.runtime.tables.photo_matching import clean_path, photo_id
from foveal.runtime.text import pluralize


def read_judgements(
    source: DatasetSpec, tables: list[Location], files: Mapping[str, str]
) -> Judgements:
    """Stars are scores. A group's best beats its other frames, and a kept photo a rejected one.

    Photos are compared only within a file, as each shoot has its own bar. A photo that has no row
    counts as rejected if its sidecar says so, since galleries leave such photos out.
    """
    root, found = on_disk(source.root).absolute(), Judgements({}, [], [])
    ids = {str(root / file): photo for photo, file in files.items()}
    matched = [_read_rows(table, ids) for table in tables]
    unlisted = [photo for photo in files if not any(photo in rows for rows in matched)]
    ratings = zip(unlisted, read_ratings(source, (files[p] for p in unlisted)), strict=True)
    rejected_elsewhere = [photo for photo, rating in ratings if rating.kind is Kind.REJECTED]
    for table, rows in zip(tables, matched, strict=True):
        rejected = [photo for photo, row in rows.items() if row.choice == REJECT]
        rated = {photo: float(row.rating) for photo, row in rows.items() if row.rating}
        stars = {photo: rating for photo, rating in rated.items() if rows[photo].choice != REJECT}
        groups = defaultdict(list)
        for photo, row in rows.items():
            groups[row.group].append(photo)
        bests = [photo for photo, row in rows.items() if row.best]
        pairs = [(best, p) for best in bests for p in groups[rows[best].group] if p != best]
        kept = [p for p, row in rows.items() if (row.choice or (p in stars and KEEP)) == KEEP]
        found.stars.update(stars)
        found.pairs.extend(pairs + kept_over_rejected(kept, rejected + rejected_elsewhere))
        found.notes.append(
            f"Read {table.name}: {len(kept):,} kept or starred, {len(rejected):,} rejected, "
            f"{len(stars):,} with stars, and the best of {pluralize(len(bests), 'group')}."
        )
        used = {*found.stars, *(photo for pair in found.pairs for photo in pair)}
        if unused := [photo for photo in kept + rejected if photo not in used]:
            count = pluralize(len(unused), "photo")
            found.notes.append(f"Left out {count} with none to compare to, such as {unused[0]}.")
    if rejected_elsewhere:
        count = pluralize(len(rejected_elsewhere), "photo")
        found.notes.append(
            f"Also took {count} that you rejected in sidecars, such as {rejected_elsewhere[0]}."
        )
    return found


def _read_rows(table: Location, ids: Mapping[str, str]) -> dict[str, Chosen]:
    """The rows of a file of choices, by the ids of their photos. `ids` has those by path."""
    choices = read_choices(on_disk(table))
    matches = match_choices(choices, _photos(list(ids), choices))
    return dict(sorted((ids[path], row) for (path, _), row in matches.items()))


def _photos(paths: list[str], choices: list[Chosen]) -> Iterator[tuple[str, None, str | None]]:
    """What `match_choices` takes. Only the files that a choice may be for are read."""
    names = {posixpath.basename(clean_path(row.path)) for row in choices if row.fingerprint}
    for path in paths:
        mark = None
        if photo_id(Path(path).name) in names:
            with suppress(OSError), Path(path).open("rb") as file:  # The build then says why.
                mark = fingerprint(file)
        yield path, None, mark
