"""Checks, before any long work, that a command's output overwrites none of the user's files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from foveal.runtime.errors import FovealError
from foveal.runtime.files import LOCK_NAME, PARTIAL_SUFFIX
from foveal.runtime.run_files import CURVES, SERIES, SUMMARY
from foveal.runtime.storage import Location, storage

RUN_AND_STORE_FILES = (
    *(SUMMARY, SERIES, "*.pt", CURVES, "events.out.tfevents.*"),
    *("manifest.json", "labels.json", "*.tar", "*.receipt", "*.signatures", "*.safetensors"),
)


def check_may_write(path: Path, overwrite: bool, inputs: Iterable[Location] = ()) -> None:
    """Refuse to replace a file without `overwrite`, or any of `inputs`. Create the file's folder.

    An input folder protects the run's or store's own files, and not other results saved there.
    """
    # `new/../a.jpg` does not exist until its folder is made.
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise FovealError(f"{path} is a folder. Give the name of a file.")
    if target.exists():
        if not target.is_file():
            raise FovealError(f"{path} is a device or a pipe. Give the name of a file.")
        for source in _input_files(inputs):
            if os.path.exists(source) and target.samefile(source):  # noqa: PTH110 - it never raises
                raise FovealError(
                    f"Writing {path} would replace the input {source}. Give another name."
                )
        if not overwrite:
            raise FovealError(f"{path} exists. Give another name, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)


def _input_files(inputs: Iterable[Location]) -> Iterator[Path]:
    for source in filter(None, (storage(location).local for location in inputs)):
        yield source
        if source.suffix == ".pt" and source.with_name(SUMMARY).exists():
            source = source.parent  # A checkpoint stands for its run.
        for parent, _, names in os.walk(source):
            files = (Path(parent, name) for name in names)
            yield from (file for file in files if any(map(file.match, RUN_AND_STORE_FILES)))


def check_output_folder(folder: Location, marker: str | None = None) -> None:
    """Refuse an output folder that holds files, unless one is `marker`, which Foveal leaves."""
    names = storage(folder).names()
    if marker in names:
        return
    for name in names:
        if name not in (LOCK_NAME, ".DS_Store") and not name.endswith(PARTIAL_SUFFIX):
            raise FovealError(
                f"{folder} already holds other files, such as {name}. "
                "Give --out a new or empty folder."
            )
