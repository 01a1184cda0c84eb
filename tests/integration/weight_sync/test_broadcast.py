"""Weights over torch.distributed, with a trainer's side made the way that SGLang's users make it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import psutil
import pytest
import torch
from torch import distributed
from torch.distributed import distributed_c10d as c10d

from kvrelay.net.ports import bind, reserve_port
from kvrelay.protocol.errors import RequestError
from kvrelay.weight_sync import nccl_cumem
from kvrelay.weight_sync.broadcast import BroadcastGroup
from kvrelay.weight_sync.tensors import parse_dtype, tensor_spec
from tests.integration.weight_sync.peer_process import contents, other, weights
from tests.support.cluster import eventually

CPU = torch.device("cpu")
SPECS = [tensor_spec(*each) for each in weights()]


@pytest.fixture
def port():
    with reserve_port("127.0.0.1") as port:
        yield port


def join(port, rank=1, size=2, seconds=30, device=CPU, **more):
    return BroadcastGroup("127.0.0.1", port, rank, size, "weights", "gloo", device, seconds, **more)


def make_default_group():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)


def trainers_group(port, size):
    """`rendezvous` would make the same store, but listening on every address."""
    patience, listener = timedelta(seconds=30), bind("127.0.0.1", port).detach()
    store = distributed.TCPStore("127.0.0.1", port, size, True, patience, master_listen_fd=listener)
    store = distributed.PrefixStore("weights", store)
    group, _ = c10d._new_process_group_helper(size, 0, [], "gloo", store, group_name="weights", timeout=patience)
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group


def train(port, size, rounds, count=None):
    make_default_group()
    group = trainers_group(port, size)
    for seed in range(rounds):
        for _, tensor in weights(seed)[:count]:
            tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # gloo knows no float8
            distributed.broadcast(tensor.contiguous(), src=0, group=group)
    yield "sent"
    signal.pause()  # until the test kills this process


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_trainers_broadcasts_reach_two_ranks_round_after_round(port, device):
    def rank(number):
        with closing(join(port, number, 3, device=torch.device(device))) as group:
            return [contents(group.receive(SPECS)) for _ in range(2)]

    with other(train, port, 3, 2), ThreadPoolExecutor(2) as threads:
        assert list(threads.map(rank, [1, 2])) == [[contents(weights(0)), contents(weights(1))]] * 2
    assert not distributed.is_initialized()


def receive_beside_a_default_group(port):
    make_default_group()
    for _ in range(2):
        with closing(join(port)) as group:
            received = contents(group.receive(None))
        yield received, distributed.get_world_size(), len(c10d._world.pg_map)


def test_specs_are_announced_and_a_closed_group_is_made_again_on_its_port(port):
    with other(receive_beside_a_default_group, port) as node:
        for seed in range(2):
            with closing(join(port, 0)) as group:
                ours = psutil.Process().net_connections()
                assert [c.laddr.ip for c in ours if c.status == "LISTEN" and c.laddr.port == port] == ["127.0.0.1"]
                group.send(weights(seed), SPECS)
            assert node.next() == (contents(weights(seed)), 1, 1)


@pytest.fixture
def both():
    listener = bind("127.0.0.1", 0)
    port = listener.getsockname()[1]
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(join, port, 0, listener=listener)
        with closing(join(port)) as receiver, closing(first.result()) as sender:
            yield sender, receiver, thread


@pytest.mark.parametrize(("fault", "cause"), [("kill", "by peer"), ("freeze", "silent for 1 s|[Tt]imed out")])
def test_a_sender_that_dies_or_stalls_is_an_error_and_the_group_can_be_made_again(port, fault, cause):
    with other(train, port, 2, 1, 2) as trainer, closing(join(port)) as group:
        tensors = group.receive(SPECS)
        assert [next(tensors)[0] for _ in range(2)] == ["norm", "embedding"]
        getattr(trainer, fault)()
        group.seconds = 1
        with pytest.raises(RequestError, match=f"'transposed' in the group 'weights' failed: .*({cause})"):
            next(tensors)
        with pytest.raises(RequestError, match="is closed"):
            next(group.receive(SPECS))
    with other(train, port, 2, 1), closing(join(port)) as group:
        assert contents(group.receive(SPECS)) == contents(weights())


def test_a_store_that_never_answers_is_an_error():
    with bind("127.0.0.1", 0) as mute, pytest.raises(RequestError, match=r"did not meet at 127\.0\.0\.1 port"):
        join(mute.getsockname()[1], seconds=0.3)


def test_a_group_that_nobody_joined_is_made_again_on_its_port(port):
    with pytest.raises(RequestError, match="did not meet"):
        join(port, 0, seconds=0.5)
    eventually(
        lambda: not [c for c in psutil.Process().net_connections() if c.status == "LISTEN" and c.laddr.port == port]
    )
    with ThreadPoolExecutor(2) as threads:
        for group in list(threads.map(join, [port] * 2, [0, 1])):
            group.close()


def test_a_busy_port_is_named():
    with bind("127.0.0.1", 0) as taken, pytest.raises(RequestError, match="already in use"):
        join(taken.getsockname()[1], 0)


def test_a_receiver_that_stops_early_fails_the_sender_and_one_that_took_all_does_not(both):
    sender, receiver, thread = both
    for count in (len(SPECS), 1):
        sending = thread.submit(sender.send, weights(), SPECS)
        with closing(receiver.receive(None)) as tensors:
            for _ in range(count):
                next(tensors)
        assert receiver.closed == (count == 1)
    with pytest.raises(RequestError, match="by peer"):
        sending.result()


@pytest.mark.parametrize(
    ("sent", "count"), [(torch.zeros(33).bfloat16(), 33), (torch.zeros(32), 33), (torch.zeros(1).half(), 1)]
)
def test_a_broadcast_that_is_shorter_than_its_spec_is_an_error(both, sent, count):
    sender, receiver, thread = both
    thread.submit(sender.send, [("norm", sent)])
    with pytest.raises(RequestError, match=r"'norm' was shorter than torch\.float32"):
        list(receiver.receive([("norm", "float32", (count,))]))


@pytest.mark.long
@pytest.mark.parametrize("fault", ["more bytes", "fewer bytes", "kill", "freeze"])
def test_a_confined_rank_receives_and_fails_like_any_other_and_leaves_no_process(port, fault):
    large = [("large", torch.randn(2**19))]
    with other(send_each, port, [weights(), large, large[: fault.endswith("bytes")]]) as trainer:
        before = psutil.Process().children()
        group = join(port, is_confined=True)
        assert contents(group.receive(SPECS)) == contents(weights())
        assert contents(group.receive([tensor_spec(*large[0])])) == contents(large)
        if not fault.endswith("bytes"):
            getattr(trainer, fault)()
        group.seconds = 1 if fault == "freeze" else 30
        causes = {"more bytes": "more bytes come", "fewer bytes": "shorter", "kill": "by peer", "freeze": "silent|imed"}
        with pytest.raises(RequestError, match=causes[fault]):
            list(group.receive([("large", "bfloat16" if fault == "more bytes" else "float64", (2**19,))]))
        eventually(lambda: psutil.Process().children() == before)


def send_each(port, rounds):
    group = join(port, 0, seconds=90)
    for tensors in rounds:
        group.send(tensors)
    yield "sent"
    signal.pause()  # until the test kills this process


def test_tensors_that_differ_from_their_announcement_are_not_sent(both):
    sender, receiver, thread = both
    sending = thread.submit(sender.send, [("norm", torch.zeros(34))], SPECS[:1])
    with pytest.raises(RequestError, match="'norm'"):
        list(receiver.receive(None))
    with pytest.raises(RequestError, match=r"\(33,\)\) was announced, but .*\(34,\)"):
        sending.result()


@pytest.mark.parametrize(
    ("broadcasts", "cause"),
    [([torch.tensor([2**40])], "must have 1 to"), ([torch.tensor([2]), torch.tensor([*b"{}"]).byte()], "not JSON")],
)
def test_a_bad_announcement_is_refused(both, broadcasts, cause):
    sender, receiver, thread = both
    thread.submit(sender.send, [("", tensor) for tensor in broadcasts])
    with pytest.raises(RequestError, match=cause):
        next(receiver.receive(None))


@pytest.mark.parametrize(("spec", "cause"), [(("w", "Tensor", (1,)), "not a dtype"), (("w", "int8", (-1,)), "shape")])
def test_a_bad_spec_is_refused_before_any_tensor(both, spec, cause):
    with pytest.raises(RequestError, match=cause):
        next(both[1].receive([SPECS[0], spec]))


@pytest.mark.parametrize(
    ("rank", "backend", "cause"), [(1, "nccl", "needs a GPU"), (1, "mpi", "nccl or gloo"), (2, "gloo", "no rank 2")]
)
def test_what_cannot_work_is_refused(port, rank, backend, cause):
    with pytest.raises(RequestError, match=cause):
        BroadcastGroup("127.0.0.1", port, rank, 2, "weights", backend, CPU, 1)


def test_dtypes_are_named_with_or_without_torch():
    assert parse_dtype("bfloat16") is parse_dtype("torch.bfloat16") is torch.bfloat16


def send_alone_over_nccl(port):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    for _ in range(2):
        with closing(BroadcastGroup("127.0.0.1", port, 0, 1, "weights", "nccl", torch.device("cuda:0"), 60)) as group:
            group.send(weights(device="cuda:0"), SPECS)
    yield group.closed, "TORCH_NCCL_BLOCKING_WAIT" in os.environ


@pytest.mark.gpu
def test_an_nccl_group_of_one_sends_and_is_made_again(port):
    with other(send_alone_over_nccl, port) as sender:
        assert sender.next() == (True, False)


@pytest.mark.parametrize(
    ("given", "backend", "expected"), [(None, None, "0"), (None, "gloo", "0"), ("1", None, "1"), (None, "nccl", "-2")]
)
def test_cumem_is_off_unless_it_was_set_or_nccl_may_have_read_it(monkeypatch, given, backend, expected):
    monkeypatch.setattr(os, "environ", {nccl_cumem.VARIABLE: given} if given else {})
    monkeypatch.setattr(distributed, "is_initialized", lambda: bool(backend))
    monkeypatch.setattr(distributed, "get_backend_config", lambda: f"cuda:{backend}")
    nccl_cumem.set_default()
    assert os.environ == {nccl_cumem.VARIABLE: expected}


def test_ranks_on_one_host_must_agree_on_cumem(monkeypatch):
    monkeypatch.setenv(nccl_cumem.VARIABLE, "0")
    nccl_cumem.publish(store := distributed.HashStore(), 2)
    nccl_cumem.check(store, 3)
    monkeypatch.delenv(nccl_cumem.VARIABLE)
    with pytest.raises(ValueError, match="NCCL_CUMEM_ENABLE is 1 here and 0 on rank 2"):
        nccl_cumem.check(store, 3)
    monkeypatch.setattr("socket.gethostname", lambda: "another host")
    nccl_cumem.check(store, 3)
