import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.gpu.device import Device, set_up_process
from tests.gpu.plugin import CHECK
from tests.samples import needs_gpu


@pytest.fixture(scope="module", params=["simulated", pytest.param("gpu", marks=needs_gpu)])
def device(request):
    is_simulated = request.param == "simulated" or CHECK == "cpu"
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, set_up_process, (is_simulated,)) as pool:
        yield Device(pool, is_simulated)
