import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.engine.expert_parallel.agreement import ANY_GRAPH, StepAgreement, StepShape


@pytest.fixture
def links():
    (ab, ba), (ac, ca), (bc, cb) = (socket.socketpair() for _ in range(3))
    with ab, ba, ac, ca, bc, cb:
        yield [[ab, ac], [ba, bc], [ca, cb]]


def test_all_get_the_most_rows_and_the_graphs_that_every_step_fits(links):
    steps = [StepShape(3, 0b1110 << 200), StepShape(70, 0b1100 << 200), StepShape(0, ANY_GRAPH)]
    with ThreadPoolExecutor(3) as threads:
        agreed = set(threads.map(StepAgreement.agree, map(StepAgreement, links), steps))
    assert agreed == {StepShape(70, 0b1100 << 200)}


def test_an_idle_replica_is_woken_for_anothers_step_and_joins_it_once(links):
    (busy, idle, third), woken = map(StepAgreement, links), threading.Event()
    idle.watch(woken.set)
    assert not idle.must_join()
    with ThreadPoolExecutor(2) as threads:
        step = threads.submit(busy.agree, StepShape(5, 0))
        assert woken.wait(60)
        assert [idle.must_join(), idle.must_join()] == [True, False]
        threads.submit(third.agree, StepShape(0, ANY_GRAPH))
        assert idle.agree(StepShape(0, ANY_GRAPH)) == step.result() == StepShape(5, 0)
    assert not idle.must_join()


def test_a_replica_that_has_gone_is_no_step_to_join_and_fails_the_next(links):
    links[1][0].shutdown(socket.SHUT_WR)
    agreement = StepAgreement(links[0])
    assert not agreement.must_join()
    with pytest.raises(EOFError, match="a replica has gone"):
        agreement.agree(StepShape(1, 0))
