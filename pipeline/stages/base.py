"""The base class of stages, and the loop that runs them.

Stages import torch and their operations only when called, so that planning a build stays quick.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

from foveal.pipeline.stages import STAGES
from foveal.runtime import plugins
from foveal.runtime.errors import FovealError
from foveal.shards.recipe import PHOTO, ViewSpec

if TYPE_CHECKING:
    from torch import Tensor

    from foveal.pipeline.stages.batch import Batch

DEFAULT_SIZE, MIN_SIZE, MAX_SIZE = 224, 64, 1024
# Squares of the stage's `side`.
IMAGE, MAP = ViewSpec("image", (None, None, 3)), ViewSpec("map", (None, None))
IMAGE_BYTES = 105_000  # A typical IMAGE of the default size, as PNG.


@dataclass(frozen=True)
class Stage(ABC):
    """A frozen dataclass of parameters, and a pure function from a batch to views.

    Each field is a `--set` parameter: an int, float or str with a default. A new field's default
    must leave the output as it was, so that existing tars stay fresh.

    Attributes:
        reads: The views that it takes from `batch.views`. `photo` stands for `batch.photos`.
        writes: The names of the views that it returns.
        specs: The kind, shape and type of each of those. By default, each is an `IMAGE`.
        version: Raise it with any change of output, so that the next build redoes its tars. An
            edit of a user's own stage is noticed without that.
        bytes_per_photo: Its views' typical size in a tar at 224 px, for estimating a build's size.
    """

    reads: ClassVar[tuple[str, ...]] = (PHOTO,)
    writes: ClassVar[tuple[str, ...]]
    specs: ClassVar[tuple[ViewSpec, ...]] = ()
    version: ClassVar[int] = 1
    bytes_per_photo: ClassVar[int] = IMAGE_BYTES
    _input_side: ClassVar[int] = DEFAULT_SIZE

    @property
    def side(self) -> int:
        """The side in pixels of its images and maps: that of the first one that it reads."""
        return self._input_side

    @property
    def views(self) -> dict[str, ViewSpec]:
        """The spec of each view that it writes, by name."""
        specs = (
            replace(spec, shape=(self.side, self.side, *spec.shape[2:]))
            if spec in (IMAGE, MAP)
            else spec
            for spec in self.specs or [IMAGE] * len(self.writes)
        )
        return dict(zip(self.writes, specs, strict=True))

    @property
    def typical_bytes(self) -> int:
        """About how much one photo adds to its tar."""
        return round(self.bytes_per_photo * (self.side / DEFAULT_SIZE) ** 2)

    def reading(self, inputs: Iterable[ViewSpec]) -> Self:
        """A copy that knows the size of the views that it reads."""
        sides = (spec.shape[0] for spec in inputs if spec.kind in ("image", "map"))
        stage = copy(self)
        object.__setattr__(stage, "_input_side", next(sides, DEFAULT_SIZE))
        return stage

    @abstractmethod
    def __call__(self, batch: Batch) -> Sequence[Tensor]:
        """Return one tensor for each view in `writes`, with the batch along its first axis."""

    def check_ready(self, *, use_canvas: bool) -> None:  # noqa: B027 - most stages need nothing
        """Fetch or check whatever the stage needs, so that a build fails before any long work."""

    def weights_digest(self) -> str | None:
        """The SHA-256 of any pretrained weights, for the receipt."""
        return None

    def outcomes(self, batch: Batch) -> Iterable[str]:
        """A word for what happened to each photo, which `pipeline status` counts."""
        return ()


@dataclass(frozen=True, kw_only=True)
class SizedStage(Stage):
    """A stage that makes squares of the photo, whose side is the parameter `size`."""

    size: int = DEFAULT_SIZE

    @property
    def side(self) -> int:
        return self.size


def run_stages(stages: Mapping[str, Stage], batch: Batch) -> dict[str, Tensor]:
    """Run stages in order, and return the views that they wrote. Builds and scoring share this."""
    import torch

    written: dict[str, Tensor] = {}
    for name, stage in stages.items():
        reporting = nullcontext() if name in STAGES else plugins.reporting(f"Stage {name}")
        with torch.inference_mode(), reporting:
            tensors = stage(batch)
        count = len(batch.photos or next(iter(batch.views.values())))
        require(
            isinstance(tensors, list | tuple)
            and len(tensors) == len(stage.writes)
            and all(isinstance(t, torch.Tensor) and t.shape[:1] == (count,) for t in tensors),
            f"Stage {name} must return a list with a tensor for each view that it writes, and "
            "each tensor must have a row for each photo.",
        )
        for (view, spec), tensor in zip(stage.views.items(), tensors, strict=True):
            shape, dtype = tuple(tensor.shape[1:]), str(tensor.dtype).removeprefix("torch.")
            if not spec.fits(shape, dtype):
                declared = f"{spec.shape} {spec.dtype}"
                raise FovealError(f"Stage {name} gave {shape} {dtype} as {view}, not {declared}.")
            batch.views[view] = written[view] = tensor
    return written


def require(condition: bool, message: str) -> None:
    """Raise a FovealError with this message unless the condition is true."""
    if not condition:
        raise FovealError(message)
