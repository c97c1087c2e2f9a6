"""The commands that `foveal bench` times."""

from dataclasses import dataclass
from typing import Literal

BUILD = "pipeline build-shards --dataset=folder --root={photos} --device={device} --out={out}"
RERUN = "pipeline run-stage --shards={out} --device={device}"
TRAIN = "train run --shards={build} --out={out} --batch-size={batch_size} --device={device}"
SCORE_SIGLIP = "foveal score {photos} --out={out}/scores.csv --device={device}"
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

    `{photos}` is a folder of its `inputs`: AVA-sized JPEGs, the same in tars, or camera JPEGs.
    """

    command: str
    inputs: Literal["photos", "tars", "camera"] = "photos"
    has_phases: bool = False  # Then it has no single steady rate, and is always timed whole.
    copies: str | None = None  # A job whose folder this one starts from, since it changes it.

    @property
    def needs(self) -> list[str]:
        """The jobs that have to run first."""
        return [name for name in JOBS if name == self.copies or f"{{{name}}}" in self.command]


JOBS = {
    "build": Benchmark(BUILD),
    "build-ffven": Benchmark(f"{BUILD} --views=enhanced"),
    "build-camera": Benchmark(f"{BUILD} --views=resized", inputs="camera"),
    "train-ffven": Benchmark(f"{TRAIN} --epochs=1"),
    "train-triple": Benchmark(f"{TRAIN} --model=triple-column --backbone=vgg16", has_phases=True),
    "train-dinov2": Benchmark(f"{TRAIN} --model=dinov2", has_phases=True),
    "train-siglip": Benchmark(f"{TRAIN} --model=siglip", has_phases=True),
    "score": Benchmark(SCORE_FFVEN),
    "score-camera": Benchmark(SCORE_FFVEN, inputs="camera"),
    "score-siglip": Benchmark(SCORE_SIGLIP),
    "score-siglip-tars": Benchmark(SCORE_SIGLIP, inputs="tars"),
    "score-siglip-camera": Benchmark(SCORE_SIGLIP, inputs="camera"),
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
