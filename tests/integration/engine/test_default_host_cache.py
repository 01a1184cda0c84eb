"""The host cache that a GPU has by default. A CPU is made to have it too."""

import pytest
import torch

from kvrelay.node.host_memory import HostMemory
from kvrelay.protocol.errors import CommandError, StartupError
from tests.support.checked_nodes import CheckedNodes
from tests.support.families import GRANITE_HYBRID, random_hybrid
from tests.support.models import fresh_prompt, save

SETTINGS = {"kv_tokens": 320, "tail_pages": 16, "reserved_decode_tokens": 0}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def nodes(request, monkeypatch, tmp_path):
    """Makes nodes whose host cache grows by a few pages at a time, so that copies cross its segments."""
    if request.param == "cpu":
        monkeypatch.setattr("kvrelay.node.cache_tiers.has_default_host_cache", lambda settings, device: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("kvrelay.node.cache_tiers._SEGMENT_BYTES", 20_000)
    monkeypatch.setattr("kvrelay.protocol.stats.StepTimeModel.beats_prefill", lambda *_: True)
    leave_free(monkeypatch, 0.9)
    model = random_hybrid(**GRANITE_HYBRID)
    return lambda **flags: CheckedNodes(model, save(model, tmp_path), device=request.param, **SETTINGS, **flags)


def held_pages(node):
    return node.rank.resources.copier._memory.pages


def second_hits(harness):
    prompts = [fresh_prompt(100) for _ in range(6)]
    return [harness.hit(prompt, handed_off=False) for prompt in prompts * 2][6:]


def test_it_holds_what_the_pools_do_not(nodes):
    harness = nodes()
    assert second_hits(harness) == [96] * 6
    assert harness.decode.counters.host_hit_tokens >= 5 * 96
    assert held_pages(harness.prefill) == 0  # an idle node has taken no memory


def leave_free(monkeypatch, share):
    monkeypatch.setattr("kvrelay.host.total_memory", lambda: 2**36)
    monkeypatch.setattr("kvrelay.host.free_memory", lambda: int(share * 2**36))


def test_it_takes_nothing_from_a_host_that_others_have_mostly_filled_before_it_starts(nodes, monkeypatch):
    leave_free(monkeypatch, 0.3)
    harness = nodes()
    assert (second_hits(harness), held_pages(harness.decode)) == ([0] * 6, 0)


def test_it_gives_its_memory_back_when_others_grow(nodes, monkeypatch):
    harness = nodes()
    second_hits(harness)
    assert held_pages(harness.decode)
    leave_free(monkeypatch, 0.2)
    while held_pages(harness.decode):
        harness.woken.wait(harness.decode.turn())
        harness.woken.clear()
    assert second_hits(harness) == [0] * 6


def test_a_write_policy_is_refused_without_a_host_cache(nodes):
    with pytest.raises(StartupError, match="--cache-write-policy needs a host cache"):
        nodes(host_cache_tokens=0, cache_write_policy="selective")


def test_a_node_that_releases_its_weights_first_makes_room_for_them(nodes):
    harness = nodes()
    second_hits(harness)
    harness.decode.rank.resources.set_released(frozenset({"weights"}), CommandError)
    assert held_pages(harness.decode) == 0


def test_memory_that_cannot_be_pinned_leaves_the_cache_as_it_is(nodes, monkeypatch):
    def add_segment(memory, add=HostMemory.add_segment):
        if memory.pages > 20:
            raise StartupError("cannot pin")
        add(memory)

    monkeypatch.setattr(HostMemory, "add_segment", add_segment)
    harness = nodes()
    second_hits(harness)
    assert held_pages(harness.decode) > 20
