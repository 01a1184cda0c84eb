"""The live scenarios, and proof that each of the harness's verdicts can go against the cluster."""

import socket
from dataclasses import replace

import pytest

from chaos.live import tenants
from chaos.live.hosts import cut
from chaos.live.load import judge
from chaos.live.monitor import ProcessSamples, leaks
from chaos.live.report import print_report
from chaos.live.scenarios import (
    BLOWS,
    CONVERSATIONS,
    CORRUPTION,
    FAILURES,
    OVERLOAD,
    PARTITIONS,
    ROLES,
    SHARED,
    TENANTS,
    Options,
    run,
)
from tests.support.hosts import hosts, skipped_without_namespaces


@pytest.fixture
def play(tmp_path):
    def play(scenario, **options):
        with skipped_without_namespaces():
            outcome = run(scenario, Options(**options), tmp_path)
        print_report(outcome)
        return outcome

    return play


def test_failed_and_corrupted_handoffs_go_to_another_pair_or_to_the_decode_node(play):
    both = replace(FAILURES, environment=FAILURES.environment | CORRUPTION.environment, checksum=True)
    outcome = play(both, requests=100)
    assert (outcome.problems(), len(outcome.with_verdict("right"))) == ([], 100)
    assert outcome.retries > outcome.local_retries > 0


@pytest.mark.long
def test_the_checksum_catches_corruption(play):
    assert play(CORRUPTION, requests=50).problems() == []


def test_corruption_without_the_checksum_fails_the_run(play):
    outcome = play(replace(CORRUPTION, checksum=False, environment={"KVRELAY_FAULTS": "corrupt=1"}), requests=40)
    wrong, idle = outcome.problems()
    assert "wrong answers" in wrong
    assert "nothing was retried" in idle


def test_a_killed_decode_node_reaches_no_client_and_comes_back(play):
    outcome = play(replace(BLOWS, prefill=1), minutes=0.05, every=3, seed=1)
    assert (outcome.problems(), [fault.kind for fault in outcome.injected]) == ([], ["kill decode"])
    assert outcome.retries > 0


@pytest.mark.long
@pytest.mark.parametrize(("transfer", "tp"), [("local", 1), ("mooncake", 1), ("nixl", 1), ("local", 2)])
def test_a_thousand_requests_with_failing_handoffs(play, capsys, transfer, tp):
    with capsys.disabled():
        outcome = play(FAILURES, requests=1000, transfer=transfer, tp=tp)
    assert (outcome.problems(), len(outcome.with_verdict("right"))) == ([], 1000)
    assert outcome.retries > outcome.local_retries > 0


@pytest.mark.long
def test_kills_and_freezes_reach_no_client(play, capsys):
    with capsys.disabled():
        outcome = play(BLOWS, minutes=1.5, every=10)
    assert outcome.problems() == []
    assert outcome.moves > 0


@pytest.mark.long
def test_shared_nodes_answer_right_through_kills_and_freezes(play):
    assert play(SHARED, minutes=0.3, every=6, seed=1).problems() == []


@pytest.mark.long
def test_roles_change_every_second_through_kills_and_freezes(play, capsys):
    with capsys.disabled():
        outcome = play(ROLES, minutes=0.5, every=10)
    assert outcome.problems() == []
    assert outcome.role_changes > 10


@pytest.mark.long
def test_an_overloaded_pool_sheds_some_requests_and_answers_the_rest(play, capsys):
    with capsys.disabled():
        outcome = play(OVERLOAD, minutes=0.5, every=10)
    assert outcome.problems() == []
    [problem] = replace(outcome, sheds_load=False).problems()
    assert "shed answers" in problem


@pytest.mark.long
@pytest.mark.parametrize("transfer", ["local", "mooncake", "nixl"])
def test_conversations_survive_failed_fetches_kills_and_freezes(play, capsys, transfer):
    with capsys.disabled():
        outcome = play(CONVERSATIONS, minutes=0.5, every=10, transfer=transfer)
    assert outcome.problems() == []


@pytest.mark.long
def test_a_death_that_no_injected_fault_explains_fails_the_run(play):
    async def kill_without_recording(injector):
        await injector.kill_and_freeze()
        assert injector.killed
        injector.killed.clear()

    [problem] = play(replace(BLOWS, inject=kill_without_recording), minutes=0.05, every=3, seed=1).problems()
    assert "ended by itself" in problem


@pytest.mark.long
@pytest.mark.parametrize("transfer", ["mooncake", "nixl"])
def test_partitions_reach_no_client(play, capsys, transfer):
    with capsys.disabled():
        outcome = play(PARTITIONS, transfer=transfer)
    assert outcome.problems() == []
    assert outcome.moves > 0


@pytest.mark.long
def test_two_models_and_three_tenants_stay_apart(play, capsys):
    with capsys.disabled():
        outcome = play(TENANTS, minutes=0.5, every=10, seed=7)
    assert (outcome.problems(), outcome.injected[0].kind) == ([], "kill decode")  # which only the named model can spare


@pytest.mark.long
def test_tenants_that_share_a_cache_fail_the_run(play, monkeypatch):
    monkeypatch.setattr(
        tenants, "TENANTS", {name: each | {"cache_group": "all"} for name, each in tenants.TENANTS.items()}
    )
    [problem] = play(replace(TENANTS, inject=None), requests=96).problems()
    assert "were cached, which only other tenants had sent" in problem


@pytest.mark.parametrize(
    ("verdict", "events"),
    [
        ("right", [[1], [1, 2, 3]]),
        ("wrong", [[1], [1, 3]]),
        ("wrong", [[1], [1, 1], [1, 1, 2]]),
        ("wrong", [[1], [1, 9], [1, 2, 3]]),
        ("wrong", [[1, 2], [1], [1, 2, 3]]),
        ("wrong", [[1], [1, 2]]),
        ("failed", [[1], None]),
    ],
    ids=["whole", "lost", "repeated", "changed and put right", "taken back", "cut short", "error"],
)
def test_only_a_whole_stream_is_right(verdict, events):
    events = [{"output_ids": tokens} if tokens else {"error": "no node"} for tokens in events]
    assert judge(events, [1, 2, 3])[0] == verdict


@pytest.mark.parametrize(("sequences", "held", "quarantined"), [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_a_sequence_or_a_page_that_stays_is_a_leak(sequences, held, quarantined):
    pages = {"total": 8, "free": 6 - held - quarantined, "cached": 2, "held": held, "quarantined": quarantined}
    assert leaks([{"id": "decode-0", "sequences": sequences, "pages": pages}])


def test_memory_may_settle_but_not_keep_growing():
    assert ProcessSamples("router", [min(100 + second, 120) for second in range(90)]).is_flat
    assert not ProcessSamples("router", [100 + second // 6 for second in range(90)]).is_flat


def test_a_partition_drops_packets_silently_until_it_heals():
    with hosts(2) as (here, there):
        with there.enter():
            listener = socket.create_server((there.ipv4, 0))
        with listener, here.enter():
            with cut([here], [there]), pytest.raises(TimeoutError):
                socket.create_connection(listener.getsockname(), timeout=0.5)
            socket.create_connection(listener.getsockname(), timeout=60).close()
