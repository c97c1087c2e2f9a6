"""Runs each job and its baseline in a scratch folder, and prints the timings."""

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from foveal.runtime.devices import backend_of, describe, find_devices
from foveal.runtime.errors import check_choice
from foveal.runtime.terminal import say, show, show_table, warn
from foveal.runtime.threads import core_count
from foveal.tools.bench.baseline import JOBS as BASELINES
from foveal.tools.bench.jobs import JOBS
from foveal.tools.bench.timing import Timing, time_command
from foveal.tools.synthetic import write_bench_photos, write_bench_tars

NEED_TORCHRAY = {"build", "build-ffven", "score", "score-camera"}
GPU_PHOTOS, CPU_PHOTOS = 20_000, 500
GPU_CAMERA_PHOTOS, CPU_CAMERA_PHOTOS = 2000, 200


@dataclass
class Bench:
    """Times jobs on the same photos, in a scratch folder."""

    folder: Path
    device: str
    batch_size: int
    counts: dict[str, int]  # Of each kind of input.
    root: Path | None
    _timings: dict[str, Timing] = field(default_factory=dict)

    def inputs(self, kind: str) -> Path:
        """The folder of this kind of input, which is written on first use."""
        folder = self.folder / kind
        if not folder.exists():
            if kind == "tars":
                write_bench_tars(folder, self.inputs("photos"))
            else:
                write_bench_photos(folder, self.counts[kind], self.root, camera=kind == "camera")
        return folder

    def time_foveal(self, name: str) -> Timing:
        """Run a job's command once, after the jobs whose output it reads."""
        if name not in self._timings:
            job, out = JOBS[name], self.folder / name
            for needed in job.needs:
                self.time_foveal(needed)
            if job.copies:  # Links are enough, since tars are replaced and never edited.
                shutil.copytree(self.folder / job.copies, out, copy_function=os.link)
            folders = {key: self.folder / key for key in JOBS} | {"photos": self.inputs(job.inputs)}
            values = folders | {"out": out, "device": self.device, "batch_size": self.batch_size}
            program, *arguments = (word.format_map(values) for word in shlex.split(job.command))
            say(f"Timing {name}.")
            executable = Path(sys.executable).with_name(program)
            self._timings[name] = time_command([str(executable), *arguments], out)
        return self._timings[name]

    def time_baseline(self, name: str) -> Timing:
        say(f"Timing the baseline of {name}.")
        out = self.folder / f"baseline-{name}"
        # For tars too, it reads the photos as files.
        photos = self.inputs(JOBS[name].inputs.replace("tars", "photos"))
        argv = f"{__package__}.baseline", name, photos, out, self.device, self.batch_size
        timing = time_command([sys.executable, "-m", *map(str, argv)], out)
        shutil.rmtree(out)
        return timing


def run_bench(
    *,
    jobs: Sequence[str],
    photos: int | None,
    root: Path | None,
    device: str,
    batch_size: int,
    baseline: bool,
    steady: bool | None,
) -> dict[str, Any]:
    """Time the jobs, and return what `--json` prints. The arguments are the command's options.

    With `steady`, a job's rate comes from its progress lines, which leaves out its start-up.
    """
    jobs = list(JOBS) if "all" in jobs else jobs
    for name in jobs:
        check_choice("job", name, JOBS)
    chosen = find_devices(device)[0]
    on_gpu = backend_of(chosen).is_accelerator
    camera = photos or (GPU_CAMERA_PHOTOS if on_gpu else CPU_CAMERA_PHOTOS)
    photos = photos or (GPU_PHOTOS if on_gpu else CPU_PHOTOS)
    counts = {"photos": photos, "tars": photos, "camera": camera}
    steady = on_gpu if steady is None else steady
    baselines = BASELINES.keys() & jobs if baseline else set()
    if not find_spec("torchray") and baselines & NEED_TORCHRAY:
        warn("The baselines that make FF-VEN's views need: pip install --no-deps torchray")
        baselines -= NEED_TORCHRAY

    results = {}
    with tempfile.TemporaryDirectory(prefix="foveal-bench-") as scratch:
        bench = Bench(Path(scratch), device, batch_size, counts, root)
        for name in jobs:
            is_steady, count = steady and not JOBS[name].has_phases, counts[JOBS[name].inputs]
            foveal, plain, ratio = bench.time_foveal(name).figures(count, is_steady), None, None
            if name in baselines:
                plain = bench.time_baseline(name).figures(count, is_steady)
                ratio = foveal["photos_per_second"] / plain["photos_per_second"]
            results[name] = {"photos": count, "foveal": foveal, "baseline": plain, "ratio": ratio}
    return {"device": describe(chosen), "cores": core_count(), "photos": photos, "jobs": results}


def show_bench(result: dict[str, Any]) -> None:
    """Print the result of `run_bench` as a table."""

    def row(title: str, photos: int, figures: dict[str, Any], ratio: float | None) -> list[str]:
        start_up = figures["start_up_seconds"]
        sizes = figures["peak_memory"], figures["bytes_written"]
        return [
            title,
            f"{photos:,}",
            f"{figures['seconds']:.2f}",
            "included" if start_up is None else f"{start_up:.1f}",
            f"{figures['photos_per_second']:,.1f}",
            f"{ratio:.1f}x" if ratio else "",
            *(decimal(size) if size else "" for size in sizes),
        ]

    rows = []
    for name, job in result["jobs"].items():
        rows.append(row(name, job["photos"], job["foveal"], job["ratio"]))
        if job["baseline"]:
            rows.append(row("  baseline", job["photos"], job["baseline"], None))
    show(f"On {result['device']}, with {result['cores']} cores.")
    figures = ["seconds", "start-up", "photos/s", "ratio", "peak memory", "on disk"]
    show_table(["job", "photos", *figures], rows)
