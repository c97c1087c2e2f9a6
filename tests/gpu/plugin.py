"""The marker `gpu`, and the option with which `make gpu-check` runs the tests that have it."""

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-check",
        choices=["cuda", "cpu"],
        help="With cuda, a skipped test fails. With cpu, GPU tests are rehearsed on the CPU.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU; `make gpu-check` runs these")
    if config.getoption("gpu_check") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            "There is no GPU that torch can use. To rehearse, run `make gpu-check DEVICE=cpu`."
        )


def pytest_runtest_setup(item):
    is_checking = item.config.getoption("gpu_check")
    if item.get_closest_marker("gpu") and not (is_checking or torch.cuda.is_available()):
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("gpu_check") == "cuda":
        report.outcome, report.longrepr = "failed", f"A GPU check did not run: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def gpu(pytestconfig):
    """The first GPU, or the CPU in a rehearsal."""
    return torch.device("cpu" if pytestconfig.getoption("gpu_check") == "cpu" else "cuda:0")
