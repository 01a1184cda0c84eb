"""Finds the device that a flag names. Run as a program, it prints each GPU's free bytes."""

import re

import torch

from kvrelay.protocol.errors import StartupError

HOPPER = 9  # the generation that the kernels are tuned for. Its multiprocessors have twice the shared memory of most.


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise StartupError(f"--device {name!r} is not auto, cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise StartupError(f"--device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def generation(device: torch.device) -> int:
    """A GPU's major compute capability, or 0 for a CPU."""
    return int(torch.cuda.get_device_capability(device)[0]) if device.type == "cuda" else 0


if __name__ == "__main__":
    print(*(torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())))
