"""Times a command as its user would: a new process, from start to exit."""

import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from foveal.runtime.errors import FovealError
from foveal.runtime.text import command

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_memory: int  # The resident memory of the process and its children, added up.
    bytes_written: int


def time_command(words: Sequence[str], out: Path) -> Timing:
    peak = 0
    with tempfile.TemporaryFile() as errors, ThreadPoolExecutor(1) as waiter:
        start = time.perf_counter()
        process = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=errors)
        ended = waiter.submit(lambda: (process.wait(), time.perf_counter()))
        while not wait([ended], POLL_SECONDS).done:
            with suppress(psutil.NoSuchProcess):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(member.memory_info().rss for member in family))
        code, end = ended.result()
        if code:
            errors.seek(0)
            last_lines = errors.read().decode(errors="replace").splitlines()[-1:]
            raise FovealError(f"`{command(*words)}` failed: {''.join(last_lines)}")
    written = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    return Timing(end - start, peak, written)
