"""A folder's labels, from the choices that a person made in a gallery."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from foveal.pipeline.datasets.dataset import DatasetSpec
from foveal.pipeline.datasets.star_labels import Judgements, kept_over_rejected
from foveal.pipeline.metadata.choices import KEEP, REJECT, Chosen, match_choices, read_choices
from foveal.pipeline.photos.decoding.fingerprint import fingerprint
from foveal.runtime.storage import Location, on_disk
from foveal.runtime.tables.photo_matching import clean_path, photo_id
from foveal.runtime.text import pluralize


def read_judgements(
    source: DatasetSpec, tables: list[Location], files: Mapping[str, str]
) -> Judgements:
    """Stars are scores. A group's best beats its other frames, and a kept photo a rejected one.

    Photos are compared only within a file, as each shoot has its own bar.
    """
    root, found = on_disk(source.root).absolute(), Judgements({}, [], [])
    ids = {str(root / file): photo for photo, file in files.items()}
    for table in tables:
        choices = read_choices(on_disk(table))
        matches = match_choices(choices, _photos(list(ids), choices))
        rows = dict(sorted((ids[path], row) for (path, _), row in matches.items()))
        stars = {photo: float(row.rating) for photo, row in rows.items() if row.rating}
        groups = defaultdict(list)
        for photo, row in rows.items():
            groups[row.group].append(photo)
        bests = [photo for photo, row in rows.items() if row.best]
        pairs = [(best, p) for best in bests for p in groups[rows[best].group] if p != best]
        rejected = [photo for photo, row in rows.items() if row.choice == REJECT]
        kept = [p for p, row in rows.items() if (row.choice or (p in stars and KEEP)) == KEEP]
        found.stars.update(stars)
        found.pairs.extend(pairs + kept_over_rejected(kept, rejected))
        found.notes.append(
            f"Read {table.name}: {len(kept):,} kept or starred, {len(rejected):,} rejected, "
            f"{len(stars):,} with stars, and the best of {pluralize(len(bests), 'group')}."
        )
        used = {*found.stars, *(photo for pair in found.pairs for photo in pair)}
        if unused := [photo for photo in rows if photo not in used]:
            count = pluralize(len(unused), "photo")
            found.notes.append(f"Left out {count} with none to compare to, such as {unused[0]}.")
    return found


def _photos(paths: list[str], choices: list[Chosen]) -> Iterator[tuple[str, None, str | None]]:
    """What `match_choices` takes. Only the files that a choice may be for are read."""
    names = {posixpath.basename(clean_path(row.path)) for row in choices if row.fingerprint}
    for path in paths:
        mark = None
        if photo_id(Path(path).name) in names:
            with suppress(OSError), Path(path).open("rb") as file:  # The build then says why.
                mark = fingerprint(file)
        yield path, None, mark
