"""A series: one experiment's runs over several folds or seeds, each in a subfolder."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from foveal.runtime.errors import FovealError, check_format
from foveal.runtime.files import inside, write_if_changed
from foveal.runtime.run_files import SERIES

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Series:
    """The content of runs.json. `pending` names the members that are still to be trained."""

    folds: int | None
    seeds: list[int]
    pending: list[str]

    def members(self, seed: int | None = None) -> dict[str, tuple[int, str | None]]:
        """The --seed and --fold of each run, by its subfolder's name: of one seed, or of all."""
        seeds = self.seeds if seed is None else [seed]
        if not (count := self.folds):
            return {f"seed{seed}": (seed, None) for seed in seeds}
        return {
            f"seed{seed}-fold{fold}of{count}": (seed, f"{fold}/{count}")
            for seed in seeds
            for fold in range(1, count + 1)
        }

    def folders(self, folder: Path, seed: int | None = None) -> list[Path]:
        return [inside(folder, name) for name in self.members(seed)]

    def save(self, folder: Path) -> None:
        content = json.dumps({"format": FORMAT_VERSION, **asdict(self)}, indent=2)
        write_if_changed(inside(folder, SERIES), content.encode())


def read_series(folder: Path) -> Series | None:
    """The series in this folder, or None if it holds none."""
    if not (folder / SERIES).is_file():
        return None
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        fields = json.loads(inside(folder, SERIES).read_bytes())
        check_format(folder, fields.pop("format"), FORMAT_VERSION)
        if (series := Series(**fields)).members():
            return series
    raise FovealError(f"{folder / SERIES} is damaged, or is not Foveal's. Give another folder.")
