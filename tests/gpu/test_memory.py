"""Full batches stay within the GPU memory that their sizes were planned for."""

import gc

import numpy as np
import pytest
import torch

from foveal.pipeline.building.encoding import encode_views
from foveal.pipeline.photos.photo import Photo
from foveal.pipeline.stages import STAGES
from foveal.pipeline.stages.base import run_stages
from foveal.pipeline.stages.batch import Batch, batch_size_for
from foveal.pipeline.stages.config import Stages
from foveal.runtime.devices import batch_memory, prepare, share_gpu, workers_that_fit
from foveal.tools.scorer.parallel import GPU_THREADS
from foveal.tools.scorer.scorer import Scorer
from foveal.train.engine.cuda_graph import WARMUP_STEPS
from foveal.train.engine.losses import emd
from foveal.train.engine.train_step import MIN_GRAPH_GPU_BYTES, TrainStep
from foveal.train.models import get_model
from foveal.train.schedule import PhasePlan
from foveal.train.settings import Settings
from tests.gpu.device import the_gpu
from tests.samples import needs_gpu, picture

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("device", [pytest.param("gpu", marks=needs_gpu)], indirect=True),
]
SIDE = 800  # The default working size.


def peak_of(function, *arguments):
    """The most bytes that a call adds to the GPU at any time."""
    gc.collect()
    gpu = torch.get_device_module(the_gpu())
    before = gpu.memory_allocated()
    gpu.reset_peak_memory_stats()
    function(*arguments)
    return gpu.max_memory_allocated() - before


def share_of_a_full_gpu():
    prepare(gpu := the_gpu())
    share_gpu(workers_that_fit(gpu))
    return gpu


def largest_photos(count):
    return [np.array(picture(number, (SIDE, SIDE))) for number in range(count)]


def peak_of_building():
    gpu, stages = share_of_a_full_gpu(), Stages.configure({}).among(STAGES)

    def build(count):
        batch = Batch.of([Photo(pixels) for pixels in largest_photos(count)], gpu)
        encode_views(run_stages(stages, batch), in_torch=True)

    build(1)  # It loads the weights, which are no part of a batch's share.
    return peak_of(build, batch_size_for(gpu, SIDE)), batch_memory(gpu)


def test_a_batch_of_every_view(device):
    peak, planned = device.run(peak_of_building)
    assert 0 < peak <= planned


def peak_of_scoring(model):
    gpu = share_of_a_full_gpu()
    scorer = Scorer.load(model)
    first, *photos = largest_photos(1 + GPU_THREADS * batch_size_for(gpu, SIDE, GPU_THREADS))
    scorer(first)
    return peak_of(scorer, photos), GPU_THREADS * batch_memory(gpu, GPU_THREADS)


def test_scoring_with_the_built_in_model(device):
    peak, planned = device.run(peak_of_scoring, "builtin")
    assert 0 < peak <= planned


def train_ffven(batch_size):
    prepare(gpu := the_gpu())
    settings = Settings("ffven", loss="emd")
    model = get_model("ffven")(settings, 10)
    model.to_device(gpu)
    phase = PhasePlan("all", 1, "sgd", lr=1e-4, weight_decay=0, frozen=False, anneals=False)
    step = TrainStep(model, emd, phase, settings, batch_size=batch_size, state=None)
    images = torch.zeros(batch_size, 224, 224, 3, dtype=torch.uint8, device=gpu)
    targets = torch.full((batch_size, 10), 0.1, device=gpu)
    for _ in range(WARMUP_STEPS + 1):
        step.run([images] * len(model.columns), targets)


def test_training_ffven_fits_the_smallest_gpu_that_gets_a_graph(device):
    peak = device.run(peak_of, train_ffven, 1 if device.is_simulated else 16)
    assert 0 < peak <= MIN_GRAPH_GPU_BYTES
