"""Updates by IPC between real processes, from our sender and from one that speaks as checkpoint-engine does."""

import gc
import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import torch
import zmq
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from kvrelay.protocol.errors import RequestError
from kvrelay.weight_sync.ipc import receive_by_ipc, serve_ipc_buffer
from kvrelay.weight_sync.shared_memory import HostBlock, tensor_at
from tests.integration.weight_sync.peer_process import contents, other, weights
from tests.support.cluster import eventually

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def take(handles, name, device="cpu"):
    yield contents(receive_by_ipc(handles, torch.device(device), name, 60))


def take_one(handles, name):
    tensors = receive_by_ipc(handles, CPU, name, 60)
    yield next(tensors)[0]
    signal.pause()  # until the test kills this process


def offer(names):
    with serve_ipc_buffer(weights(), names, buffer_bytes=1024) as handles:
        yield handles
        signal.pause()  # until the test kills this process


def failure_of(handles):
    try:
        list(receive_by_ipc(handles, CPU, "a", 30))
    except RequestError as error:
        return str(error)


def memfds():
    descriptors = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return sum("memfd:kvrelay" in text for text in [*descriptors, *Path("/proc/self/maps").read_text().splitlines()])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("cpu", "cpu"), *(pytest.param(ours, "cuda:0", marks=pytest.mark.gpu) for ours in ("cuda:0", "cpu"))],
)
def test_two_processes_get_every_tensor_through_a_buffer_that_is_reused_and_grows(ours, theirs):
    sent, before = [each for seed in range(4) for each in weights(seed, ours)], memfds()
    with (
        serve_ipc_buffer(iter(sent), ["decode-0/0", "prefill-0/0"], buffer_bytes=1024) as handles,
        other(take, handles, "decode-0/0", theirs) as first,
        other(take, handles, "prefill-0/0", theirs) as second,
    ):
        assert first.next() == second.next() == contents(sent)
    assert memfds() <= before


def test_a_tensor_is_emptied_once_the_next_is_asked_for_and_nothing_stays_mapped():
    gc.collect()
    before = memfds()
    with other(offer, ["a"]) as sender:
        tensors = receive_by_ipc(sender.next(), CPU, "a", 30)
        first = next(tensors)[1]
        assert first.numel() and memfds() > before
        rest = [next(tensors)]
        assert not first.numel()
        rest += tensors
        assert len(rest) == len(weights()) - 1 and memfds() == before


def test_a_receiver_that_stops_fails_the_sender_and_through_it_the_others():
    with (
        pytest.raises(RequestError, match="a failed: it stopped"),
        serve_ipc_buffer(weights(), ["a", "b", "c"]) as handles,
    ):
        tensors = [receive_by_ipc(handles, CPU, name, 30) for name in handles]
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(next, tensors))
        tensors[0].close()
        for each in tensors[1:]:
            with pytest.raises(RequestError, match="gave up: a failed"):
                list(each)


def test_a_receiver_that_dies_fails_the_sender():
    with (
        pytest.raises(RequestError, match="a has gone"),
        serve_ipc_buffer(weights(), ["a"]) as handles,
        other(take_one, handles, "a") as receiver,
    ):
        assert receiver.next() == "norm"


def test_a_failure_of_the_trainers_own_reaches_both_ends():
    def failing():
        yield from weights()
        raise ZeroDivisionError("no more")

    with pytest.raises(ZeroDivisionError), serve_ipc_buffer(failing(), ["a"]) as handles:
        told = failure_of(handles)
    assert told == "the sender gave up: no more"


def test_a_receiver_that_never_comes_is_named_to_both_ends():
    with (
        pytest.raises(RequestError, match="had not taken"),
        serve_ipc_buffer(weights(), ["a", "b"], seconds=1) as handles,
    ):
        told = failure_of(handles)
    assert told.endswith("b had not taken the weights after 1 s")


@pytest.mark.parametrize(("fault", "seconds", "cause"), [("kill", 30, "has gone"), ("freeze", 1, "silent for 1 s")])
def test_a_sender_that_dies_or_stalls_is_an_error(fault, seconds, cause):
    with other(offer, ["a"]) as sender:
        tensors = receive_by_ipc(sender.next(), CPU, "a", seconds)
        next(tensors)
        getattr(sender, fault)()
        with pytest.raises(RequestError, match=cause):
            list(tensors)


def test_two_processes_cannot_share_an_address():
    with (
        serve_ipc_buffer(weights(), ["cpu"]) as handles,
        closing(receive_by_ipc(handles, CPU, "decode-0/0", 30)) as tensors,
    ):
        next(tensors)
        with other(take, handles, "prefill-0/0") as second, pytest.raises(RequestError, match="an address each"):
            second.next()
        assert len(list(tensors)) == len(weights()) - 1


@pytest.mark.parametrize(
    ("handles", "cause"),
    [
        ({"b": "ipc://@b"}, "no address for 'a'"),
        ({"a": "inproc://a"}, "takes ipc://"),
        ({"a": "tcp://127.0.0.1:0;127.0.0.1:0"}, "takes ipc://"),
        ({"a": f"ipc://@kvrelay-nobody-{os.getpid()}"}, "no sender answers"),
    ],
    ids=["missing", "inproc", "with a source", "silent"],
)
def test_a_bad_address_is_refused(handles, cause):
    with pytest.raises(RequestError, match=cause):
        next(receive_by_ipc(handles, CPU, "a", 0.2))


def converse(address, messages):
    """Like checkpoint-engine: REQ, pickles of torch's own types, and an exception once an answer is an error."""
    with zmq.Context() as context, context.socket(zmq.REQ) as line:
        line.rcvtimeo = line.sndtimeo = 60_000
        line.linger = 1000
        line.bind(address)
        for message in messages:
            line.send_pyobj(message)
            if error := line.recv():
                line.send_pyobj(RuntimeError("a worker failed"))
                return error.decode()
    return None


def entry(name="w", dtype=torch.float32, shape=(2,), offset=0):
    return {"name": name, "dtype": dtype, "shape": torch.Size(shape), "offset": offset}


def halves(memory, seeds):
    for seed in seeds:
        entries, offset = [], seed % 2 * len(memory) // 2
        for name, tensor in weights(seed):
            memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            entries.append(entry(name, tensor.dtype, tensor.shape, offset))
            offset += -(-tensor.nbytes // 256) * 256
        memory[:1].cpu()  # waits for a GPU
        yield entries


@pytest.fixture
def address():
    return f"ipc://@kvrelay-test-{secrets.token_hex(8)}"


@pytest.fixture
def block():
    made = HostBlock(2**20)
    yield made
    made.free()


@pytest.mark.parametrize("endings", [1, 2])
def test_checkpoint_engines_exchange_is_followed_to_either_of_its_ends(address, block, endings):
    def messages():
        yield msgspec.to_builtins(block.handle)
        yield from halves(block.memory, range(3))
        yield from [None] * endings

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(converse, address, messages())
        assert contents(receive_by_ipc({"cpu": address}, CPU, "a", 30)) == contents(
            weights(0) + weights(1) + weights(2)
        )
        assert sending.result() is None


def reduced(handle=b"\2c" + bytes(64), dtype=torch.uint8, counter=0):
    storage = (torch.storage.TypedStorage, dtype, 0, handle, 64, 0)
    return rebuild_cuda_tensor, (
        torch.Tensor,
        torch.Size([64]),
        (1,),
        0,
        *storage,
        False,
        b"/torch_1_2_0",
        counter,
        b"",
        True,
    )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ([entry(offset=2**20 - 4)], "'w' lies outside"),
        ([entry(offset=-8)], "'w' lies outside"),
        ([entry(offset=2)], "not aligned"),
        ([entry(shape=(-1, -2))], "shape that no weight"),
        ([entry(dtype=os.getpid)], "not a dtype"),
        ([{"name": "w"}], "missing required field"),
        ({"size": 2**20 + 1}, "does not have 1048577 bytes"),
        ({"name": "another"}, "no longer has another"),
        (reduced(), "on a GPU, and this rank is on cpu"),
        (reduced(b"\2e" + bytes(64)), "expandable_segments"),
        (reduced(dtype=torch.int8), "of uint8"),
        (reduced(counter=10_000), "reference count"),
    ],
)
def test_a_bad_message_is_refused_to_both_ends(address, block, message, cause):
    handle = msgspec.to_builtins(block.handle)
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(converse, address, [handle, handle | message if isinstance(message, dict) else message])
        with pytest.raises(RequestError, match=cause) as caught:
            next(receive_by_ipc({"a": address}, CPU, "a", 30))
        assert sending.result() == str(caught.value)


@pytest.mark.parametrize("device", DEVICES)
def test_memory_that_torch_does_not_own_is_seen_in_place(device):
    owner = torch.zeros(64, dtype=torch.uint8, device=device)
    tensor_at(owner.data_ptr() + 16, 32, owner.device).view(torch.int32)[1:].fill_(-1)
    assert owner.nonzero().flatten().tolist() == list(range(20, 48))


def send_as_checkpoint_engine(address):
    _before, memory = (torch.empty(2**19, dtype=torch.uint8, device="cuda:0") for _ in range(2))  # in one allocation
    held = torch.cuda.memory_allocated()
    error = converse(
        address, (m for part in ([reduce_tensor(memory)], halves(memory, range(3)), [None] * 2) for m in part)
    )
    del memory
    gc.collect()
    torch.cuda.ipc_collect()
    yield error, held - torch.cuda.memory_allocated()


@pytest.mark.gpu
def test_torchs_own_handle_is_mapped_and_its_owner_can_free_it_afterwards(address):
    handles = {f"GPU-{torch.cuda.get_device_properties(0).uuid}": address}
    with other(send_as_checkpoint_engine, address) as sender:
        eventually(lambda: address.removeprefix("ipc://") in Path("/proc/net/unix").read_text())
        received = contents(receive_by_ipc(handles, torch.device("cuda:0"), "a", 60))
        assert received == contents(weights(0) + weights(1) + weights(2))
        assert sender.next() == (None, 2**19)
