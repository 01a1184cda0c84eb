"""Small copies between the host and a device, neither of which waits for the other."""

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies a small array to the device, without waiting for it."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to the host, which may be read once the device has done all that has been launched so far."""
    return tensor.to("cpu", non_blocking=True, copy=True)
