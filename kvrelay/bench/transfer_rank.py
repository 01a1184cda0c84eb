"""One rank for the transfer benchmark: a real pool, writers and checker, but no model, in a process of its own."""

import multiprocessing
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from kvrelay.bench import bare
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.shard import Shard
from kvrelay.engine.devices import find_device
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.precision import choose_precision
from kvrelay.engine.sizing import Sizes
from kvrelay.protocol.directory import NodeRecord, RankAddress
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.protocol.events import Check, Push, Seal
from kvrelay.settings import NodeSettings
from kvrelay.transfer.backend import BackendOptions
from kvrelay.transfer.backends import open_backend
from kvrelay.transfer.checker import Checker
from kvrelay.transfer.published import publish
from kvrelay.transfer.status import Progress
from kvrelay.transfer.writers import Writers


class _Rank:
    """One rank in its own process, with a real KV pool, writers and checker, but no model."""

    def __init__(self, settings: NodeSettings, config: ModelConfig, shard: Shard) -> None:
        self._name, self._shard = settings.transfer, shard
        device, pages = find_device(settings.device), (settings.kv_tokens or 0) // settings.page_size
        precision = choose_precision(settings, config, device)
        sizes = Sizes(device, precision, settings.page_size, pages, max_model_len=0, slots=0, step_tokens=0)
        torch.set_num_threads(1)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._gpu = sizes.device.index
        options = BackendOptions(sizes.device, "127.0.0.1", settings.transfer_protocol, settings.ib_device)
        self._backend = open_backend(settings.transfer, options)
        [store] = self._stores = KvMemory.allocate(config, shard, sizes, self._backend.allocate).stores
        self._address, self._slots = publish(self._backend, self._stores, 1)
        # Filled so that no two pages are alike, and all are resident.
        for head, region in zip(store.heads, store.pages.unbind(1), strict=True):
            noise = torch.randint(2**62, (region.shape[2] // 8,), device=sizes.device) + head
            numbers = torch.arange(len(region) * pages, device=sizes.device).view(len(region), -1, 1)
            torch.add(noise, numbers, out=region.view(torch.int64))
        store.pages[0, 0, 0, 0].item()  # waits for a GPU
        self._woken = threading.Event()

    def introduce(self) -> tuple[RankAddress, bytes, str]:
        return self._address, bare.describe(self._backend), self._backend.reach

    def connect(self, own: tuple[RankAddress, ...], peer: NodeRecord) -> None:
        self._writers = Writers(self._backend, own, self._shard.rank, self._stores, self._slots, self._woken.set)
        self._writers.open(peer)

    def hand_off(self, push: Push, seal: Seal) -> tuple[float, float]:
        """Writes band by band, as a prefill node does. Returns the start and the end on the host's monotonic clock."""
        began = time.monotonic()
        progress, on_bands = self._writers.push(push)
        for band in self._stores[0].bands:
            on_bands(range(band, band + 1))
        self._await(progress)
        self._await(self._writers.seal(seal))
        return began, time.monotonic()

    def check(self, check: Check) -> None:
        self._await(Checker(self._stores, self._slots, self._woken.set).check(check))

    def prepare_bare(self, peer: RankAddress, description: bytes, size: int) -> None:
        ours, theirs = (rank.stores[0].bands[0][0] for rank in (self._address, peer))
        ranges = bare.spaced_ranges(ours.address, theirs.address, size)
        self._bare = bare.bare_writer(self._name, self._backend, description, ranges, self._gpu)

    def bare(self) -> tuple[float, float]:
        began = time.monotonic()
        self._bare()
        return began, time.monotonic()

    def _await(self, progress: Progress) -> None:
        while not progress.over:
            self._woken.wait()
            self._woken.clear()
        if progress.error:
            raise StartupError(progress.error)


class Ranks:
    """The rank processes of one node. Calling it calls a method of `_TransferRank` on all of them at once."""

    def __init__(self, rank_settings: list[NodeSettings], config: ModelConfig) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank, settings in enumerate(rank_settings):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, settings, config, Shard(rank, len(rank_settings))))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __call__(self, method: str, *arguments: object) -> list[Any]:
        for pipe in self._pipes:
            pipe.send((method, arguments))
        results = [pipe.recv() for pipe in self._pipes]
        for result in results:
            if isinstance(result, OperatorError):
                raise result
        return results

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def _serve(pipe: Connection, settings: NodeSettings, config: ModelConfig, shard: Shard) -> None:
    with suppress(EOFError):
        try:
            rank = _Rank(settings, config, shard)
            while True:
                method, arguments = pipe.recv()
                pipe.send(getattr(rank, method)(*arguments))
        except OperatorError as error:
            pipe.send(error)
            while True:
                pipe.recv()
