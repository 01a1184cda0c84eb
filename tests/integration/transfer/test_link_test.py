"""Real nodes on a link that reports success, but loses or garbles what is written."""

import msgspec
import numpy as np
import pytest
import torch

from kvrelay.protocol.events import PeerJoined, PeerLeft
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.transfer.layout import SLOT_BYTES
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, random_model, save


@pytest.fixture(scope="module")
def model():
    return random_model()


@pytest.fixture(scope="module")
def nodes(model, tmp_path_factory):
    harness = InProcessNodes(save(model, tmp_path_factory.mktemp("model")))
    harness.decode.role.handoffs.incoming._checksum = False  # as by default
    return harness


@pytest.fixture
def harness(nodes):
    """With a link that is new to the decode node."""
    for store in nodes.decode.rank.resources.memory.stores:
        store.link_test_patterns[:, :-1] = 0
    nodes.decode.inbox += [PeerLeft("prefill", exited=False), PeerJoined(nodes.prefill.record)]
    return nodes


def flip_a_bit(backend, write, ranges):
    write(ranges)
    backend._at(int(ranges[-1, 1] + ranges[-1, 2] // 2), 1).bitwise_xor_(1)


FAULTS = {
    "loses all": lambda backend, write, ranges: None,
    "loses all but the first range": lambda backend, write, ranges: write(ranges[:1]),
    "cuts ranges short": lambda backend, write, ranges: write(ranges - (0, 0, 16)),
    "swaps ranges": lambda backend, write, ranges: write(np.column_stack([np.roll(ranges[:, 0], 1), ranges[:, 1:]])),
    "flips a bit": flip_a_bit,
}


@pytest.mark.parametrize("memory", ["pool", "slots"])
@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_decoded_or_cached_from_a_faulty_link_until_it_is_mended(harness, model, fault, memory, monkeypatch):
    def faulty(ranges, write=harness.backend.write):
        is_hit = (ranges[0, 2] == SLOT_BYTES) == (memory == "slots")
        return FAULTS[fault](harness.backend, write, ranges) if is_hit else write(ranges)

    monkeypatch.setattr(harness.backend, "write", faulty)
    prompt = fresh_prompt(40)
    for _round in range(2):
        answers = [harness.submit(each, SamplingParams(3)) for each in (prompt, fresh_prompt(20))]
        harness.run()
        assert all(not answer.tokens and "the hand-off failed" in answer.refusal for answer in answers)
        assert memory == "slots" or "loses or garbles writes" in answers[0].refusal

    monkeypatch.undo()
    [answer] = harness.generate([prompt], 3)
    assert answer.tokens == greedy(model, prompt, 3)


def patterns_written_by_a_hand_off(harness):
    [store] = harness.decode.rank.resources.memory.stores
    store.link_test_patterns[:, :-1] = 0
    harness.generate([fresh_prompt(20)], 1)
    return int(torch.count_nonzero(store.link_test_patterns[:, :-1].any(2)))


def test_only_the_first_hand_off_of_a_sound_link_carries_the_pattern(harness, model):
    assert [patterns_written_by_a_hand_off(harness) for _ in range(3)] == [model.config.num_key_value_heads, 0, 0]


def test_a_prefill_node_whose_record_has_no_patterns_pairs_without_the_test(harness):
    [rank] = harness.prefill.record.ranks
    stores = tuple(msgspec.structs.replace(store, patterns=()) for store in rank.stores)
    older = msgspec.structs.replace(harness.prefill.record, ranks=(msgspec.structs.replace(rank, stores=stores),))
    assert harness.decode.record.incompatibility(older) is None
    harness.decode.inbox += [PeerLeft("prefill", exited=False), PeerJoined(older)]
    assert patterns_written_by_a_hand_off(harness) == 0


def test_a_slot_keeps_the_size_that_other_versions_expect():
    assert SLOT_BYTES == 2624
