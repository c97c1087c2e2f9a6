"""What made the views: every stage's parameters, and which stage feeds which."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, Self

from foveal.runtime.code_identity import Identity
from foveal.runtime.errors import check_choice
from foveal.runtime.plugins import supplied_identity

Parameters = dict[str, Any]

# The stage that decides which photos a shard holds, and the view in which it keeps their files.
INGEST = "ingest"
PHOTO = "photo"
# Ingest's parameter for how large photos are decoded. A recipe without it has the full decode.
DECODE, FULL, REDUCED = "decode", "full", "reduced"
# The parameter in which a user's own stage records its import path. No field can have this name.
CLASS = "class"
STAGE_NAME = re.compile(r"[a-z][a-z0-9-]*")  # It becomes a folder's name.


def digest(value: object) -> str:
    """A short, stable hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ViewSpec:
    """What one photo's view holds. Models take images (HxWx3) and maps (HxW), both uint8."""

    kind: Literal["image", "map", "array", "file"]
    shape: tuple[int | None, ...]  # None is a length that can vary.
    dtype: str = "uint8"

    def fits(self, shape: Sequence[int], dtype: str) -> bool:
        """Whether an array of this shape and type is a valid view."""
        if (len(shape), dtype) != (len(self.shape), self.dtype):
            return False
        return all(want in (None, got) for want, got in zip(self.shape, shape, strict=True))


@dataclass(frozen=True)
class StageSpec:
    """What a store records of a stage: its parameters, and the views that it reads and writes."""

    parameters: Parameters
    reads: list[str]
    writes: dict[str, ViewSpec]
    version: int = 1
    # For a user's stage. Earlier stores record no code, and take that of their next build.
    code: str = ""  # The digest of the code that makes its tars.
    edits: int = 0  # How often that has changed.

    def supplied_code(self) -> Identity | None:
        """The identity of a user's stage, if its module has been imported."""
        return supplied_identity(self.parameters[CLASS]) if CLASS in self.parameters else None

    def is_edited(self) -> bool:
        """Whether the user has supplied other code than the recorded one."""
        supplied = self.supplied_code()
        return bool(self.code and supplied and self.code not in supplied.digests)

    def for_digest(self) -> dict[str, Any]:
        """The fields that decide whether its tars are fresh, as they were before any edit."""
        left_out = ("code",) if self.edits else ("code", "edits")
        return {name: value for name, value in asdict(self).items() if name not in left_out}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        writes = fields["writes"]
        if isinstance(writes, list):
            specs = {view: VERSION_1_VIEWS.get(view, VERSION_1_IMAGE) for view in writes}
        else:
            specs = {
                view: ViewSpec(v["kind"], tuple(v["shape"]), v["dtype"])
                for view, v in writes.items()
            }
        optional = {name: fields[name] for name in ("version", "code", "edits") if name in fields}
        return cls(fields["parameters"], fields["reads"], specs, **optional)


FILE = ViewSpec("file", (None,))
# Version 1 manifests give only the names of views. Those not listed here are images.
VERSION_1_IMAGE = ViewSpec("image", (224, 224, 3))
VERSION_1_VIEWS = {
    PHOTO: FILE,
    "boxes": ViewSpec("array", (3, 4), "int32"),
    "interest": ViewSpec("array", (None, None), "float32"),
    **dict.fromkeys(("spectral", "finegrained"), ViewSpec("map", (224, 224))),
}


@dataclass(frozen=True)
class Recipe:
    """The stages by name, in running order: each comes after those whose views it reads."""

    stages: dict[str, StageSpec]

    def __post_init__(self) -> None:
        for name in self.stages:
            if not STAGE_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a stage's name")

    @cached_property
    def _writers(self) -> dict[str, str]:
        return {view: name for name, spec in self.stages.items() for view in spec.writes}

    def writer_of(self, view: str) -> str:
        """The name of the stage that writes a view."""
        check_choice("view", view, self._writers)
        return self._writers[view]

    def view(self, name: str) -> ViewSpec:
        return self.stages[self.writer_of(name)].writes[name]

    def needed_for(self, views: Iterable[str]) -> list[str]:
        """The stages that write these views and all that they need, in running order."""
        needed = {self.writer_of(view) for view in views}
        for name, spec in reversed(self.stages.items()):
            if name in needed:
                needed.update(map(self.writer_of, spec.reads))
        return [name for name in self.stages if name in needed]

    def depending_on(self, stage: str) -> list[str]:
        """A stage and every stage downstream of it."""
        return [name for name, spec in self.stages.items() if stage in self.needed_for(spec.writes)]

    @property
    def parameters(self) -> dict[str, Parameters]:
        return {name: spec.parameters for name, spec in self.stages.items()}

    def parameters_for(self, views: Iterable[str]) -> dict[str, Parameters]:
        """Everything that decides how these views look."""
        return {name: self.stages[name].parameters for name in self.needed_for(views)}

    def versions_for(self, views: Iterable[str]) -> dict[str, int]:
        """The version of each stage that these views need."""
        return {name: self.stages[name].version for name in self.needed_for(views)}

    def code_for(self, views: Iterable[str]) -> dict[str, str]:
        """The digest of each of the user's stages that these views need, where it is known."""
        code = {}
        for name in self.needed_for(views):
            if recorded := self.stages[name].code:
                code[name] = recorded
            elif supplied := self.stages[name].supplied_code():
                code[name] = supplied.digest
        return code

    @cached_property
    def edited(self) -> set[str]:
        """The stages whose supplied code has been edited, and those that depend on them."""
        names = (name for name, spec in self.stages.items() if spec.is_edited())
        return {each for name in names for each in self.depending_on(name)}

    @cached_property
    def digests(self) -> dict[str, str]:
        """For each stage, a digest of its parameters and version, and those of its inputs."""
        digests = {}
        for name, spec in self.stages.items():
            parameters = self.parameters_for(spec.writes)
            # A user may change what their stage reads or writes, and not raise its version.
            own = [n for n in parameters if CLASS in parameters[n]]
            parameters |= {n: self.stages[n].for_digest() for n in own}
            # Version 1 is left out, as the first stores have no versions.
            versions = {n: self.stages[n].version for n in parameters if self.stages[n].version > 1}
            digests[name] = digest([parameters, versions] if versions else parameters)
        return digests
