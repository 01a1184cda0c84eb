from kvrelay.node.control.reconciler import GRACE_SECONDS, RETRY_SECONDS, LoraReconciler
from kvrelay.protocol.commands import LoadAdapter
from kvrelay.protocol.desired_state import DesiredState, LoraAdapter
from kvrelay.protocol.sampling_params import SamplingParams, SequenceOptions
from kvrelay.scheduler.sequence import Sequence

A, B, C = (LoraAdapter(f"/{name}", name) for name in "ABC")


def test_an_unloaded_adapter_keeps_its_slot_for_its_sequences_and_a_moment_more():
    adapters, options = LoraReconciler(1, {"a": A}), SequenceOptions(1, adapter="A")
    adapters.follow(DesiredState(1, {"a": None, "b": B}), 0)
    assert adapters.next_load(lambda: [Sequence(1, "", [0], SamplingParams(1), 0, options=options)], 50) is None
    assert adapters.next_load(list, 50 + GRACE_SECONDS / 2) is None
    assert (adapters.report.named, adapters.serves(options), adapters.matched) == ({}, True, 0)

    assert adapters.next_load(list, 50 + GRACE_SECONDS) == LoadAdapter("/B", "B", 0)
    assert (adapters.report.resident, adapters.next_load(list, 60)) == (set(), None)
    adapters.loaded(None, 60)
    assert (adapters.report.named, adapters.serves(options), adapters.matched) == ({"b": B}, False, 1)


def test_what_is_still_in_a_slot_is_not_loaded_again_and_empty_slots_go_first():
    adapters = LoraReconciler(2, {"a": A, "twin": A})
    adapters.follow(DesiredState(1, {"a": None, "twin": None, "b": B}), 0)
    assert adapters.next_load(list, 9).slot == 1
    adapters.loaded(None, 9)
    adapters.follow(DesiredState(2, {"b": B}), 10)
    adapters.follow(DesiredState(1, {"c": C}), 10)
    assert (adapters.next_load(list, 10), adapters.report.named.keys()) == (None, {"a", "twin", "b"})


def test_a_failure_counts_as_followed_and_is_tried_again_later():
    adapters = LoraReconciler(1)
    adapters.follow(DesiredState(1, {"a": A, "b": B, "c": C}), 0)
    for error in ("it is gone", None):
        assert adapters.next_load(list, 0)
        adapters.loaded(error, 0)
    assert (adapters.next_load(list, 1), adapters.matched) == (None, 1)
    assert adapters.report.failed == {"a": "it is gone", "c": "it has no room for it; see --max-loras"}

    adapters.follow(DesiredState(2, {"a": A}), 2)
    assert adapters.next_load(list, 9)
    adapters.loaded("it is gone", 9)
    assert (adapters.next_load(list, 10), adapters.next_load(list, 9 + RETRY_SECONDS).digest) == (None, "A")


def test_a_path_that_is_gone_does_not_hide_a_copy_of_its_content():
    adapters, moved = LoraReconciler(1), LoraAdapter("/moved", "A")
    adapters.follow(DesiredState(1, {"a": A, "moved": moved}), 0)
    assert adapters.next_load(list, 0).path == "/A"
    adapters.loaded("it is gone", 0)
    assert (adapters.next_load(list, 0), adapters.matched) == (LoadAdapter("/moved", "A", 0), 0)
    adapters.loaded(None, 0)
    assert (adapters.report.named.keys(), adapters.report.failed, adapters.matched) == ({"a", "moved"}, {}, 1)
