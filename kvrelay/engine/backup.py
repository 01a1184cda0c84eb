"""Host copies of the weights that an update overwrites, from which an update that fails is rolled back."""

import math

from kvrelay import host
from kvrelay.engine.layers.fp8 import Matrix, tensors_of
from kvrelay.engine.resident import Resident

_MEMORY_CHECK_BYTES = 2**26  # backed up between two checks of the free memory, which take a millisecond each


class Backup:
    """Host copies of the weights that an update overwrites, from which a failed update is rolled back."""

    def __init__(self, resident: Resident) -> None:
        self.is_complete = True  # every overwritten tensor has a copy
        self._resident, self._bytes = resident, 0
        self._next_memory_check = 0
        self._pieces: dict[str, list[Matrix]] = {}  # by canonical name

    def add(self, name: str) -> None:
        """Backs a tensor up before it is overwritten. Gives up rather than take more memory than it leaves free."""
        if not self.is_complete or name in self._pieces:
            return
        needed = self._bytes + math.prod(self._resident.shapes[name]) * self._resident.dtype.itemsize
        if needed > self._next_memory_check:
            if needed > (free := host.free_memory()):
                self.discard()
                return
            self._next_memory_check = needed + min(_MEMORY_CHECK_BYTES, (free - needed) // 2)
        self._pieces[name] = pieces = self._resident.copy_out(name)
        self._bytes += sum(tensor.nbytes for piece in pieces for tensor in tensors_of(piece))

    def restore(self) -> None:
        assert self.is_complete
        for name, pieces in self._pieces.items():
            self._resident.copy_in(name, pieces)

    def discard(self) -> None:
        self.is_complete, self._pieces = False, {}
