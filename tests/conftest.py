import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_addoption(parser):
    parser.addoption("--only-gpu-tests-may-skip", action="store_true", help="fail any other test that skips")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--only-gpu-tests-may-skip") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report
