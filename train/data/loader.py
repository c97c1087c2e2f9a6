"""Reads a model's input images from the shards, and sends them to the device in batches."""

import multiprocessing
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from foveal.runtime.devices import CPU, backend_of, batch_memory
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import progress
from foveal.runtime.threads import core_count, map_ahead
from foveal.runtime.transfers import fetch, stacked
from foveal.shards.labels import Floats, Rows
from foveal.shards.reader import Reader
from foveal.train import distributed
from foveal.train.data.augmentation import ORIGINAL, Variant
from foveal.train.data.sampler import BatchPlan, split_rows
from foveal.train.models.base import Features, Model
from foveal.train.models.inputs import model_input

Item = TypeVar("Item")

MAX_THREADS, MAX_PROCESSES = 16, 12
BATCHES_IN_FLIGHT = 4  # For each process: DataLoader's two, and room to spare.
RESULTS_IN_FLIGHT = 2
CPU_BATCH_PIXELS, MAX_CPU_BATCH, MAX_GPU_BATCH = 16 * 224**2, 16, 128
# VGG in fp32 needs the most: three maps of 64 channels, and cuDNN's workspace.
BYTES_PER_PIXEL = 1000

FeatureArray = NDArray[np.float32]  # A row for each photo.


def inference_batch_size(device: torch.device, input_size: int, at_once: int = 1) -> int:
    """How many images to encode without gradients, in each of `at_once` batches: a power of two."""
    if backend_of(device).is_accelerator:
        pixels, most = batch_memory(device, at_once) // BYTES_PER_PIXEL, MAX_GPU_BATCH
    else:
        pixels, most = CPU_BATCH_PIXELS, MAX_CPU_BATCH
    fitting = max(1, pixels // input_size**2)
    return min(most, 1 << (fitting.bit_length() - 1))


class Loader:
    """Decodes batches ahead of the device, for training, evaluation and frozen features alike."""

    def __init__(self, model: Model, reader: Reader, device: torch.device) -> None:
        self.model, self.reader, self.device = model, reader, device

    def train_batches(self, steps: Sequence[BatchPlan]) -> Iterator[list[Tensor]]:
        """For each step, each column's input on the device."""

        def load(step: BatchPlan, pin_for: torch.device) -> list[Tensor]:
            if not len(step.rows):
                return []
            return [
                self._load([column[draw] for draw in draws], step.rows, step.variants, pin_for)
                for column, draws in zip(self.model.columns, step.draws, strict=True)
            ]

        return self._on_device(load, steps, max((step.draws.size for step in steps), default=0))

    def eval_features(self, batches: Sequence[Rows], variant: Variant) -> Iterator[Features]:
        """For each batch, the features of all the inputs of each column."""
        names = self.model.inputs

        def load(rows: Rows, pin_for: torch.device) -> list[Tensor]:
            variants = [variant] * len(rows)
            return [self._load([name] * len(rows), rows, variants, pin_for) for name in names]

        images_per_batch = len(names) * max(map(len, batches), default=0)
        for images in self._on_device(load, batches, images_per_batch):
            yield self.model.encode_inputs(dict(zip(names, images, strict=True)))

    def predict(self, rows: Rows) -> Floats:
        """(N, outputs) probabilities."""
        batches = self.map_features("Predicting", self.model.predict, rows)
        return np.concatenate(list(batches), dtype=np.float64)

    @torch.no_grad()
    def map_features(
        self,
        title: str,
        function: Callable[[Features], Tensor],
        rows: Rows,
        variant: Variant = ORIGINAL,
    ) -> Iterator[FeatureArray]:
        """Yield the (N, width) `function` of each batch's features, split among the ranks."""

        def work(batches: Sequence[Rows]) -> Iterator[FeatureArray]:
            results = ([function(features)] for features in self.eval_features(batches, variant))
            # A thread waits for each result, while this one gives the device its next batch.
            return (array for (array,) in map_ahead(fetch, results, 1, RESULTS_IN_FLIGHT))

        # The ranks must cut the same batches, even if their GPUs differ.
        size = min(distributed.all_gather(inference_batch_size(self.device, self.model.input_size)))
        with progress(title, len(rows)) as advance:
            for result in distributed.map_across_ranks(work, split_rows(rows, size)):
                yield result
                advance(len(result))

    def _on_device(
        self,
        load: Callable[[Item, torch.device], list[Tensor]],
        batches: Sequence[Item],
        images_per_batch: int,
    ) -> Iterator[list[Tensor]]:
        """Load each batch in processes or on threads, and send it to the device."""
        batch_bytes = 3 * self.model.input_size**2 * images_per_batch
        if count := process_count(self.device, batch_bytes, len(batches)):
            # A forked process may not touch CUDA, so its batches are pinned on arrival.
            loaded = in_processes(lambda batch: load(batch, CPU), batches, count, self.device)
        else:
            count = min(MAX_THREADS, core_count()) if backend_of(self.device).is_accelerator else 1
            loaded = map_ahead(lambda batch: load(batch, self.device), batches, count, count + 1)
        for images in loaded:
            yield [tensor.to(self.device, non_blocking=True) for tensor in images]

    def _load(
        self, names: Sequence[str], rows: Rows, variants: Sequence[Variant], pin_for: torch.device
    ) -> Tensor:
        """One named input of each row, as a batch in host memory that is pinned for `pin_for`."""
        read, digests = self.reader.read, self.reader.digests
        images = [
            variant.apply(model_input(name, partial(read, row=row)), digests[row])
            for name, row, variant in zip(names, rows, variants, strict=True)
        ]
        return stacked(images, pin_for)


def process_count(device: torch.device, batch_bytes: int, batches: int) -> int:
    """How many processes should decode for a GPU. With none, threads do it."""
    # A daemon, such as a Dask worker, may start no process.
    if not backend_of(device).is_accelerator or multiprocessing.current_process().daemon:
        return 0
    count = min(MAX_PROCESSES, core_count() * 3 // 4 // distributed.local_world_size())
    if batches < count * BATCHES_IN_FLIGHT:  # Too few to repay starting the processes.
        return 0
    needed = distributed.local_world_size() * count * BATCHES_IN_FLIGHT * batch_bytes
    return count if sys.platform == "linux" and needed < shutil.disk_usage("/dev/shm").free else 0


def in_processes(
    load: Callable[[Any], Any], items: Any, count: int, device: torch.device
) -> Iterator[Any]:
    """Like `map(load, items)` over a sequence, in `count` forked DataLoader workers."""

    def load_or_error(item: Any) -> Any:
        try:
            return load(item)
        except (FovealError, OSError) as error:
            return error  # If it were raised, DataLoader would put a traceback in its message.

    for loaded in DataLoader(
        items,
        batch_size=None,
        collate_fn=load_or_error,
        num_workers=count,
        pin_memory=backend_of(device).pins_memory,
        multiprocessing_context="fork",
    ):
        if isinstance(loaded, Exception):
            raise loaded
        yield loaded
