"""The `transfer` workload: KV hand-offs between real pools, beside the bare transfer library on the same memory."""

import heapq
import multiprocessing
import random
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from kvrelay.bench.profile import LinkProfile
from kvrelay.bench.results import Measurement
from kvrelay.checkpoint.config import ModelConfig, Shard
from kvrelay.engine.devices import find_device
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.sizing import EngineSizes, choose_precision
from kvrelay.kvcache.pool import KvAllocation, PagePool
from kvrelay.launch.placement import find_devices, place_ranks
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RankAddress, RoleName
from kvrelay.protocol.errors import OperatorError, StartupError
from kvrelay.protocol.events import FirstTokens, PushPages, TaskProgress, VerifyTransfer, WriteMetadata
from kvrelay.protocol.pages import PageKeyChain, Pages, PageSet
from kvrelay.settings import ClusterSettings, NodeSettings
from kvrelay.transfer.backend import Backend, BackendOptions
from kvrelay.transfer.backends import open_backend
from kvrelay.transfer.backends.network import NetworkBackend
from kvrelay.transfer.connector import KvSender, TransferVerifier, publish_pool
from kvrelay.transfer.layout import Ranges, group_runs

RANGE_BYTES = 2**20
_BUSY_SHARE = {"prefill": 0.15, "decode": 0.6}  # of the pool, held by sequences that are under way
PROMPT_TOKENS = 4096
_POOL_TOKENS = 32_768
_HANDOFFS = 5  # for each repeat


def spaced_ranges(source: int, destination: int, size: int) -> Ranges:
    """Ranges of 1 MiB with a gap of 1 MiB after each, so that none can be merged. They hold `size` bytes in all."""
    offsets = np.arange(0, 2 * size - RANGE_BYTES, 2 * RANGE_BYTES, dtype=np.int64)
    return np.stack([source + offsets, destination + offsets, np.full_like(offsets, RANGE_BYTES)], axis=1)


def library_endpoint(backend: Backend) -> bytes:
    return backend.library.describe() if isinstance(backend, NetworkBackend) else backend.endpoint()


def bare_writer(name: str, backend: Backend, peer: bytes, ranges: Ranges, gpu: int | None) -> Callable[[], None]:
    """The baseline for a hand-off: a function that writes `ranges` by calling the transfer library directly.

    `peer` comes from `library_endpoint`. A backend that wraps no library is its own baseline.
    """
    if not isinstance(backend, NetworkBackend):
        return partial(backend.connect(peer).write, ranges)
    return {"mooncake": _mooncake_writer, "nixl": _nixl_writer}[name](backend.library, peer, ranges, gpu)


def _mooncake_writer(library: Any, peer: bytes, ranges: Ranges, _gpu: int | None) -> Callable[[], None]:
    batches = [ranges[first : first + 1024].T.tolist() for first in range(0, len(ranges), 1024)]

    def write() -> None:
        for batch in batches:
            status = library.engine.batch_transfer_sync_write(peer.decode(), *batch)
            assert status == 0, f"Mooncake reports {status}"

    return write


def _nixl_writer(library: Any, peer: bytes, ranges: Ranges, gpu: int | None) -> Callable[[], None]:
    api, agent = library.api, library.agent
    name, kind = agent.loadRemoteMD(peer).decode(), api.DRAM_SEG if gpu is None else api.VRAM_SEG
    ours, theirs = (
        api.nixlXferDList(kind, [(row[side], row[2], gpu or 0) for row in ranges.tolist()]) for side in (0, 1)
    )

    def write() -> None:
        request = agent.createXferReq(api.NIXL_WRITE, ours, theirs, name, b"", [])
        status = agent.postXferReq(request, b"")
        while status == api.NIXL_IN_PROG:
            status = agent.getXferStatus(request)
        agent.releaseXferReq(request)
        assert status == api.NIXL_SUCCESS, f"NIXL reports {status}"

    return write


class _TransferRank:
    """One rank in its own process, with a real KV pool, writers and checker, but no model."""

    def __init__(self, settings: NodeSettings, config: ModelConfig, shard: Shard) -> None:
        self._name, self._shard = settings.transfer, shard
        device, pages = find_device(settings.device), (settings.kv_tokens or 0) // settings.page_size
        precision = choose_precision(settings, config, device)
        sizes = EngineSizes(device, precision, settings.page_size, pages, max_model_len=0, slots=0, step_tokens=0)
        torch.set_num_threads(1)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._gpu = sizes.device.index
        options = BackendOptions(sizes.device, "127.0.0.1", settings.transfer_protocol, settings.ib_device)
        self._backend = open_backend(settings.transfer, options)
        [store] = self._stores = KvMemory.allocate(config, shard, sizes, self._backend.allocate).stores
        self._address, self._slots = publish_pool(self._backend, self._stores, 1)
        # Filled so that no two pages are alike, and all are resident.
        for head, region in zip(store.heads, store.pages.unbind(1), strict=True):
            noise = torch.randint(2**62, (region.shape[2] // 8,), device=sizes.device) + head
            numbers = torch.arange(len(region) * pages, device=sizes.device).view(len(region), -1, 1)
            torch.add(noise, numbers, out=region.view(torch.int64))
        store.pages[0, 0, 0, 0].item()  # waits for a GPU
        self._woken = threading.Event()

    def introduce(self) -> tuple[RankAddress, bytes, str]:
        return self._address, library_endpoint(self._backend), self._backend.reach

    def connect(self, own: tuple[RankAddress, ...], peer: NodeRecord) -> None:
        self._writers = KvSender(self._backend, own, self._shard.rank, self._stores, self._slots, self._woken.set)
        self._writers.connect(peer)

    def hand_off(self, push: PushPages, metadata: WriteMetadata) -> tuple[float, float]:
        """Writes band by band, as a prefill node does. Returns the start and the end on the host's monotonic clock."""
        began = time.monotonic()
        progress, on_bands = self._writers.push(push)
        for band in self._stores[0].bands:
            on_bands(range(band, band + 1))
        self._await(progress)
        self._await(self._writers.write_metadata(metadata))
        return began, time.monotonic()

    def check(self, check: VerifyTransfer) -> None:
        self._await(TransferVerifier(self._stores, self._slots, self._woken.set).verify(check))

    def prepare_bare(self, peer: RankAddress, description: bytes, size: int) -> None:
        ours, theirs = (rank.stores[0].bands[0][0] for rank in (self._address, peer))
        ranges = spaced_ranges(ours.address, theirs.address, size)
        self._bare = bare_writer(self._name, self._backend, description, ranges, self._gpu)

    def bare(self) -> tuple[float, float]:
        began = time.monotonic()
        self._bare()
        return began, time.monotonic()

    def _await(self, progress: TaskProgress) -> None:
        while not progress.over:
            self._woken.wait()
            self._woken.clear()
        if progress.error:
            raise StartupError(progress.error)


class _RankProcesses:
    """The rank processes of one node. Calling it calls a method of `_TransferRank` on all of them at once."""

    def __init__(self, rank_settings: list[NodeSettings], config: ModelConfig) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank, settings in enumerate(rank_settings):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve_rank, args=(theirs, settings, config, Shard(rank, len(rank_settings)))
            )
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


def _serve_rank(pipe: Connection, settings: NodeSettings, config: ModelConfig, shard: Shard) -> None:
    with suppress(EOFError):
        try:
            rank = _TransferRank(settings, config, shard)
            while True:
                method, arguments = pipe.recv()
                pipe.send(getattr(rank, method)(*arguments))
        except OperatorError as error:
            pipe.send(error)
            while True:
                pipe.recv()


def run(cluster: ClusterSettings, node: NodeSettings, config: ModelConfig, repeats: int) -> list[Measurement]:
    node = replace(node, kv_tokens=node.kv_tokens or _POOL_TOKENS)
    if node.kv_tokens and node.kv_tokens < 4 * PROMPT_TOKENS:
        raise StartupError(f"the transfer workload needs --kv-tokens {4 * PROMPT_TOKENS}")
    devices, sizes = find_devices(node.device), (cluster.prefill_tp, cluster.decode_tp)
    table = Table("TP", "pool", "runs", "hand-off, GB/s", "bare library, GB/s", "share", box=None, padding=(0, 2))
    results = []
    with ExitStack() as stack:
        single = stack.enter_context(_node_pair(node, config, (1, 1), devices))
        pair = single if sizes == (1, 1) else stack.enter_context(_node_pair(node, config, sizes, devices))
        [(address, description, reach)] = single[1]("introduce")
        size = sum(r.page_bytes for band in address.stores[0].bands for r in band) * -(-PROMPT_TOKENS // node.page_size)
        single[0]("prepare_bare", address, description, size)
        for aged in (False, True):
            source, destination = _page_allocator(node, "prefill", aged), _page_allocator(node, "decode", aged)
            ours, bare, runs = [], [], []
            for room in range(1 + repeats * _HANDOFFS):  # the first warms up, and has its pages verified
                pages = source(), destination()
                runs.append(len(group_runs(*pages)))
                ours.append(_hand_off(*pair, room + 1, *pages, verify=room == 0))
                bare.append(_elapsed_seconds(single[0]("bare")))
            rates = [size / median(seconds[1:]) / 1e9 for seconds in (ours, bare)]
            cells = f"{np.mean(runs):.1f}", f"{rates[0]:.2f}", f"{rates[1]:.2f}", f"{rates[0] / rates[1]:.0%}"
            pool = "aged" if aged else "fresh"
            table.add_row(f"{sizes[0]} to {sizes[1]}", pool, *cells)
            each = {"kvrelay": [size / s / 1e9 for s in ours[1:]], "bare library": [size / s / 1e9 for s in bare[1:]]}
            results.append(Measurement(f"transfer, {pool} pool", "GB/s", each))

    print(f"\n{reach} on {', '.join(devices)}: {PROMPT_TOKENS} tokens are {size / 2**20:.0f} MiB")
    Console(width=160).print(table)
    print("Grouping 100,000 pages: " + ", ".join(f"{_grouping_ms(run):.2f} ms in runs of {run}" for run in (64, 1)))
    return results


def measure_link(node: NodeSettings, config: ModelConfig, devices: dict[str, int]) -> LinkProfile:
    """Measures bandwidth and latency for a device profile. A one-page hand-off is two tiny writes: page and slot."""
    node, pages = replace(node, kv_tokens=4 * PROMPT_TOKENS), np.arange(PROMPT_TOKENS // node.page_size, dtype=np.int32)
    with _node_pair(node, config, (1, 1), devices) as pair:
        [(address, *_)] = pair[1]("introduce")
        whole, least = (
            median(_hand_off(*pair, room, sent, sent, verify=False) for room in range(1, 2 * _HANDOFFS))
            for sent in (pages, pages[:1])
        )
    size = len(pages) * sum(region.page_bytes for band in address.stores[0].bands for region in band)
    return LinkProfile(size / max(whole - least, whole / 2), least / 2, len(address.stores[0].bands))


def age_pool(pool: PagePool, role: RoleName, reserved_tokens: int, seed: int = 0) -> None:
    """Fragments a page pool as hours of chat traffic would, with the real allocator and prefix cache.

    The pool's contents are replaced twenty times, and it is left busy. Prompts add 100 to 4,096 tokens and answers 100
    to 1,024. A third of the prompts continue a recent conversation.
    """
    rng, busy = random.Random(seed), pool.capacity * _BUSY_SHARE[role]
    running: list[tuple[int, int, KvAllocation, list[int]]] = []  # a heap, by the step in which each ends
    conversations: list[list[int]] = []
    now = added = 0
    while added < 20 * pool.capacity:
        history = rng.choice(conversations[-32:]) if conversations and rng.random() < 1 / 3 else []
        name, new, answer = len(conversations), rng.randint(100, 4096), rng.randint(100, 1024)
        prompt = (history if len(history) < busy / 2 else []) + [name] * new
        conversations.append(prompt + [name] * answer)
        added += new
        decoded = answer if role == "decode" else 0
        while running and sum(len(entry[3]) for entry in running) + len(prompt) + decoded > busy:
            now, _, finished, tokens = heapq.heappop(running)
            grew = pool.grow(finished, len(tokens))
            pool.cache_prefix(finished, len(tokens) if grew else 0)
            pool.release(finished)
        if allocation := pool.reserve(
            PageKeyChain(conversations[-1], pool.page_size), len(prompt), len(prompt) + min(decoded, reserved_tokens)
        ):
            pool.cache_prefix(allocation, len(prompt))
            heapq.heappush(running, (now + decoded, name, allocation, prompt + [name] * decoded))


@contextmanager
def _node_pair(
    node: NodeSettings, config: ModelConfig, sizes: tuple[int, int], devices: dict[str, int]
) -> Iterator[tuple[_RankProcesses, _RankProcesses]]:
    if config.has_state_pool:
        raise StartupError("transfers are timed only for a model without sliding windows or recurrent layers")
    shares = place_ranks(node, sum(sizes), devices)
    with (
        closing(_RankProcesses(shares[: sizes[0]], config)) as prefill,
        closing(_RankProcesses(shares[sizes[0] : sum(sizes)], config)) as decode,
    ):
        own, theirs = (tuple(address for address, *_ in side("introduce")) for side in (prefill, decode))
        peer = NodeRecord(
            id="decode",
            incarnation="decode",
            role="decode",
            address="",
            url="",
            fingerprint=Fingerprint("", "", "", 0, ""),
            max_tokens=0,
            ranks=theirs,
            capacity=0,
        )
        prefill("connect", own, peer)
        yield prefill, decode


def _page_allocator(node: NodeSettings, role: RoleName, aged: bool) -> Callable[[], Pages]:
    """A function that returns the pages which the pool would allocate to one more new prompt."""
    pool = PagePool((node.kv_tokens or 0) // node.page_size, node.page_size, node.max_sequences)
    if aged:
        age_pool(pool, role, node.reserved_decode_tokens)
    names = iter(range(2**30, 2**31))

    def allocate() -> Pages:
        prompt = [next(names)] * PROMPT_TOKENS
        allocation = pool.reserve(PageKeyChain(prompt, pool.page_size), len(prompt), PROMPT_TOKENS)
        assert allocation is not None
        pool.cache_prefix(allocation, PROMPT_TOKENS if aged else 0)
        pool.release(allocation)
        return allocation.pages

    return allocate


def _hand_off(
    prefill: _RankProcesses, decode: _RankProcesses, room: int, source: Pages, destination: Pages, verify: bool
) -> float:
    metadata = WriteMetadata(
        "decode",
        room,
        PROMPT_TOKENS,
        cached_tokens=0,
        first_tokens=FirstTokens([0]),
        slot=0,
        checksum_pages=PageSet(source) if verify else None,
    )
    seconds = _elapsed_seconds(
        prefill("hand_off", PushPages("decode", [room], PageSet(source), PageSet(destination)), metadata)
    )
    decode("check", VerifyTransfer(room, PROMPT_TOKENS, slot=0, pages=PageSet(destination), needs_checksum=verify))
    return seconds


def _elapsed_seconds(spans: list[tuple[float, float]]) -> float:
    return max(ended for _, ended in spans) - min(began for began, _ in spans)


def _grouping_ms(run_pages: int) -> float:
    pages = np.arange(100_000, dtype=np.int32)
    return 1000 * median(timeit.repeat(partial(group_runs, pages, pages + pages // run_pages), number=1, repeat=21))
