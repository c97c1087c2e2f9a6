"""The scored photos that `foveal select` and the gallery both leave out."""

from pathlib import Path

from foveal.pipeline.metadata.stars import Kind, RatingReader
from foveal.pipeline.photos.listing import program_folder
from foveal.runtime.text import pluralize, summarize_names
from foveal.tools.score_files.reader import Find
from foveal.tools.score_files.row import Score

REJECTED, CACHED = Kind.REJECTED.value, "in a photo program's cache"
NAMES_SHOWN = 20


class Exclusions:
    """Finds the photos that no selection holds, and keeps their names."""

    def __init__(self, find: Find) -> None:
        self._find, self._reader = find, RatingReader()
        self._names: dict[str, set[str]] = {REJECTED: set(), CACHED: set()}

    def allows(self, row: Score, has_choice: bool = False) -> bool:
        """A photo's row in a file of choices replaces a rejection that came from such a file."""
        if row.key is not None or "://" in (path := self._find(str(row.path))):
            return True
        if program_folder(path):
            self._names[CACHED].add(str(row.path))
            return False
        found = self._reader.read(Path(path))
        # A -1 counts even in a shared sidecar.
        if found.rating.stars != -1 or (has_choice and found.is_rejected_by_choice):
            return True
        self._names[REJECTED].add(str(row.path))
        return False

    def notes(self, *, with_names: bool = True) -> list[str]:
        """A sentence for each reason for which photos were left out."""
        return [
            f"Left out {pluralize(len(names), 'photo')} {reason}"
            + (f": {summarize_names(sorted(names), NAMES_SHOWN)}." if with_names else ".")
            for reason, names in self._names.items()
            if names
        ]
