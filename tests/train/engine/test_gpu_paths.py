"""What only a GPU runs in training. Triton's interpreter checks the kernels without one."""

import copy
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from foveal.runtime.devices import BACKENDS, CPU, runs_triton
from foveal.runtime.errors import FovealError
from foveal.train.checkpoints.checkpoint import Checkpoint
from foveal.train.checkpoints.state import TrainState
from foveal.train.data import loader as loading
from foveal.train.data.loader import Loader
from foveal.train.data.sampler import sample_epoch
from foveal.train.engine import cuda_graph, losses
from foveal.train.engine.train_step import TrainStep, can_use_cuda_graph
from foveal.train.evaluation.predictions import predict
from foveal.train.models import (
    get_model,
    vgg_alexnet,
)
from foveal.train.models.dinov2 import Dinov2
from foveal.train.models.inputs import views_of
from foveal.train.runs.launch import train
from foveal.train.schedule import PhasePlan
from foveal.train.settings import Settings
from tests.samples import DEVICES, GPU, gap, needs_gpu, run_in_tritons_interpreter
from tests.train.toy import Toy


def check_activation(device=CPU, dtype=torch.float32):
    from foveal.train.models.activation import activate

    torch.manual_seed(0)
    for channels, pool in (64, 1), (64, 2), (512, 2):
        # Whole numbers, for ties within a window and for sums of exactly zero.
        maps, bias = (
            torch.randint(-3, 3, shape, device=device).float().requires_grad_()
            for shape in [(3, channels, 6, 10), (channels,)]
        )
        fused = activate(maps.to(dtype), bias, pool).float()
        stock = functional.max_pool2d((maps + bias[:, None, None]).relu(), pool)
        assert fused.equal(stock)
        gradient = torch.randn_like(stock).to(dtype).float()
        torch.testing.assert_close(
            *(torch.autograd.grad(values, (maps, bias), gradient) for values in (fused, stock))
        )
    if dtype == torch.float32:  # A side that is odd, as in the last block at 336 px.
        block = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3, padding=1), torch.nn.ReLU())
        maps = torch.randn(2, 3, 5, 5)
        stock = functional.max_pool2d(block(maps), 2)
        torch.testing.assert_close(vgg_alexnet._fused(block, maps), stock)


@pytest.mark.slow
def test_the_fused_activation_and_its_gradients_in_tritons_interpreter():
    run_in_tritons_interpreter(check_activation)


@needs_gpu
def test_the_fused_activation_and_its_gradients_on_a_gpu():
    check_activation(GPU, torch.bfloat16)


@needs_gpu
def test_a_fused_block_is_as_close_to_fp32_as_a_stock_one_in_bfloat16():
    assert runs_triton(GPU)
    torch.manual_seed(0)
    block, maps = (
        vgg_alexnet.Trunk("vgg16").to(GPU).blocks[2],
        torch.rand(4, 128, 56, 56, device=GPU),
    )

    def results(forward, in_bfloat16):
        with torch.autocast("cuda", torch.bfloat16, enabled=in_bfloat16):
            outputs = forward(maps).float()
        return outputs, *torch.autograd.grad(outputs.square().sum(), list(block.parameters()))

    values = (
        results(block, False),
        results(block, True),
        results(partial(vgg_alexnet._fused, block), True),
    )
    for exact, stock, fused in zip(*values, strict=True):
        assert (fused - exact).norm() < 2 * (stock - exact).norm() + 1e-3 * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("optimizer", "loss"), [("sgd", "emd"), ("sgd", "rank"), ("adamw", "emd")])
def test_replayed_steps_learn_as_plain_ones_with_short_batches_and_a_falling_rate(
    device, optimizer, loss, monkeypatch
):
    if device == CPU:  # It fills batches up there too, but can record nothing.
        monkeypatch.setattr(cuda_graph, "WARMUP_STEPS", -1)
    torch.manual_seed(0)
    start = get_model("single-column")(Settings(backbone="alexnet"), 2).to(device)
    start.column_trunks.requires_grad_(False)
    phase = PhasePlan("head", 1, optimizer, lr=1e-4, weight_decay=0, frozen=True, anneals=True)
    batches = [(torch.randn(n, 256), torch.rand(n, 2).softmax(1)) for n in (3, 4, 4, 1, 4, 4)]

    def learnt(replays):
        monkeypatch.setattr("foveal.train.engine.train_step.can_use_cuda_graph", lambda *_: replays)
        model = copy.deepcopy(start)
        train_step = TrainStep(
            model, losses.LOSSES[loss], phase, Settings(loss=loss), batch_size=4, state=None
        )
        values = []
        for number, (features, targets) in enumerate(batches):
            train_step.set_lr(number, len(batches))
            values.append(train_step.run([features.to(device)], targets.to(device)))
        return torch.cat(values), model.output_layer.weight - start.output_layer.weight

    torch.testing.assert_close(learnt(True), learnt(False), rtol=1e-2, atol=1e-6)


@needs_gpu
@pytest.mark.parametrize("model", ["ffven", "double-column", "dinov2"])
def test_a_graph_a_resume_and_plain_steps_give_one_model_that_a_cpu_agrees_with(
    store, tmp_path, model, monkeypatch
):
    settings = Settings(model, batch_size=5, epochs=3)
    if model.endswith("-column"):
        settings = replace(settings, backbone="vgg16")
    run = partial(train, store, settings, device="cuda")
    run(tmp_path / "first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainState, "add_epoch", Mock(side_effect=KeyboardInterrupt))
        run(tmp_path / "resumed", save_seconds=0)
    run(tmp_path / "resumed")
    monkeypatch.setattr(cuda_graph, "WARMUP_STEPS", -1)
    run(tmp_path / "plain")

    assert len({Checkpoint.load(run).digest() for run in tmp_path.iterdir()}) == 1
    on_gpu, on_cpu = (predict(tmp_path / "first", store, ["all"], d) for d in ("cuda", "cpu"))
    assert gap(on_gpu.outcomes.predicted, on_cpu.outcomes.predicted).max() < 0.02


@pytest.mark.slow
def test_loading_in_processes_gives_the_same_batches_and_plain_errors(store_copy, monkeypatch):
    model = get_model("double-column")(Settings(backbone="alexnet"), 2)
    reader = store_copy.reader(views_of(model.columns))
    steps = sample_epoch(np.arange(20), model.columns, 3, np.random.default_rng(0))
    loader = Loader(model, reader, CPU)
    on_threads = list(loader.train_batches(steps))
    predicted = loader.predict(np.arange(3))
    monkeypatch.setattr("foveal.train.data.loader.process_count", lambda *_: 2)
    torch.testing.assert_close(list(loader.train_batches(steps)), on_threads)
    monkeypatch.setattr(loading, "inference_batch_size", lambda *_: 1)
    np.testing.assert_allclose(loader.predict(np.arange(3)), predicted, atol=0.02)

    (store_copy.folder / "random-crops/00001.tar").unlink()
    with pytest.raises(FovealError, match=r"^\S+00001.tar is missing"):
        list(loader.train_batches(steps))


@pytest.mark.parametrize(
    ("megabytes", "batches", "is_daemon", "expected"),
    [(4000, 100, False, 12), (64, 100, False, 0), (4000, 5, False, 0), (4000, 100, True, 0)],
)
def test_small_shared_memory_a_short_job_or_a_dask_worker_leaves_loading_to_threads(
    monkeypatch, megabytes, batches, is_daemon, expected
):
    monkeypatch.setattr(loading, "core_count", lambda: 16)
    monkeypatch.setattr(loading.shutil, "disk_usage", lambda _: Mock(free=megabytes * 10**6))
    monkeypatch.setattr(loading.multiprocessing, "current_process", lambda: Mock(daemon=is_daemon))
    assert loading.process_count(GPU, 16 * 224 * 224 * 3, batches) == expected


@pytest.mark.parametrize(
    ("gigabytes", "side", "expected"),
    [(4, 224, 16), (4, 448, 4), (4, 2048, 1), (24, 224, 64), (80, 224, 128), (80, 448, 64)],
)
def test_an_inference_batch_fits_the_gpu_and_the_input(monkeypatch, gigabytes, side, expected):
    monkeypatch.setattr("foveal.runtime.devices.gpu_memory", lambda _: gigabytes * 10**9)
    assert loading.inference_batch_size(GPU, side) == expected


@pytest.mark.parametrize("frozen", [False, True])
def test_a_users_model_is_recorded_as_a_graph_only_if_it_says_so(monkeypatch, frozen):
    monkeypatch.setitem(BACKENDS, "cpu", BACKENDS["cuda"])
    monkeypatch.setattr("foveal.train.engine.train_step.gpu_memory", lambda _: 80 * 10**9)
    phase = PhasePlan("all", 1, "sgd", lr=0.1, weight_decay=0, frozen=frozen, anneals=False)

    def is_recorded(model, name):
        return can_use_cuda_graph(model, Settings(name, loss="emd"), phase, CPU)

    own = Toy(Settings(), 2)
    assert not is_recorded(own, "toy:Toy")
    own.can_replay = True
    assert is_recorded(own, "toy:Toy")
    for name in "ffven", "single-column":
        with torch.device("meta"):
            assert get_model(name)(Settings(name), 2).can_replay


def test_only_dinov2s_own_backbone_is_recorded_and_a_subclass_can_opt_out():
    class Careful(Dinov2):
        can_replay = False

    settings = Settings("dinov2", input_size=28)
    default, careful = Dinov2(settings, 2), Careful(settings, 2)
    other = Dinov2(replace(settings, backbone="resnet18.a1_in1k"), 2)
    assert default.replays(frozen=False) and not careful.replays(frozen=True)
    assert other.replays(frozen=True) and not other.replays(frozen=False)
