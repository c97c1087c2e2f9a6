import pytest
import torch

from foveal.pipeline.stages.batch import GPU_BYTES_PER_PIXEL, batch_size_for
from foveal.runtime import devices
from foveal.runtime.cluster import resources
from foveal.tools.scorer.parallel import GPU_THREADS
from foveal.train.data.loader import BYTES_PER_PIXEL, inference_batch_size
from tests.samples import GPU


@pytest.fixture
def machine(monkeypatch):
    """Pretends to be a machine with these gigabytes of memory and of memory on each GPU."""

    def pretend(cores, memory, gpus, gpu_memory):
        gpu_devices = [torch.device("cuda", number) for number in range(gpus)]
        monkeypatch.setattr(resources, "CPU_COUNT", cores)
        monkeypatch.setattr(resources, "MEMORY_LIMIT", memory * 10**9)
        monkeypatch.setattr(devices, "find_devices", lambda _: gpu_devices)
        monkeypatch.setattr(devices, "gpu_memory", lambda _: gpu_memory * 10**9)
        monkeypatch.setattr(devices, "prepare", lambda _: None)

    yield pretend
    devices.share_gpu(1)


@pytest.mark.parametrize(
    ("cores", "memory", "gpus", "gpu_memory", "workers", "threads", "building", "scoring"),
    [
        pytest.param(16, 128, 1, 85, 8, 4, 64, 64, id="a server"),
        pytest.param(16, 128, 4, 85, 8, 4, 64, 64, id="the same cores for four GPUs"),
        pytest.param(16, 128, 1, 24, 4, 8, 64, 32, id="a GPU that its workers fill"),
        pytest.param(16, 128, 1, 16, 2, 16, 64, 32, id="a middling GPU"),
        pytest.param(8, 8, 1, 4, 1, 16, 19, 16, id="a laptop"),
    ],
)
def test_workers_and_batches_fit_the_machine(
    machine, cores, memory, gpus, gpu_memory, workers, threads, building, scoring
):
    machine(cores, memory, gpus, gpu_memory)
    plan = resources.plan_workers("auto")
    assert len(plan) == workers and {worker.threads for worker in plan} == {threads}
    assert [worker.device for worker in plan[:gpus]] == [f"cuda:{n}" for n in range(gpus)]
    plan[0].claim()
    assert batch_size_for(GPU, 800) == building and batch_size_for(GPU, 4096) <= 2
    assert scoring == min(
        batch_size_for(GPU, 800, GPU_THREADS), inference_batch_size(GPU, 224, GPU_THREADS)
    )


@pytest.mark.parametrize("gpu_memory", [8, 12, 24, 48, 85, 150])
@pytest.mark.parametrize("at_once", [1, GPU_THREADS], ids=["building", "scoring"])
def test_all_the_workers_batches_leave_a_third_of_the_gpu(machine, gpu_memory, at_once):
    machine(128, 1024, 1, gpu_memory)
    fitting = len(resources.plan_workers("auto"))
    for worker, count in (
        (resources.plan_workers("auto")[0], fitting),
        (resources.plan_workers("auto", workers_per_gpu=12)[0], 12),
        (resources.plan_remote_worker("auto", tasks=1), fitting),
        (resources.plan_remote_worker("auto", tasks=12), 12),
    ):
        worker.claim()
        largest = max(
            batch_size_for(GPU, 1600, at_once) * 1600**2 * GPU_BYTES_PER_PIXEL,
            inference_batch_size(GPU, 224, at_once) * 224**2 * BYTES_PER_PIXEL,
            inference_batch_size(GPU, 448, at_once) * 448**2 * BYTES_PER_PIXEL,
        )
        assert count * at_once * largest <= gpu_memory * 10**9 * 2 / 3
