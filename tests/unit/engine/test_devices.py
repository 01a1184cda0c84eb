"""GPUs that cannot be used, on mocks of torch and of the driver."""

import json
from types import SimpleNamespace

import pytest
import torch

from kvrelay import host
from kvrelay.cli import diagnostics
from kvrelay.engine import devices
from kvrelay.engine.devices import find_device
from kvrelay.launch import placement
from kvrelay.protocol.errors import OperatorError, StartupError

CARDS = {"Tesla T4": (7, 5), "Tesla V100": (7, 0), "A100": (8, 0)}


@pytest.fixture
def machine(monkeypatch):
    """`driver` is the CUDA version that the driver reports, or None if its library is missing."""

    def make(cards=(), cuda="13.0", driver=13000, status=0, has_device_file=True):
        def load(name):
            if driver is None:
                raise OSError(f"{name}: cannot open shared object file")
            return SimpleNamespace(
                cuInit=lambda _: status,
                cuDriverGetVersion=lambda out: setattr(out._obj, "value", driver),
                cuGetErrorName=lambda _, out: setattr(out._obj, "value", b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
            )

        monkeypatch.setattr("ctypes.CDLL", load)
        monkeypatch.setattr(host, "has_gpu_device_file", lambda: has_device_file)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: cards[index])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: CARDS[cards[index]])
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5, 9))

    def probe(*_, **__):
        """The launcher's child, in this process."""
        try:
            return SimpleNamespace(returncode=0, stdout=json.dumps(devices._describe_gpus()), stderr="")
        except OperatorError as error:
            return SimpleNamespace(returncode=1, stdout="", stderr=f"a warning\n{error}\n")

    monkeypatch.setattr(placement, "subprocess", SimpleNamespace(run=probe))
    return make


UNUSABLE = {
    "Tesla T4, has compute capability 7.5, and kvrelay needs 8.0": {"cards": ["Tesla T4"]},
    "Tesla V100, has compute capability 7.0": {"cards": ["Tesla V100"] * 2},
    "CUDA 13, which needs NVIDIA driver 580 or later, but this driver is for CUDA 12.4": {"driver": 12040},
    "CUDA 12, which needs NVIDIA driver 525 or later": {"cuda": "12.8", "driver": 11080},
    "does not start .CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": {"status": 803},
    "library does not load .libcuda.so.1": {"driver": None},
    "cannot start CUDA": {},
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_a_gpu_that_cannot_be_used_is_refused_with_the_cause(cause, machine):
    machine(**UNUSABLE[cause])
    for find in (find_device, placement.find_devices):
        for flag in ("auto", "cuda", "cuda:0"):
            with pytest.raises(StartupError, match=cause):
                find(flag)
    assert (find_device("cpu").type, list(placement.find_devices("cpu"))) == ("cpu", ["cpu"])
    assert cause.partition(" .")[0] in next(diagnostics._gpus())[1]


def test_an_old_card_beside_a_new_one_is_left_out_unless_it_is_named(machine, caplog):
    machine(["Tesla T4", "A100"])
    assert (find_device("auto"), placement.find_devices("cuda:1")) == (torch.device("cuda:1"), {"cuda:1": 5})
    assert not caplog.text
    assert placement.find_devices("auto") == placement.find_devices("cuda") == {"cuda:1": 5}
    assert "cuda:0, a Tesla T4" in caplog.text
    with pytest.raises(StartupError, match="cuda:0, a Tesla T4"):
        placement.find_devices("cuda:1,cuda:0")


@pytest.mark.parametrize("without", [{"status": 100}, {"status": 34}, {"driver": None, "has_device_file": False}])
def test_a_process_that_was_given_no_gpu_runs_on_the_cpu(without, machine, caplog):
    machine(**without)
    assert (find_device("auto").type, list(placement.find_devices("auto")), caplog.text) == ("cpu", ["cpu"], "")


def test_a_torch_without_cuda_says_that_it_leaves_the_gpu_unused(machine, caplog):
    machine(cuda=None)
    assert find_device("auto").type == "cpu"
    assert "there is a GPU, but torch" in caplog.text


@pytest.mark.gpu
def test_the_launcher_s_child_describes_a_real_gpu():
    assert placement.find_devices("auto")["cuda:0"] > 0
    assert "cannot start CUDA" in devices.why_no_gpu(), "the real driver passes every check before that one"
