"""Keeps a device busy by running several batches at once."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, islice
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from foveal.runtime.devices import backend_of
from foveal.runtime.threads import map_ahead

Batch = TypeVar("Batch")
Result = TypeVar("Result")

GPU_THREADS = 2  # One queues a batch while the other waits for the last one's results.


def map_batches(
    function: Callable[[Batch], Result],
    batches: Iterator[Batch],
    device: torch.device,
    cores: int,
    *,
    may_share: bool = True,
) -> Iterator[Result]:
    """Like `map`, without gradients, on several threads.

    On a CPU each core takes a batch of its own. Cores that share a batch wait for each other after
    every operation, and for long if a decoder has taken one. With few batches, they do share,
    if `may_share`. That rounds some sums differently.
    """
    on_gpu = backend_of(device).is_accelerator
    first = list(islice(batches, GPU_THREADS if on_gpu else cores))
    threads, openmp = max(1, len(first)), _openmp()

    def run(batch: Batch) -> Result:
        torch.get_num_threads()  # Otherwise torch sets up a new thread later, and undoes the limit.
        # OpenMP's limit holds for this thread alone. torch's own would reach the host program.
        with (
            openmp.limit(limits=cores // threads if may_share and not on_gpu else 1),
            torch.accelerator.device_index(device.index if on_gpu else None),
            torch.inference_mode(),
            torch.autocast(device.type, enabled=False),  # The host program may have turned it on.
        ):
            return function(batch)

    # Each is popped, so that a long stream does not keep its first photos.
    batches = chain((first.pop(0) for _ in range(len(first))), batches)
    # oneDNN and cuDNN keep their plans for each thread, so a new one would slow down every call.
    yield from map(run, batches) if threads == 1 else map_ahead(run, batches, threads, threads)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
