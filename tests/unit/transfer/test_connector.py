"""Senders and verifiers of several ranks, all in this process, on the real `local` backend."""

import re
import threading
import weakref
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from kvrelay.checkpoint.config import Shard
from kvrelay.engine.kv_memory import CacheStore
from kvrelay.protocol.events import FirstTokens, PushPages, VerifyTransfer, WriteMetadata
from kvrelay.protocol.pages import PageSet
from kvrelay.transfer.backend import BackendOptions, TransferError
from kvrelay.transfer.backends.local import LocalBackend
from kvrelay.transfer.connector import KvSender, TransferVerifier, publish_pool
from kvrelay.transfer.layout import SLOT_BYTES, group_runs, page_ranges, route_stores
from tests.support.cluster import eventually
from tests.support.fakes import record

CPU = torch.device("cpu")
KV = torch.randint(1, 256, (6, 2, 8, 32), dtype=torch.uint8)  # layer, head, page, byte
WHOLE = (0, 6)  # the bounds of the stages' layers
SOURCE, DESTINATION = np.array([1, 2, 5], np.int32), np.array([6, 7, 0], np.int32)


class Rank:
    def __init__(self, shard, layers):
        self.backend, heads = LocalBackend(BackendOptions(CPU)), shard.kv_heads(2)
        band = len(layers) if layers.start % 2 or layers.stop % 2 else 2
        own = KV[layers.start : layers.stop, heads.start : heads.stop]
        self.whole = own.unflatten(0, (-1, band)).movedim(1, 3).flatten(3)
        self.memory = self.backend.allocate(self.whole.numel(), CPU).view(self.whole.shape)
        patterns = self.backend.allocate(len(heads) * 5 * 1024, CPU).view(len(heads), 5, 1024)
        stage = {"number": 0, "first_byte": 32 * layers.start} if len(layers) < len(KV) else {}
        self.stores = [
            CacheStore(self.memory, heads, range(len(self.whole)), 0, dict.fromkeys(layers), patterns, **stage)
        ]
        self.address, self.slots = publish_pool(self.backend, self.stores, 4)

    def check(self, needs_checksum=True):
        task = VerifyTransfer(9, 40, 3, PageSet(DESTINATION), needs_checksum, tests_link=True)
        return error_of(TransferVerifier(self.stores, self.slots, lambda: None).verify(task))


def new_ranks(size, stages):
    return [Rank(Shard(rank, size), range(*layers)) for layers in pairwise(stages) for rank in range(size)]


def decode_node(name="decode", size=1, stages=WHOLE):
    ranks = new_ranks(size, stages)
    return ranks, msgspec.structs.replace(record(name, "decode"), ranks=tuple(rank.address for rank in ranks))


def prefill_node(*peers, size=1, stages=WHOLE, before_connect=lambda endpoint: None):
    ranks = new_ranks(size, stages)
    addresses, senders = tuple(rank.address for rank in ranks), []
    for index, rank in enumerate(ranks):
        rank.memory.copy_(rank.whole)
        rank.backend.connect = lambda to, connect=rank.backend.connect: (before_connect(to), connect(to))[1]
        senders.append(KvSender(rank.backend, addresses, index, rank.stores, rank.slots, lambda: None))
        for peer in peers:
            senders[-1].connect(peer)
    return senders


def push(sender, peer="decode", bands=range(3)):
    progress, on_bands = sender.push(PushPages(peer, [9], PageSet(SOURCE), PageSet(DESTINATION)))
    on_bands(bands)
    return progress, on_bands


def hand_off(senders, with_checksum=True):
    for sender in senders:
        assert error_of(push(sender)[0]) is None
        seal = WriteMetadata(
            "decode", 9, 40, 0, FirstTokens([5]), 3, PageSet(SOURCE) if with_checksum else None, tests_link=True
        )
        assert error_of(sender.write_metadata(seal)) is None


def error_of(progress):
    eventually(lambda: progress.over)
    return progress.error


LAYOUTS = [(1, WHOLE), (2, WHOLE), (4, WHOLE), (1, (0, 2, 6)), (2, (0, 3, 6)), (1, (0, 1, 4, 6))]


@pytest.mark.parametrize("prefill", LAYOUTS, ids=str)
@pytest.mark.parametrize("decode", LAYOUTS, ids=str)
def test_each_rank_gets_its_own_heads_and_layers_and_nothing_else(prefill, decode):
    ranks, peer = decode_node("decode", *decode)
    assert peer.incompatibility(decode_node("prefill", *prefill)[1]) is None
    hand_off(prefill_node(peer, size=prefill[0], stages=prefill[1]))
    for rank in ranks:
        expected = torch.zeros_like(rank.whole)
        expected[:, :, DESTINATION] = rank.whole[:, :, SOURCE]
        assert (rank.memory.equal(expected), rank.check()) == (True, None)


@pytest.mark.parametrize(
    ("sizes", "sender", "receiver"), [((2, 1), 0, 0), ((2, 1), 1, 0), ((1, 4), 0, 3), ((4, 4), 3, 3)]
)
def test_the_link_test_finds_one_pair_of_ranks_that_loses_its_writes(sizes, sender, receiver):
    ranks, peer = decode_node(size=sizes[1])
    senders = prefill_node(peer, size=sizes[0])
    writer = senders[sender]._by_peer["decode"]
    connection = writer.thread.submit(writer._connect, receiver).result()
    connection.write = lambda ranges, write=connection.write: write(ranges[ranges[:, 2] == SLOT_BYTES])
    hand_off(senders, with_checksum=False)
    errors = {number: error for number, rank in enumerate(ranks) if (error := rank.check(needs_checksum=False))}
    assert list(errors) == [receiver]
    assert "test pattern" in errors[receiver]


@pytest.mark.parametrize(("stages", "sizes"), [((0, 2, 6), [128, 64]), ((0, 3, 6), [64] * 3 + [32] * 3)])
def test_a_run_stays_one_range_unless_a_stage_cuts_a_band(stages, sizes):
    [route] = route_stores(decode_node(size=2, stages=stages)[1].ranks, 0, decode_node()[1].ranks)
    assert page_ranges(route, group_runs(SOURCE, DESTINATION), [0])[:, 2].tolist() == sizes


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize(
    ("write", "error"),
    [("write_receipts", "receipt"), ("write_patterns", "test pattern"), ("write_pages", "do not match their checksum")],
)
def test_a_rank_finds_the_one_stage_that_loses_its_writes(stage, write, error):
    [rank], peer = decode_node()
    senders = prefill_node(peer, stages=(0, 1, 3, 6))
    setattr(senders[stage]._by_peer["decode"], write, lambda *_: None)
    hand_off(senders)
    assert error in rank.check()


def test_stages_pair_only_with_a_record_that_has_all_layers_and_places_for_receipts():
    staged, whole = decode_node(stages=(0, 2, 4, 6))[1], decode_node()[1]
    for ranks in (staged.ranks[1:], staged.ranks[::2], staged.ranks[:2]):
        assert "laid out differently" in whole.incompatibility(msgspec.structs.replace(staged, ranks=ranks))
    stores = (msgspec.structs.replace(whole.ranks[0].stores[0], receipts=()),)
    older = msgspec.structs.replace(whole, ranks=(msgspec.structs.replace(whole.ranks[0], stores=stores),))
    assert (whole.incompatibility(older), "pipeline stages" in staged.incompatibility(older)) == (None, True)


def test_a_pattern_is_never_written_beyond_the_places_of_the_peer_s_slots():
    [sender] = prefill_node(decode_node()[1])
    assert "no place" in error_of(
        sender.write_metadata(WriteMetadata("decode", 9, 40, 0, FirstTokens([5]), 4, None, tests_link=True))
    )


def test_a_band_lands_before_the_next_is_stored():
    [rank], peer = decode_node()
    progress, on_bands = push(*prefill_node(peer), bands=range(1))
    eventually(lambda: rank.memory[0, :, DESTINATION].all())
    assert not (rank.memory[1:].any() or progress.over)
    on_bands(range(1, 3))
    assert error_of(progress) is None


def test_a_rank_waits_for_the_slot_of_every_sender():
    [rank], peer = decode_node()
    hand_off(prefill_node(peer, size=2)[:1])
    assert "metadata slot" in rank.check()


@pytest.mark.parametrize("asked_by_decode", [True, False])
def test_one_flipped_bit_fails_the_checksum_on_the_rank_that_has_it(asked_by_decode):
    ranks, peer = decode_node(size=2)
    hand_off(prefill_node(peer))
    ranks[1].memory[2, 0, 7, 63] ^= 1
    assert [rank.check(asked_by_decode) for rank in ranks] == [None, "the pages do not match their checksum"]


def test_a_checksum_that_was_asked_for_cannot_be_left_out():
    [rank], peer = decode_node()
    hand_off(prefill_node(peer), with_checksum=False)
    assert (rank.check(needs_checksum=False), bool(rank.check())) == (None, True)


def test_a_stalled_peer_holds_up_no_other():
    nodes, resumed = [decode_node("slow"), decode_node("fast")], threading.Event()
    slow, fast = (peer for _, peer in nodes)
    [sender] = prefill_node(slow, fast, before_connect=lambda to: to == slow.ranks[0].endpoint and resumed.wait(60))
    stalled, _ = push(sender, "slow")
    assert (error_of(push(sender, "fast")[0]), stalled.over) == (None, False)
    resumed.set()
    assert error_of(stalled) is None


def test_a_failed_connection_is_reported_and_tried_again():
    failures = [TransferError("no route")] * 2  # on joining, and for the first write

    def before_connect(_endpoint):
        if failures:
            raise failures.pop()

    _ranks, peer = decode_node()
    [sender] = prefill_node(peer, before_connect=before_connect)
    assert [error_of(push(sender)[0]) for _ in range(2)] == ["a write failed: no route", None]


def test_a_push_whose_peer_leaves_in_mid_step_still_ends():
    _ranks, peer = decode_node()
    [sender] = prefill_node(peer)
    progress, on_bands = push(sender, bands=range(1))
    sender.disconnect("decode")
    on_bands(range(1, 3))
    assert ("has left" in error_of(progress), progress.may_still_land) == (True, False)


def mappings_of(rank):
    name = re.search(rb"kvrelay-[0-9a-f]{16}", rank.address.endpoint)[0].decode()
    return Path("/proc/self/maps").read_text().count(name)


def test_disconnect_all_waits_for_queued_writes_unmaps_the_peer_and_drops_the_stores():
    ([rank], peer), resumed = decode_node(), threading.Event()
    [sender] = prefill_node(peer, before_connect=lambda _: resumed.wait(60))
    progress = push(sender)[0]
    sender.disconnect("decode")
    with pytest.raises(TransferError, match=f"writes to {peer.id} have not ended"):
        sender.disconnect_all(0.1)
    resumed.set()
    sender.disconnect_all()
    assert (progress.over, progress.error, mappings_of(rank)) == (True, None, 1)

    sender.connect(peer)
    assert (error_of(push(sender)[0]), mappings_of(rank)) == (None, 2)
    sender.disconnect_all()
    assert mappings_of(rank) == 1
    watched = weakref.ref(sender)
    del sender
    assert watched() is None
