"""The processes that torchrun starts, as one job. Outside `joined`, each of these works alone.

Every rank must call the same functions here in the same order. Gradients travel between the
devices. All else travels between the hosts, and so waits for no GPU.
"""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import zip_longest
from threading import Event, Thread
from typing import Any, NoReturn, TypeVar

import torch

# Its functions take the process group as a default argument. Imported after `joined` begins, as
# torch would, they keep gloo's threads alive into Python's shutdown, which then aborts at times.
import torch.distributed.nn
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from foveal.runtime.devices import CPU, find_devices
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import silence
from foveal.runtime.text import counted
from foveal.runtime.threads import in_batches

Item = TypeVar("Item")
Result = TypeVar("Result")

SECONDS_BETWEEN_LOOKS = 1
SECONDS_TO_REPORT = 5


def are_joined() -> bool:
    return distributed.is_initialized()


def count() -> int:
    return distributed.get_world_size() if are_joined() else 1


def count_here() -> int:
    """On this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if are_joined() else 1


def rank() -> int:
    return distributed.get_rank() if are_joined() else 0


def is_leader() -> bool:
    return rank() == 0


def own_device(name: str) -> torch.device:
    devices = find_devices(name)
    if not are_joined() or devices == [CPU]:
        return devices[0]
    if (here := count_here()) > len(devices):
        raise FovealError(
            f"torchrun started {here} processes here, and --device {name} gives them "
            f"{counted(len(devices), 'GPU')}. Each needs its own: lower --nproc-per-node."
        )
    return devices[int(os.environ["LOCAL_RANK"])]


def own_share(size: int) -> slice:
    """This rank's part of a batch. It is empty if the batch runs out before its turn."""
    return slice(rank(), size, count())


def replicated(module: nn.Module) -> nn.Module:
    """Give every rank the leader's weights now, and the ranks' mean gradient at each step."""
    # The option not to send buffers at each step differs between versions, and ours are small.
    return DistributedDataParallel(module) if are_joined() else module


def gathered(value: Item) -> list[Item]:
    """Every rank's value."""
    values = [value] * count()
    if are_joined():
        distributed.all_gather_object(values, value)
    return values


def wait_for_all() -> None:
    gathered(None)  # torch's barrier would go through the GPUs.


def from_leader(work: Callable[[], Result]) -> Result:
    """The leader alone does the work. The others wait for its result."""
    result: list[Any] = [work() if is_leader() else None]
    if are_joined():
        distributed.broadcast_object_list(result)
    return result[0]


def spread(
    work: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
) -> Iterator[Result]:
    """`work(items)`, which gives a result for each. Every rank does its share, and gets all."""
    ours = work(items[own_share(len(items))])
    for turn, result in zip_longest(in_batches(items, count()), ours):
        yield from gathered(result)[: len(turn)]


@contextmanager
def joined(device_name: str) -> Iterator[None]:
    """Work with torchrun's other processes. Only the leader, rank 0, shows its progress."""
    store, own_rank, size = next(distributed.rendezvous("env://"))
    if own_rank:
        silence()
    backend = "gloo" if find_devices(device_name) == [CPU] else "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend, store=store, rank=own_rank, world_size=size)
    with _failing_together(store):
        yield
        wait_for_all()  # No rank reports success while the leader can still fail to save.
    distributed.destroy_process_group()


@contextmanager
def _failing_together(store: distributed.Store) -> Iterator[None]:
    """The first rank to fail raises its error, and the others end without a word.

    They watch for that on a thread, because torchrun stops only those on the same machine, and
    NCCL goes on waiting for a rank that has gone.
    """
    failures = from_leader(lambda: f"failures-{uuid.uuid4()}")  # The store outlives a restart.
    is_over = Event()

    def count_failures(more: int) -> int | None:
        with suppress(distributed.DistError):  # The store is lost with its machine's torchrun.
            return store.add(failures, more)
        return None

    def watch() -> None:
        while not is_over.wait(SECONDS_BETWEEN_LOOKS):
            if count_failures(0) != 0 and not is_over.is_set():
                _give_way()

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield
    except BaseException:
        is_over.set()
        if count_failures(1) != 1:
            _give_way()
        raise
    finally:
        is_over.set()
        watcher.join()


def _give_way() -> NoReturn:
    # To leave at once would have torchrun kill the rank that has yet to print the error.
    time.sleep(SECONDS_TO_REPORT)
    os._exit(1)
