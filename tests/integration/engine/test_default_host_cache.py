"""The host cache that a GPU has by default. A CPU is made to have it too."""

import pytest
import torch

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
    model = random_hybrid(**GRANITE_HYBRID)
    return lambda **flags: CheckedNodes(model, save(model, tmp_path), device=request.param, **SETTINGS, **flags)


def second_hits(harness):
    prompts = [fresh_prompt(100) for _ in range(6)]
    return [harness.hit(prompt, handed_off=False) for prompt in prompts * 2][6:]


def test_it_holds_what_the_pools_do_not(nodes):
    harness = nodes()
    assert second_hits(harness) == [96] * 6
    assert harness.decode.counters.host_hit_tokens >= 5 * 96
    assert harness.prefill.rank.resources.copier._memory.pages == 0  # an idle node has taken no memory


def test_it_takes_nothing_from_a_host_whose_memory_has_run_short(nodes, monkeypatch):
    harness = nodes()
    monkeypatch.setattr("kvrelay.host.free_memory", lambda: 2**20)
    assert (second_hits(harness), harness.decode.rank.resources.copier._memory.pages) == ([0] * 6, 0)
