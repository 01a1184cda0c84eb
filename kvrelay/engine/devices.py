"""Devices: finding the one that `--device` names, saying why a GPU cannot be used, and small copies to and from it.

Run as a program, this module describes each GPU in JSON, for the launcher.
"""

import ctypes
import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from kvrelay import host
from kvrelay.protocol.errors import OperatorError, StartupError

log = logging.getLogger(__name__)

# The compute capability that the kernels are tuned for. Its SMs have twice the shared memory of most others.
HOPPER = 9
_AMPERE = 8
_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # the results of cuInit that mean that this process was given no GPU


def find_device(name: str) -> torch.device:
    """The device that `--device` names. `auto` is the first supported GPU, or else the CPU."""
    if name == "auto":
        name = _auto_device()
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise StartupError(f"--device {name!r} is not auto, cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if not torch.cuda.is_available() and (cause := why_no_gpu()):
        raise StartupError(f"--device {name}: {cause}")
    if index >= torch.cuda.device_count():
        raise StartupError(f"--device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    if cause := why_too_old(index):
        raise StartupError(f"{cause}; to run on the CPU, pass --device cpu")
    return torch.device("cuda", index)


def _auto_device() -> str:
    if not torch.cuda.is_available():
        if (cause := why_no_gpu()) and torch.version.cuda:
            raise StartupError(f"{cause}; to run on the CPU, pass --device cpu")
        if cause:
            log.warning("%s, so only the CPU can be used", cause)
        return "cpu"
    return f"cuda:{next((index for index in range(torch.cuda.device_count()) if not why_too_old(index)), 0)}"


def why_too_old(index: int) -> str | None:
    """Why a GPU is not supported. Before Ampere, there is no bfloat16, and too little shared memory for attention."""
    major, minor = torch.cuda.get_device_capability(index)
    if major >= _AMPERE:
        return None
    card = f"cuda:{index}, a {torch.cuda.get_device_name(index)}, has compute capability {major}.{minor}"
    return f"{card}, and kvrelay needs {_AMPERE}.0 (Ampere) or later"


def why_no_gpu() -> str | None:
    """Why torch sees no GPU although this process was given one, according to the driver. None if it was given none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return (
            f"there is a GPU, but its driver's library does not load ({error})" if host.has_gpu_device_file() else None
        )
    status, version, name = driver.cuInit(0), ctypes.c_int(), ctypes.c_char_p()
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return None
    if not torch.version.cuda:
        return f"there is a GPU, but torch {torch.__version__} has no CUDA support"
    if status:
        driver.cuGetErrorName(status, ctypes.byref(name))
        return f"the NVIDIA driver does not start ({(name.value or b'an unknown error').decode()}): see nvidia-smi"
    driver.cuDriverGetVersion(ctypes.byref(version))
    needed, offered = int(torch.version.cuda.partition(".")[0]), f"{version.value // 1000}.{version.value % 1000 // 10}"
    if version.value // 1000 >= needed:
        return f"there is a GPU, but torch {torch.__version__} cannot start CUDA on it: see nvidia-smi"
    oldest = f"NVIDIA driver {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else "a newer driver"
    return f"torch {torch.__version__} has CUDA {needed}, which needs {oldest}, but this driver is for CUDA {offered}"


def compute_capability_major(device: torch.device) -> int:
    """A GPU's major compute capability, or 0 for a CPU."""
    return int(torch.cuda.get_device_capability(device)[0]) if device.type == "cuda" else 0


def sm_count(device: torch.device) -> int:
    """A GPU's number of streaming multiprocessors, or 1 for a CPU."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type != "cpu" else 1


def _describe_gpus() -> dict[str, int | str]:
    """The free bytes of each GPU, or why it cannot be used."""
    if find_device("auto").type == "cpu":
        return {}
    indexes = range(torch.cuda.device_count())
    return {f"cuda:{index}": why_too_old(index) or torch.cuda.mem_get_info(index)[0] for index in indexes}


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies a small array to the device, without waiting for it."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to the host, which may be read once the device has done all that has been launched so far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def read(tensor: Tensor) -> Tensor:
    """Copies a tensor to the host, and sleeps until the device has done that and all that was launched before."""
    on_host = download(tensor)
    if tensor.is_cuda:
        event = torch.cuda.Event(blocking=True)
        event.record()
        event.synchronize()
    return on_host


@contextmanager
def explain_out_of_memory(device: torch.device, error_class: type[OperatorError] = StartupError) -> Iterator[None]:
    """Turns running out of device memory into an error that names the flags to lower."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise error_class(f"too little memory on {device}: lower --kv-tokens or --step-tokens") from error


if __name__ == "__main__":
    try:
        print(json.dumps(_describe_gpus()))
    except OperatorError as refusal:
        sys.exit(str(refusal))
