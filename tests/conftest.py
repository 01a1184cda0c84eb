"""Fixtures and hooks for all tests."""

import gc
import json
import os

import pytest
import torch

from chaos.live.models import TINY, VOCAB
from kvrelay.bench.shapes import write_tokenizer
from tests.support.mooncake_master import why_mooncake_does_not_load

torch.set_num_threads(1)  # the reference shares its cores with clusters, and threads that wait for each other spin
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_addoption(parser):
    parser.addoption("--only-gpu-tests-may-skip", action="store_true", help="fail any other test that skips")
    parser.addoption("--soak-minutes", type=float, default=1.5, help="for tests/e2e/cluster/test_soak.py")


def pytest_runtest_setup(item):
    torch.manual_seed(0)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if "mooncake" in item.name.partition("[")[2] and (cause := why_mooncake_does_not_load()):
        pytest.skip(f"needs Mooncake and its system libraries (see docs/guides/kv-transfer.md): {cause}")


@pytest.fixture(autouse=True, scope="session")
def _killed_bootstrap_servers_leave_no_state_to_later_runs(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _card_is_left_to_other_workers():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--only-gpu-tests-may-skip") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "config.json").write_text(json.dumps(TINY | {"model_type": "llama", "transformers_version": "5.17.0"}))
    write_tokenizer(VOCAB, folder)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    return folder
