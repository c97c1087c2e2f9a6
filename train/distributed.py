"""Data-parallel training under torchrun. Without torchrun, there is one rank.

Every rank must call the same functions here in the same order. Only gradients and logits go
between the devices. Everything else goes between the hosts, and so never waits for a GPU. What is
sent at every step or batch is a tensor, since pickling is slow.
"""

import gc
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from itertools import zip_longest
from threading import Event, Thread
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist

# Its functions take the process group as a default argument. Imported after the group starts,
# as torch would, they keep gloo's threads alive into Python's shutdown, which then may abort.
import torch.distributed.nn
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from foveal.runtime.devices import backend_of, find_devices
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import silence
from foveal.runtime.text import pluralize
from foveal.runtime.threads import in_batches

Batch = TypeVar("Batch", bound=Sized)
Item = TypeVar("Item")
Result = TypeVar("Result")

POLL_SECONDS = 1
SECONDS_TO_REPORT = 5


def is_distributed() -> bool:
    return dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def local_world_size() -> int:
    """The number of ranks on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if is_distributed() else 1


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def is_rank_zero() -> bool:
    return rank() == 0


def rank_device(name: str) -> torch.device:
    """This rank's device, out of those that `--device name` selects."""
    devices = find_devices(name)
    if not is_distributed() or not backend_of(devices[0]).is_accelerator:
        return devices[0]
    if (local_ranks := local_world_size()) > len(devices):
        raise FovealError(
            f"torchrun started {local_ranks} processes here, and --device {name} gives them "
            f"{pluralize(len(devices), 'GPU')}. Each needs its own: lower --nproc-per-node."
        )
    return devices[int(os.environ["LOCAL_RANK"])]


def rank_slice(size: int) -> slice:
    """This rank's part of a batch. It is empty if the batch has no more than `rank()` items."""
    return slice(rank(), size, world_size())


def wrap_ddp(module: nn.Module) -> nn.Module:
    """Copy rank 0's weights to every rank now, and average the gradients at each step."""
    # Buffers are sent at each step too: they are small, and the option varies between versions.
    return DistributedDataParallel(module) if is_distributed() else module


def all_gather(value: Item) -> list[Item]:
    """Every rank's value."""
    values = [value] * world_size()
    if is_distributed():
        dist.all_gather_object(values, value)
    return values


def barrier() -> None:
    all_gather(None)  # torch's barrier would go through the GPUs.


def run_on_rank_zero(work: Callable[[], Result]) -> Result:
    """Call `work` on rank 0 only, and return its result on every rank."""
    result: list[Any] = [work() if is_rank_zero() else None]
    if is_distributed():
        dist.broadcast_object_list(result)
    return result[0]


def on_any_rank(flag: bool) -> bool:
    """Whether `flag` is true on any rank."""
    if not is_distributed():
        return flag
    dist.all_reduce(votes := torch.tensor([int(flag)]))
    return bool(votes)


def whole_batch(own: Tensor, size: int) -> Tensor:
    """Join each rank's `rank_slice` of a batch. Gradients flow to this rank's rows alone."""
    if not is_distributed():
        return own
    batch = own.new_zeros(size, *own.shape[1:])
    batch[rank_slice(size)] = own.detach()
    dist.all_reduce(batch)
    batch[rank_slice(size)] = own
    return batch


def map_across_ranks(
    work: Callable[[Sequence[Batch]], Iterable[NDArray[np.float32]]], batches: Sequence[Batch]
) -> Iterator[NDArray[np.float32]]:
    """Split `batches` among the ranks, and yield every result in order on each of them.

    `work` takes some batches, and gives an (N, width) array for each.
    """
    if not is_distributed():
        yield from work(batches)
        return
    own_results, width = work(batches[rank_slice(len(batches))]), 0
    for group, result in zip_longest(in_batches(batches, world_size()), own_results):
        # Other ranks may have no batch at all.
        width = width or all_gather(0 if result is None else result.shape[1])[0]
        own = torch.zeros(max(map(len, group)), width)
        if result is not None:
            own[: len(result)] = torch.from_numpy(result)
        parts = [torch.empty_like(own) for _ in range(world_size())]
        dist.all_gather(parts, own)
        yield from (part[: len(batch)].numpy() for batch, part in zip(group, parts, strict=False))


@contextmanager
def process_group(device_name: str) -> Iterator[None]:
    """Join torchrun's process group. Only rank 0 shows progress."""
    store, own_rank, size = next(dist.rendezvous("env://"))
    if own_rank:
        silence()
    backend = backend_of(find_devices(device_name)[0]).process_group
    dist.init_process_group(backend, store=store, rank=own_rank, world_size=size)
    with _exit_when_any_rank_fails(store):
        yield
        barrier()  # No rank reports success while rank 0 can still fail to save.
    # Garbage may still hold the group, whose threads would then outlive it and abort the exit.
    gc.collect()
    dist.destroy_process_group()


@contextmanager
def _exit_when_any_rank_fails(store: dist.Store) -> Iterator[None]:
    """The first rank to fail raises its error, and the others exit quietly.

    They watch for that on a thread, because torchrun stops only those on the same machine, and
    NCCL goes on waiting for a rank that has gone.
    """
    failures = run_on_rank_zero(lambda: f"failures-{uuid.uuid4()}")  # The store outlives a restart.
    stopped = Event()

    def count_failures(more: int) -> int | None:
        with suppress(dist.DistError):  # The store is lost with its machine's torchrun.
            return store.add(failures, more)
        return None

    def watch() -> None:
        while not stopped.wait(POLL_SECONDS):
            if count_failures(0) != 0 and not stopped.is_set():
                _exit_quietly()

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield
    except BaseException:
        stopped.set()
        if count_failures(1) != 1:
            _exit_quietly()
        raise
    finally:
        stopped.set()
        watcher.join()


def _exit_quietly() -> NoReturn:
    """Exit after a pause, or torchrun would kill the failed rank before it prints its error."""
    time.sleep(SECONDS_TO_REPORT)
    os._exit(1)
