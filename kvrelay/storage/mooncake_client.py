"""The child process that is a rank's client of Mooncake Store, and holds the rank's share of the store's memory.

The library holds the GIL while it connects, can cancel nothing, and calls its master at exit. In a process of its own,
none of that can stall a node. The process ends when its standard input does.
"""

import ctypes
import importlib
import mmap
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, Literal

from msgspec import Struct, json

from kvrelay.net.ports import restrict_to_loopback
from kvrelay.protocol.errors import OperatorError

UNREACHABLE = -900  # the library's code for a failed call to the master

_RETRY_SECONDS, _CLOSE_SECONDS = 1, 2
_KEYS_PER_LOOKUP = 64


class ClientConfig(Struct, frozen=True):
    master: str
    host: str
    protocol: str
    adapters: str
    share_bytes: int
    value_bytes: int
    slots: int  # values that each channel's buffer holds


class StoreCall(Struct, frozen=True):
    """A call to the client. The reply has a code for each key, negative for a failure.

    Values lie in the channel's buffer, in the order of the keys. `use` looks keys up, which counts as a use for LRU.
    """

    verb: Literal["use", "get", "put", "remove", "remove_matching"]
    keys: list[str]


def main(config: ClientConfig, channels: list[tuple[int, int]]) -> None:
    """Runs the client. Each channel is the descriptors of a socket and of a shared buffer.

    The first line of output is empty, or says why the library does not load.
    """
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the node's whole group, while it still drains
        signal.signal(number, signal.SIG_IGN)
    try:
        store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    except ImportError as error:
        print(error, flush=True)
        return
    print(flush=True)
    os.dup2(2, 1)
    threading.Thread(target=_connect, args=(store, config, channels), daemon=True).start()
    sys.stdin.read()
    signal.alarm(_CLOSE_SECONDS)
    store.close()  # or other clients would be sent to our memory until the master misses us
    os._exit(0)


def _connect(store: Any, config: ClientConfig, channels: list[tuple[int, int]]) -> None:
    while _set_up(store, config):
        time.sleep(_RETRY_SECONDS)
    for pipe, buffer in channels:
        threading.Thread(target=_serve, args=(store, config, Connection(pipe), buffer), daemon=True).start()


def _set_up(store: Any, config: ClientConfig) -> Any:
    arguments = config.host, "P2PHANDSHAKE", config.share_bytes, 0, config.protocol, config.adapters, config.master
    try:
        with restrict_to_loopback(config.host.strip("[]")):
            return store.setup(*arguments)
    except OperatorError as error:  # its share of the store must not stay open to other hosts
        print(error, file=sys.stderr, flush=True)
        os._exit(1)


def _serve(store: Any, config: ClientConfig, pipe: Connection, buffer: int) -> None:
    memory = mmap.mmap(buffer, 0)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if store.register_buffer(start, len(memory)):
        os._exit(1)
    slots = [start + slot * config.value_bytes for slot in range(config.slots)]
    pipe.send_bytes(b"[]")  # ready
    while True:
        call = json.decode(pipe.recv_bytes(), type=StoreCall)
        pipe.send_bytes(json.encode(_answer(store, call, slots[: len(call.keys)], config.value_bytes)))


def _answer(store: Any, call: StoreCall, slots: list[int], size: int) -> Any:
    if store.health_check():  # it reconnects by itself
        return [UNREACHABLE] * len(call.keys)
    match call.verb:
        case "use":  # the master evicts by LRU, so the start of a prefix is looked up last
            starts = range(0, len(call.keys), _KEYS_PER_LOOKUP)
            found = [store.batch_is_exist(call.keys[start : start + _KEYS_PER_LOOKUP]) for start in reversed(starts)]
            return [code for codes in reversed(found) for code in codes]
        case "get":
            return store.batch_get_into(call.keys, slots, [size] * len(slots))
        case "put":
            return store.batch_put_from(call.keys, slots, [size] * len(slots))
        case "remove":
            return store.batch_remove(call.keys, force=True)
        case "remove_matching":
            return [store.remove_by_regex(pattern, force=True) for pattern in call.keys]


if __name__ == "__main__":
    main(*json.decode(sys.argv[1], type=tuple[ClientConfig, list[tuple[int, int]]]))
