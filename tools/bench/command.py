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
from foveal.tools.bench.jobs import JOBS, Benchmark
from foveal.tools.bench.timing import Timing, time_command
from foveal.tools.synthetic import write_bench_photos, write_bench_tars

NEED_TORCHRAY = {"build", "build-ffven", "score"}
GPU_PHOTOS, GPU_CAMERA_PHOTOS = 20_000, 2000
CPU_SIGLIP_PHOTOS = 200  # Its baseline would take eight minutes on those of `fast`.


@dataclass
class Bench:
    """Times jobs on the same photos, in a scratch folder. Each has a new, empty cache."""

    folder: Path
    device: str
    on_gpu: bool
    batch_size: int
    photos: int | None  # In place of each job's own number.
    root: Path | None
    _timings: dict[str, Timing] = field(default_factory=dict)
    _inputs: dict[Path, int] = field(default_factory=dict)

    def count(self, job: Benchmark) -> int:
        on_gpu = GPU_CAMERA_PHOTOS if job.inputs == "camera" else GPU_PHOTOS
        count = self.photos or (on_gpu if self.on_gpu else job.cpu_photos)
        return 1 if job.inputs == "one" else count + job.added

    def inputs(self, kind: str, count: int) -> tuple[Path, int]:
        """A folder of this kind of input, written on first use, and how many photos it holds."""
        folder = self.folder / f"{kind}-{count}"
        if folder not in self._inputs:
            if kind == "tars":
                photos, count = self.inputs("photos", count)
                write_bench_tars(folder, photos)
            else:
                count = write_bench_photos(folder, count, self.root, camera=kind == "camera")
            self._inputs[folder] = count
        return folder, self._inputs[folder]

    def time_foveal(self, name: str) -> Timing:
        """Run a job's command once, after the jobs whose output it reads."""
        if name not in self._timings:
            job, out = JOBS[name], self.folder / name
            for needed in job.needs:
                self.time_foveal(needed)
            if job.copies:  # Links are enough, since tars are replaced and never edited.
                shutil.copytree(self.folder / job.copies, out, copy_function=os.link)
            photos, count = self.inputs(job.inputs, self.count(job))
            folders = {key: self.folder / key for key in JOBS} | {"photos": photos}
            values = folders | {"out": out, "device": self.device, "batch_size": self.batch_size}
            program, *arguments = (word.format_map(values) for word in shlex.split(job.command))
            say(f"Timing {name}.")
            argv = str(Path(sys.executable).with_name(program)), *arguments
            cache = self.folder / f"cache-{job.follows or name}"
            self._timings[name] = time_command(argv, count, out, cache)
        return self._timings[name]

    def time_baseline(self, job: Benchmark) -> Timing:
        """Run a baseline once for all the jobs that have it and the same photos."""
        kind, count = job.inputs.replace("tars", "photos"), self.count(job)  # It reads only files.
        if job.baseline == "score-siglip" and not self.on_gpu:
            count = min(count, CPU_SIGLIP_PHOTOS)
        if (name := f"baseline-{job.baseline}-{kind}-{count}") not in self._timings:
            say(f"Timing the baseline of {job.baseline}.")
            (photos, count), out = self.inputs(kind, count), self.folder / name
            words = job.baseline, photos, out, self.device, self.batch_size
            argv = sys.executable, "-m", f"{__package__}.baseline", *map(str, words)
            self._timings[name] = time_command(argv, count, out, out)
            shutil.rmtree(out)
        return self._timings[name]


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
    steady = on_gpu if steady is None else steady
    baselines = {JOBS[name].baseline for name in jobs if baseline} - {None}
    if not find_spec("torchray") and baselines & NEED_TORCHRAY:
        warn("The baselines that make FF-VEN's views need: pip install --no-deps torchray")
        baselines -= NEED_TORCHRAY

    results = {}
    with tempfile.TemporaryDirectory(prefix="foveal-bench-") as scratch:
        bench = Bench(Path(scratch), device, on_gpu, batch_size, photos, root)
        for name in jobs:
            job, timing = JOBS[name], bench.time_foveal(name)
            is_steady, count = steady and not (job.has_phases or job.follows), timing.photos
            foveal, plain, ratio = timing.figures(is_steady), None, None
            if job.follows:
                plain = bench.time_foveal(job.follows).figures(steady=False)
                ratio = plain["seconds"] / foveal["seconds"]
            elif job.baseline in baselines:
                plain = bench.time_baseline(job).figures(is_steady, count)
                ratio = foveal["photos_per_second"] / plain["photos_per_second"]
            results[name] = {"photos": count, "foveal": foveal, "baseline": plain, "ratio": ratio}
    photos = bench.count(JOBS["build"])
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
        if plain := job["baseline"]:
            title, photos = JOBS[name].follows or "baseline", plain["photos_timed"]
            if not JOBS[name].follows and photos < job["photos"]:
                title, photos = f"baseline, extended from {photos:,}", job["photos"]
            rows.append(row(f"  {title}", photos, plain, None))
    show(f"On {result['device']}, with {result['cores']} cores.")
    figures = ["seconds", "start-up", "photos/s", "ratio", "peak memory", "on disk"]
    show_table(["job", "photos", *figures], rows)
