"""What is installed and attached."""

import os
import platform
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from importlib import metadata

import torch

from kvrelay import __version__, host
from kvrelay.engine.devices import why_no_gpu, why_too_old
from kvrelay.launch.child import process_pool
from kvrelay.protocol.errors import OperatorError
from kvrelay.settings import GIB
from kvrelay.transfer.backend import BackendOptions
from kvrelay.transfer.backends import backend_names, open_backend
from kvrelay.transfer.backends.adapters import SYSFS, ports_of

_PACKAGES = ("torch ", "triton ", "transformers ", "pyzmq ", "mooncake", "nixl")  # the last two have several builds


def findings(device: torch.device) -> Iterator[tuple[str, str]]:
    """The host's inventory, as pairs of a subject and its description."""
    installed = {f"{each.name} {each.version}" for each in metadata.distributions()}
    versions = sorted(each for each in installed if each.lower().startswith(_PACKAGES))
    yield "versions", ", ".join([f"kvrelay {__version__}", f"Python {platform.python_version()}", *versions])
    yield "host", f"{host.cores()} cores, {host.free_memory() / GIB:.1f} GiB free"
    yield from _gpus()
    yield from _adapters()
    for name in backend_names():
        # In a process of its own, as a library that is badly installed may crash, and none can be unloaded.
        with process_pool(1) as child:
            try:
                yield name, child.submit(_try_backend, name, device).result()
            except BrokenProcessPool:
                yield name, "crashed while it was loading: reinstall it"


def _gpus() -> Iterator[tuple[str, str]]:
    if not torch.cuda.is_available():
        cause = "check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this torch has no CUDA support"
        yield "GPUs", f"none; {why_no_gpu() or cause}"
        return
    for index in range(torch.cuda.device_count()):
        yield f"cuda:{index}", why_too_old(index) or _memory_of(index)


def _memory_of(index: int) -> str:
    free, total = torch.cuda.mem_get_info(index)
    return f"{torch.cuda.get_device_name(index)}, {free / GIB:.1f} of {total / GIB:.1f} GiB free"


def _adapters() -> Iterator[tuple[str, str]]:
    adapters = sorted(adapter.name for adapter in SYSFS.glob("*"))
    for name in adapters:
        for port in ports_of(name):
            facts = [(SYSFS / name / "ports" / port / fact).read_text().strip() for fact in ("state", "rate")]
            yield f"{name}:{port}", ", ".join(facts)
    if not adapters:
        yield "RDMA", f"no adapter in {SYSFS}, so between hosts there is only TCP"


def _try_backend(name: str, device: torch.device) -> str:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # even a healthy Mooncake logs errors as it closes, which would clutter the output
    try:
        return f"loads, as {open_backend(name, BackendOptions(device)).reach}"
    except OperatorError as error:
        return f"does not load: {error}"
