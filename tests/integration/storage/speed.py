"""`python -m tests.integration.storage.speed FOLDER` times both stores on 8,192 tokens of the 8B shape."""

import os
import sys
import tempfile
import time
from statistics import median

import numpy as np

from kvrelay.node.cache_tiers import open_storage
from kvrelay.settings import NodeSettings
from tests.support.mooncake_master import mooncake_master
from tests.support.stored_pages import prefix

DIGESTS, ROUNDS = prefix("long", 512), 3


def forget(folder):
    """Makes the kernel write the files out, and drop them from its cache."""
    os.sync()
    for path in folder.iterdir():
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_plainly(folder, pages):
    for path, page in zip(folder.glob("*.kvpage"), pages, strict=True):
        with open(path, "rb", buffering=0) as file:
            file.readinto(page)
    return len(pages)


def main(place):
    pages, speeds = list(np.random.default_rng(0).integers(0, 256, (len(DIGESTS), 2**21), np.uint8)), {}

    def measure(name, work, *arguments):
        start = time.perf_counter()
        assert work(*arguments) == len(pages), name
        speeds.setdefault(name, []).append(len(pages) * 2**21 / (time.perf_counter() - start) / 1e9)

    def opened(**flags):
        return open_storage(NodeSettings(**flags), b"", 2**21, "127.0.0.1")

    with tempfile.TemporaryDirectory(dir=place) as scratch:
        folder = opened(disk_cache=scratch)
        for _ in range(ROUNDS):
            folder.clear()
            measure("folder, write", folder.put, DIGESTS, pages)
            measure("folder, read from the kernel's cache", folder.get, DIGESTS, pages)
            forget(folder.path)
            measure("folder, read from the disk", folder.get, DIGESTS, pages)
            forget(folder.path)
            measure("the same files, one thread and no check", read_plainly, folder.path, pages)

    with mooncake_master() as master:
        giver = opened(mooncake_store=master.address, mooncake_store_gib=1.5)
        taker = opened(mooncake_store=master.address, mooncake_store_gib=0)
        for _ in range(ROUNDS):
            taker.clear()
            measure("store, write to another rank", taker.put, DIGESTS, pages)
            measure("store, read from another rank", taker.get, DIGESTS, pages)
            measure("store, read from its own share", giver.get, DIGESTS, pages)

    for name, found in speeds.items():
        print(f"{name}: {median(found):.2f} GB/s ({min(found):.2f} to {max(found):.2f})")


if __name__ == "__main__":
    main(sys.argv[1])
