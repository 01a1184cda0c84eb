"""Takes tensors off a GPU and brings them back. They and their views stay the same objects, at other addresses."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, UntypedStorage


class Offloading:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._here = list({each.data_ptr(): each for each in storages if each.nbytes()}.values())
        self._away: list[tuple[UntypedStorage, Tensor]] = []  # each with its bytes

    @property
    def is_away(self) -> bool:
        return bool(self._away)

    def offload(self) -> None:
        """Both go one storage at a time, so after a failure either can be called."""
        self._here.sort(key=UntypedStorage.nbytes, reverse=True)  # so the largest come back first
        while self._here:
            # Most of the time goes into page faults, and numpy asks for huge pages, which torch does not.
            saved = torch.from_numpy(np.empty(self._here[-1].nbytes(), np.uint8))
            self._away.append((self._here[-1], saved.copy_(_bytes(self._here[-1]))))
            self._here.pop().resize_(0)

    def restore(self) -> None:
        while self._away:
            storage, saved = self._away[-1]
            storage.resize_(len(saved))
            _bytes(storage).copy_(saved)
            self._here.append(self._away.pop()[0])


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
