"""Folders that are slow to make, which all the processes of one pytest run share."""

import os
import shutil

from filelock import FileLock

from tests.samples import times


class SharedFolders:
    def __init__(self, tmp_path_factory):
        own = tmp_path_factory.getbasetemp()
        self.root = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "shared"
        self.root.mkdir(exist_ok=True)
        self.first_seen = {}

    def get(self, name, make):
        """The first process to ask calls `make(folder)`, and any other waits for it."""
        folder, whole = self.root / name, self.root / f"{name}.whole"
        with FileLock(self.root / f"{name}.lock"):
            if not whole.exists():
                shutil.rmtree(folder, ignore_errors=True)  # An earlier try may have failed.
                make(folder)
                whole.touch()
        self.first_seen.setdefault(folder, times(folder))
        return folder

    def changed(self):
        """The files that have been written, added or deleted since they were first shared."""
        return {
            folder / name
            for folder, before in self.first_seen.items()
            for name, _ in before.items() ^ times(folder).items()
        }
