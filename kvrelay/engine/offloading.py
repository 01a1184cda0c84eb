"""Takes tensors off a GPU and brings them back. They and their views stay the same objects, at other addresses."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, UntypedStorage


class Offloading:
    """Moves tensors to the host and back. The tensors and their views stay the same objects, at new addresses."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._on_device = list({each.data_ptr(): each for each in storages if each.nbytes()}.values())
        self._offloaded: list[tuple[UntypedStorage, Tensor]] = []  # each with its host copy

    @property
    def is_away(self) -> bool:
        return bool(self._offloaded)

    def offload(self) -> None:
        """Both directions move one storage at a time, so after a failure either can be called."""
        self._on_device.sort(key=UntypedStorage.nbytes, reverse=True)  # so the largest come back first
        while self._on_device:
            # Most of the time goes into page faults, and numpy asks for huge pages, which torch does not.
            saved = torch.from_numpy(np.empty(self._on_device[-1].nbytes(), np.uint8))
            self._offloaded.append((self._on_device[-1], saved.copy_(_bytes(self._on_device[-1]))))
            self._on_device.pop().resize_(0)

    def restore(self) -> None:
        while self._offloaded:
            storage, saved = self._offloaded[-1]
            storage.resize_(len(saved))
            _bytes(storage).copy_(saved)
            self._on_device.append(self._offloaded.pop()[0])


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
