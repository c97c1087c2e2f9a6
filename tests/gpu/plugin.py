"""The marker `gpu`, and the rules of `make gpu-check`, which sets GPU_CHECK to cuda or cpu."""

import os

import pytest
import torch

CHECK = os.environ.get("GPU_CHECK")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU; `make gpu-check` runs these")
    if CHECK not in (None, "cuda", "cpu"):
        raise pytest.UsageError(f"Unknown device {CHECK!r}. Choose from: cuda, cpu.")
    if CHECK == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            "There is no GPU that torch can use. To rehearse, run `make gpu-check DEVICE=cpu`."
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (CHECK or torch.cuda.is_available()):
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # Only the reference data may be missing, since it is no part of the project.
    if report.skipped and CHECK == "cuda" and "reference_data" not in item.fixturenames:
        report.outcome, report.longrepr = "failed", f"A GPU check did not run: {report.longrepr}"
    return report
