"""Times a command in a new process, from start to exit."""

import os
import re
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import INTERVAL_VARIABLE
from foveal.runtime.text import command

POLL_SECONDS = 0.5
PROGRESS_SECONDS = 0.05
PROGRESS_LINE = re.compile(r".*: ([\d,]+)(?:/([\d,]+))?")
WARM_UP_SHARE = 0.1
MIN_PROGRESS_LINES = 3


@dataclass(frozen=True)
class Timing:
    """The measurements of one run of a command."""

    seconds: float
    peak_memory: int  # The resident memory of the process and its children, added up.
    bytes_written: int
    lines: list[tuple[float, str]]  # What it wrote to stderr, and when.
    photos: int

    def figures(self, steady: bool, photos: int = 0) -> dict[str, Any]:
        """Given more `photos` than it ran on, it adds the rest at its steady rate."""
        rate = self._steady_rate()
        more = max(0, photos - self.photos)
        seconds = self.seconds + more / (rate or self.photos / self.seconds)
        return {
            "photos_timed": self.photos,
            "seconds": seconds,
            "start_up_seconds": self.seconds - self.photos / rate if steady and rate else None,
            "photos_per_second": rate if steady and rate else (self.photos + more) / seconds,
            "peak_memory": self.peak_memory,
            "bytes_written": self.bytes_written,
        }

    def _steady_rate(self) -> float | None:
        """Photos per second, fitted to the progress lines. None if there are too few of them."""
        points, photos = [], self.photos
        for when, line in self.lines:
            if match := PROGRESS_LINE.fullmatch(line):
                done, total = (int(text.replace(",", "")) for text in match.groups(str(photos)))
                if done >= WARM_UP_SHARE * total:
                    points.append((when, photos * done / total))
        if len(points) < MIN_PROGRESS_LINES:
            return None
        when, done = np.transpose(points)
        return float(np.polyfit(when, done, 1)[0])


def time_command(argv: Sequence[str], photos: int, out: Path, cache: Path) -> Timing:
    """Run a command and measure it. It writes into `out`, and has `cache` for Foveal's cache."""
    environment = os.environ | {INTERVAL_VARIABLE: str(PROGRESS_SECONDS)}
    environment |= {"FOVEAL_CACHE": str(cache), "FOVEAL_FEATURES_GB": ""}  # Its default size.
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "errors": "replace"}
    start, peak = time.perf_counter(), 0

    def read_stderr() -> tuple[list[tuple[float, str]], int, float]:
        lines = [(time.perf_counter() - start, line.rstrip()) for line in process.stderr]
        return lines, process.wait(), time.perf_counter() - start

    with psutil.Popen(argv, env=environment, **streams) as process, ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read_stderr)
        while not wait([reader], POLL_SECONDS).done:
            with suppress(psutil.NoSuchProcess):
                processes = process, *process.children(recursive=True)
                peak = max(peak, sum(member.memory_info().rss for member in processes))
    lines, exit_code, seconds = reader.result()
    if exit_code:
        raise FovealError(f"`{command(*argv)}` failed: {lines[-1][1] if lines else exit_code}")
    written = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    return Timing(seconds, peak, written, lines, photos)
