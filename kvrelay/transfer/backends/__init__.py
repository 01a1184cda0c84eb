"""The transfer backends, by the name that `--transfer` takes."""

from collections.abc import Callable

import torch

from kvrelay.transfer.backend import Backend
from kvrelay.transfer.backends.local import LocalBackend

BACKENDS: dict[str, Callable[[torch.device], Backend]] = {"local": LocalBackend}
