"""Host copies of the weights that an update overwrites, from which an update that fails is rolled back."""

import math

from kvrelay import host
from kvrelay.engine.layers.fp8 import Matrix, tensors_of
from kvrelay.engine.resident import Resident

_LOOK_BYTES = 2**26  # between two looks at the free memory, which take a millisecond each


class Backup:
    def __init__(self, resident: Resident) -> None:
        self.is_complete = True  # it has every tensor that has been overwritten
        self._resident, self._bytes = resident, 0
        self._next_look = 0
        self._pieces: dict[str, list[Matrix]] = {}  # by canonical name

    def add(self, name: str) -> None:
        """Call it before the tensor is overwritten. It gives up rather than take more memory than it leaves free."""
        if not self.is_complete or name in self._pieces:
            return
        needed = self._bytes + math.prod(self._resident.shapes[name]) * self._resident.dtype.itemsize
        if needed > self._next_look:
            if needed > (free := host.free_memory()):
                self.discard()
                return
            self._next_look = needed + min(_LOOK_BYTES, (free - needed) // 2)
        self._pieces[name] = pieces = self._resident.copy_out(name)
        self._bytes += sum(tensor.nbytes for piece in pieces for tensor in tensors_of(piece))

    def restore(self) -> None:
        assert self.is_complete
        for name, pieces in self._pieces.items():
            self._resident.copy_in(name, pieces)

    def discard(self) -> None:
        self.is_complete, self._pieces = False, {}
