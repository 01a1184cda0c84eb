"""The transfer benchmark: hand-offs between real pools, in turn with the bare library on the same memory."""

import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
from rich.console import Console
from rich.table import Table

from kvrelay.bench.results import Figure
from kvrelay.bench.traffic import age
from kvrelay.bench.transfer_rank import Ranks
from kvrelay.checkpoint.config import ModelConfig
from kvrelay.kvcache.pool import PagePool
from kvrelay.launch.shares import find_devices, share_out
from kvrelay.protocol.directory import Fingerprint, NodeRecord, RoleName
from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.events import Check, Firsts, Pages, PageSet, Push, Seal
from kvrelay.protocol.keys import Chain
from kvrelay.settings import ClusterSettings, NodeSettings
from kvrelay.sim.profile import Link
from kvrelay.transfer.runs import group_runs

PROMPT_TOKENS = 4096
_POOL_TOKENS = 32_768
_HANDOFFS = 5  # for each repeat


def run(cluster: ClusterSettings, node: NodeSettings, config: ModelConfig, repeats: int) -> list[Figure]:
    node = replace(node, kv_tokens=node.kv_tokens or _POOL_TOKENS)
    if node.kv_tokens and node.kv_tokens < 4 * PROMPT_TOKENS:
        raise StartupError(f"the transfer workload needs --kv-tokens {4 * PROMPT_TOKENS}")
    devices, sizes = find_devices(node.device), (cluster.prefill_tp, cluster.decode_tp)
    table = Table("TP", "pool", "runs", "hand-off, GB/s", "bare library, GB/s", "share", box=None, padding=(0, 2))
    results = []
    with ExitStack() as stack:
        single = stack.enter_context(_nodes(node, config, (1, 1), devices))
        pair = single if sizes == (1, 1) else stack.enter_context(_nodes(node, config, sizes, devices))
        [(address, description, reach)] = single[1]("introduce")
        size = sum(r.page_bytes for band in address.stores[0].bands for r in band) * -(-PROMPT_TOKENS // node.page_size)
        single[0]("prepare_bare", address, description, size)
        for aged in (False, True):
            source, destination = _prompts(node, "prefill", aged), _prompts(node, "decode", aged)
            ours, bare, runs = [], [], []
            for room in range(1 + repeats * _HANDOFFS):  # the first warms up, and has its pages verified
                pages = source(), destination()
                runs.append(len(group_runs(*pages)))
                ours.append(_hand_off(*pair, room + 1, *pages, verify=room == 0))
                bare.append(_seconds(single[0]("bare")))
            rates = [size / median(seconds[1:]) / 1e9 for seconds in (ours, bare)]
            cells = f"{np.mean(runs):.1f}", f"{rates[0]:.2f}", f"{rates[1]:.2f}", f"{rates[0] / rates[1]:.0%}"
            pool = "aged" if aged else "fresh"
            table.add_row(f"{sizes[0]} to {sizes[1]}", pool, *cells)
            each = {"kvrelay": [size / s / 1e9 for s in ours[1:]], "bare library": [size / s / 1e9 for s in bare[1:]]}
            results.append(Figure(f"transfer, {pool} pool", "GB/s", each))

    print(f"\n{reach} on {', '.join(devices)}: {PROMPT_TOKENS} tokens are {size / 2**20:.0f} MiB")
    Console(width=160).print(table)
    print("Grouping 100,000 pages: " + ", ".join(f"{_grouping_ms(run):.2f} ms in runs of {run}" for run in (64, 1)))
    return results


def link(node: NodeSettings, config: ModelConfig, devices: dict[str, int]) -> Link:
    """Measures bandwidth and latency for a device profile. A one-page hand-off is two tiny writes: page and slot."""
    node, pages = replace(node, kv_tokens=4 * PROMPT_TOKENS), np.arange(PROMPT_TOKENS // node.page_size, dtype=np.int32)
    with _nodes(node, config, (1, 1), devices) as pair:
        [(address, *_)] = pair[1]("introduce")
        whole, least = (
            median(_hand_off(*pair, room, sent, sent, verify=False) for room in range(1, 2 * _HANDOFFS))
            for sent in (pages, pages[:1])
        )
    size = len(pages) * sum(region.page_bytes for band in address.stores[0].bands for region in band)
    return Link(size / max(whole - least, whole / 2), least / 2, len(address.stores[0].bands))


@contextmanager
def _nodes(
    node: NodeSettings, config: ModelConfig, sizes: tuple[int, int], devices: dict[str, int]
) -> Iterator[tuple[Ranks, Ranks]]:
    if config.has_tail:
        raise StartupError("transfers are timed only for a model without sliding windows or recurrent layers")
    shares = share_out(node, sum(sizes), devices)
    with (
        closing(Ranks(shares[: sizes[0]], config)) as prefill,
        closing(Ranks(shares[sizes[0] : sum(sizes)], config)) as decode,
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


def _prompts(node: NodeSettings, role: RoleName, aged: bool) -> Callable[[], Pages]:
    """A function that returns the pages which the pool would allocate to one more new prompt."""
    pool = PagePool((node.kv_tokens or 0) // node.page_size, node.page_size, node.max_sequences)
    if aged:
        age(pool, role, node.reserved_decode_tokens)
    names = iter(range(2**30, 2**31))

    def allocate() -> Pages:
        prompt = [next(names)] * PROMPT_TOKENS
        holding = pool.reserve(Chain(prompt, pool.page_size), len(prompt), PROMPT_TOKENS)
        assert holding is not None
        pool.share(holding, PROMPT_TOKENS if aged else 0)
        pool.release(holding)
        return holding.pages

    return allocate


def _hand_off(prefill: Ranks, decode: Ranks, room: int, source: Pages, destination: Pages, verify: bool) -> float:
    seal = Seal(
        "decode",
        room,
        PROMPT_TOKENS,
        cached_tokens=0,
        firsts=Firsts([0]),
        slot=0,
        summed=PageSet(source) if verify else None,
    )
    seconds = _seconds(prefill("hand_off", Push("decode", [room], PageSet(source), PageSet(destination)), seal))
    decode("check", Check(room, PROMPT_TOKENS, slot=0, pages=PageSet(destination), needs_checksum=verify))
    return seconds


def _seconds(spans: list[tuple[float, float]]) -> float:
    return max(ended for _, ended in spans) - min(began for began, _ in spans)


def _grouping_ms(run_pages: int) -> float:
    pages = np.arange(100_000, dtype=np.int32)
    return 1000 * median(timeit.repeat(partial(group_runs, pages, pages + pages // run_pages), number=1, repeat=21))
