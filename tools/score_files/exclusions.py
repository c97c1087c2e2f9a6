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
        self._names: dict[str, list[str]] = {REJECTED: [], CACHED: []}

    def allows(self, row: Score) -> bool:
        if row.key is not None or "://" in (path := self._find(str(row.path))):
            return True
        if program_folder(path):
            reason = CACHED
        elif self._reader.read(Path(path)).rating.stars == -1:  # Even in a shared sidecar.
            reason = REJECTED
        else:
            return True
        self._names[reason].append(str(row.path))
        return False

    def notes(self, *, with_names: bool = True) -> list[str]:
        """A sentence for each reason for which photos were left out."""
        return [
            f"Left out {pluralize(len(names), 'photo')} {reason}"
            + (f": {summarize_names(sorted(names), NAMES_SHOWN)}." if with_names else ".")
            for reason, names in self._names.items()
            if names
        ]
