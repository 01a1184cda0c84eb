import pytest

from kvrelay.faults import NO_FAULTS, Faults
from kvrelay.protocol.errors import StartupError

ROOMS = range(1, 4001)


def ranks(spec=None, failure_prob=0, role="prefill", size=1, seed="7"):
    return [Faults(spec, failure_prob, f"{seed} {role}", role, rank, size) for rank in range(size)]


def failing_ranks(node, name, room=None):
    return [rank for rank, faults in enumerate(node) if faults.should_fail(name, room)]


@pytest.mark.parametrize("shared_writes", [False, True])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_that_share_of_handoffs_fails_each_on_one_rank_of_either_side(share, shared_writes):
    prefill, decode, victims = ranks(None, share, size=2), ranks(None, share, "decode", 3), []
    for room in ROOMS:
        steps = [(prefill, "fail_write", None if shared_writes else room)] * 3
        for node, name, asked in [*steps, (prefill, "fail_slot", room), (decode, "fail_check", room)]:
            if hit := failing_ranks(node, name, asked):
                victims.append((node is decode, *hit))
                break
    assert len(victims) / len(ROOMS) == pytest.approx(share, abs=0.02)
    if share == 0.3:
        assert set(victims) == {(False, 0), (False, 1), (True, 0), (True, 1), (True, 2)}


def test_a_named_fault_fails_its_share_on_its_rank_and_repeats_with_its_seed():
    runs = [
        [failing_ranks(node, "fail_slot") for _ in ROOMS]
        for node in (ranks("fail_slot=.2@1", size=2, seed=s) for s in "778")
    ]
    assert runs[0] == runs[1] != runs[2]
    assert (runs[0].count([1]) / len(ROOMS), runs[0].count([0])) == (pytest.approx(0.2, abs=0.02), 0)


def test_a_node_says_which_faults_are_its_own():
    spec = " write_delay = 0.5@1, corrupt=1e-1,step_delay=0,"
    assert [faults.delay_seconds("write_delay") for faults in ranks(spec, size=2)] == [0, 0.5]
    spec += ",fail_job=0.2"
    in_fetches_too = "write_delay=0.5@1,corrupt=0.1"
    assert ranks(spec, 0.25, size=2)[0].active_on("prefill") == f"failure_prob=0.25,{in_fetches_too},fail_job=0.2"
    assert ranks(spec, role="decode")[0].inactive_on("decode") == ["fail_job"]
    assert (ranks(spec, role="decode")[0].active_on("decode"), NO_FAULTS.active_on("decode")) == (in_fetches_too, "")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("explode=1", "not 'explode=1'; each once of fail_job"),
        ("corrupt", "not 'corrupt'"),
        ("corrupt=nan", "not 'corrupt=nan'"),
        ("corrupt=1,corrupt=0", "each once"),
        ("write_delay=-1", "not 'write_delay=-1'"),
        ("corrupt=30", "from 0 to 1"),
        ("write_delay=1e999", "from 0 to 3600"),
        ("fail_job=1@1", "rank 0"),
        ("fail_slot=1@1", "the prefill node has 1"),
    ],
)
def test_a_bad_spec_is_named(spec, cause):
    with pytest.raises(StartupError, match=cause):
        ranks(spec)
