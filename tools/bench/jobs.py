"""The commands that `foveal bench` times."""

from dataclasses import dataclass
from typing import Literal

BUILD = "pipeline build-shards --dataset=folder --root={photos} --device={device} --out={out}"
RERUN = "pipeline run-stage --shards={out} --device={device}"
TRAIN = "train run --shards={build} --out={out} --batch-size={batch_size} --device={device}"
SCORE_SIGLIP = "foveal score {photos} --out={out}/scores.csv --device={device}"
SCORE_FAST = f"{SCORE_SIGLIP} --model=fast"
SCORE_FFVEN = "foveal score {train-ffven} {photos} --out={out}/scores.csv --device={device}"
READ = "import sys, foveal.shards as s; all(s.open_shards(sys.argv[1]).samples(['enhanced']))"
# A stage with parameters is timed by changing one. The others are added to a store that lacks them.
STAGE_CHANGES = {
    "random-crops": "random-crops.seed=1",
    "interest": "interest.layer=layer4",
    "enhance": "enhance.neighbours=4",
}
BUILT_ALONE = ("resize", "pad", "center-crop", "spectral", "fine-grained")


@dataclass(frozen=True)
class Benchmark:
    """A command to time. `{out}` is its folder, and a job's name in braces is that job's folder.

    `{photos}` is a folder of its `inputs`: AVA-sized JPEGs, the same in tars, camera JPEGs, or one.
    """

    command: str
    inputs: Literal["photos", "tars", "camera", "one"] = "photos"
    baseline: str | None = None  # A job of baseline.py.
    cpu_photos: int = 500
    has_phases: bool = False  # Then it has no single steady rate, and is always timed whole.
    copies: str | None = None  # A job whose folder this one starts from, since it changes it.
    follows: str | None = None  # A job whose cache this one uses, and whose time is its baseline.
    added: int = 0  # Photos beyond those that the other jobs have.

    @property
    def needs(self) -> list[str]:
        """The jobs that have to run first."""
        named = self.copies, self.follows
        return [name for name in JOBS if name in named or f"{{{name}}}" in self.command]


JOBS = {
    "build": Benchmark(BUILD, baseline="build"),
    "build-ffven": Benchmark(f"{BUILD} --views=enhanced", baseline="build-ffven"),
    "build-camera": Benchmark(f"{BUILD} --views=resized", "camera", "build-camera", 200),
    "train-ffven": Benchmark(f"{TRAIN} --epochs=1", baseline="train-ffven"),
    "train-triple": Benchmark(
        f"{TRAIN} --model=triple-column --backbone=vgg16", baseline="train-triple", has_phases=True
    ),
    "train-dinov2": Benchmark(f"{TRAIN} --model=dinov2", has_phases=True),
    "train-siglip": Benchmark(f"{TRAIN} --model=siglip", has_phases=True),
    "score": Benchmark(SCORE_FFVEN, "photos", "score"),
    "score-camera": Benchmark(SCORE_FFVEN, "camera", "score", 200),
    "score-siglip": Benchmark(SCORE_SIGLIP, "photos", "score-siglip", 1000),
    "score-siglip-tars": Benchmark(SCORE_SIGLIP, "tars", "score-siglip"),
    "score-siglip-camera": Benchmark(SCORE_SIGLIP, "camera", "score-siglip", 200),
    "score-again": Benchmark(SCORE_SIGLIP, cpu_photos=1000, follows="score-siglip", added=20),
    "score-other-head": Benchmark(
        f"{SCORE_SIGLIP} --model=quality", cpu_photos=1000, follows="score-siglip"
    ),
    "score-fast": Benchmark(SCORE_FAST, "photos", "score-siglip", 2000),
    "score-fast-camera": Benchmark(SCORE_FAST, "camera", "score-siglip", 500),
    "score-fast-one": Benchmark(SCORE_FAST, "one", follows="import-torch"),
    "import-torch": Benchmark('python -c "import torch"', "one"),
    "evaluate": Benchmark(
        "train evaluate {train-ffven} --shards={build} --split=all --device={device}"
    ),
    "build-one-view": Benchmark(f"{BUILD} --views=crop0"),
    **{
        f"stage-{name}": Benchmark(f"{RERUN} {name}", copies="build-one-view")
        for name in BUILT_ALONE
    },
    **{
        f"stage-{name}": Benchmark(f"{RERUN} {name} --set={change}", copies="build")
        for name, change in STAGE_CHANGES.items()
    },
    "build-nothing": Benchmark(BUILD.replace("{out}", "{build}")),
    "status": Benchmark("pipeline status --shards={build}"),
    "verify": Benchmark("pipeline verify --shards={build}"),
    "open-shards": Benchmark(f'python -c "{READ}" {{build}}'),
    "help": Benchmark("foveal --help"),
}
