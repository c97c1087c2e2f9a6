"""Reads a tar's chosen samples. Members join their image by name, wherever they are in the tar."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from foveal.runtime.errors import FovealError
from foveal.runtime.photo_formats import without_suffix
from foveal.runtime.terminal import warn
from foveal.shards.containers import read_samples
from foveal.shards.containers.sample import TarMember
from foveal.shards.containers.tar import split_name
from foveal.tools.select.samples import Item, Wanted, add_part, without_zeros

SPOOL_BYTES = 32 << 20


class _Spooled(NamedTuple):
    """A member whose content waits in a temporary file."""

    name: str
    problem: str | None
    offset: int
    size: int


class _Key:
    """The members that share one WebDataset key, in their runs of neighbours."""

    def __init__(self) -> None:
        self.runs: list[list[_Spooled]] = []
        self.images: set[str] = set()  # The names of those that are a sample's image.

    def by_owner(self, members: list[_Spooled]) -> dict[str, list[_Spooled]]:
        """`a.1.txt` goes to `a.1`, `a.json` to all ("") and `a.3.txt` with no `a.3.jpg` to none."""
        stems, owned = set(map(without_suffix, self.images)), defaultdict(list)
        for member in members:
            stem, key = member.name, split_name(member.name)[0]
            while stem not in stems and stem != key:
                stem = without_suffix(stem)
            if stem in stems:
                owned[stem].append(member)
            elif len(stems) == 1 or not re.search(r"\d", without_suffix(member.name)[len(key) :]):
                owned[""].append(member)
        return owned

    def owners(self, path: str) -> list[dict[str, list[_Spooled]]]:
        """`by_owner` for each run. If names repeat, a run must be whole, as in joined tars."""
        members = list(chain(*self.runs))
        if len({member.name for member in members}) == len(members):
            return [self.by_owner(members)] * len(self.runs)
        if len({frozenset(member.name for member in run) for run in self.runs}) > 1:
            raise FovealError(
                f"{path} repeats names of the key {split_name(members[0].name)[0]}, and it is "
                "unclear which files belong together. Write it again with a key for each sample."
            )
        return list(map(self.by_owner, self.runs))


def tar_items(wanted: Wanted, scratch: Path) -> Iterator[Item]:
    """The tar is read to its end first, since an unsorted one keeps captions far from images."""
    stems = {without_zeros(split_name(re.sub(r"(#\d+)+$", "", key))[0]) for key in wanted.rows}
    keys: dict[str, _Key] = defaultdict(_Key)
    chosen = []
    middles: set[str] = set()  # What lies between the images' keys and their suffixes.
    with SpooledTemporaryFile(SPOOL_BYTES, dir=str(scratch)) as spool:

        def put(member: TarMember, is_needed: bool) -> _Spooled:
            start, size = spool.tell(), spool.write(member.content if is_needed else b"")
            return _Spooled(member.name, member.problem, start, size)

        # Neighbours that share a key share one list of members.
        for _, neighbours in groupby(read_samples(wanted.path), lambda s: id(s.members)):
            samples = list(neighbours)
            key, unneeded = split_name(samples[0].members[0].name)[0], set()
            images = {sample.name for sample in samples if sample.name}
            middles.update(without_suffix(image).removeprefix(key) for image in images)
            if without_zeros(key) not in stems:
                continue
            for sample in samples:
                if sample.image is not None and (row := wanted.take(sample.key)):
                    wanted.changes.check_sample(row, sample.image)
                    chosen.append((sample.key, row, sample.name, len(keys[key].runs)))
                else:
                    unneeded.add(sample.name)
            keys[key].images |= images
            keys[key].runs.append([put(m, m.name not in unneeded) for m in samples[0].members])
        wanted.check_all_found()
        owners = {}
        for sample_key, row, image, run in chosen:
            key, own = split_name(image)[0], without_suffix(image)
            if key not in owners:
                owners[key] = keys[key].owners(wanted.path)
            # Loaders take what follows the first dot for a column, so it must not vary.
            stem = key if len(middles) == 1 else own
            parts: dict[str, bytes] = {}
            for name, problem, offset, size in owners[key][run][own] + owners[key][run][""]:
                spool.seek(offset)
                if problem:
                    warn(f"left out {name} in {wanted.path}: {problem}.")
                elif name == image or name not in keys[key].images:
                    start = stem if name.startswith(f"{stem}.") else key
                    add_part(parts, name[len(start) + 1 :], spool.read(size))
            part = image[len(stem) + 1 :]
            yield Item(wanted.name, sample_key, row.score, stem, part, parts, wanted.folder)
