"""Reads a pickle as plain data, without an unpickler: nothing that it names is imported, called or constructed."""

import pickletools
from dataclasses import dataclass
from typing import Any

from kvrelay.protocol.errors import RequestError

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "STACK_GLOBAL": 2, "REDUCE": 2}


@dataclass(frozen=True, slots=True)
class PickledCall:
    """What an unpickler would have called."""

    name: str
    arguments: tuple[Any, ...]


def read_plain_pickle(data: bytes) -> Any:
    """A global becomes its dotted name, a `torch.Size` a tuple, and any other object a `PickledCall`."""
    reader = _Reader()
    try:
        for opcode, argument, _ in pickletools.genops(data):
            reader.take(opcode.name, argument)
        return reader.stack.pop()
    except (ValueError, LookupError) as error:
        raise RequestError(f"the sender's message is not a pickle of plain data: {str(error)[:200]}") from error


class _Reader:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []

    def take(self, opcode: str, argument: Any) -> None:
        if opcode == "MEMOIZE":
            self._memo.append(self.stack[-1])
        elif opcode in _LITERALS:
            self.stack.append(argument)
        elif opcode in ("BINGET", "LONG_BINGET"):
            self.stack.append(self._memo[argument])
        elif opcode in _CONSTANTS:
            self.stack.append(_CONSTANTS[opcode])
        elif opcode in ("EMPTY_LIST", "EMPTY_DICT"):
            self.stack.append([] if opcode == "EMPTY_LIST" else {})
        elif opcode == "MARK":
            self._marks.append(len(self.stack))
        elif opcode in _COUNTS or opcode in ("TUPLE", "APPENDS", "SETITEMS"):
            start = len(self.stack) - _COUNTS[opcode] if opcode in _COUNTS else self._marks.pop()
            items, self.stack[start:] = self.stack[start:], []
            self._combine(opcode, items)
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it has the opcode {opcode}; protocols 4 and 5 are read")

    def _combine(self, opcode: str, items: list[Any]) -> None:
        match opcode, self.stack[-1:], items:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _, _:
                self.stack.append(tuple(items))
            case "APPEND" | "APPENDS", [list() as target], _:
                target.extend(items)
            case "SETITEM" | "SETITEMS", [dict() as target], _ if all(isinstance(key, str) for key in items[::2]):
                target.update(zip(items[::2], items[1::2], strict=True))
            case "STACK_GLOBAL", _, [str() as module, str() as name]:
                self.stack.append(f"{module[:100]}.{name[:100]}")
            case "REDUCE", _, ["torch.Size", (tuple() as shape,)]:
                self.stack.append(shape)
            case "REDUCE", _, [str() as name, tuple() as arguments]:
                self.stack.append(PickledCall(name, arguments))
            case _:
                raise ValueError(f"its {opcode} has the wrong operands")
