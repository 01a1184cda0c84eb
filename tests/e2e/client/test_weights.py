"""Every way by which an engine changes the weights."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from kvrelay import ControlError, Engine
from kvrelay.client import tensors
from kvrelay.net.ports import bind
from kvrelay.weight_sync.broadcast import BroadcastGroup
from kvrelay.weight_sync.ipc import serve_ipc_buffer
from tests.e2e.client.helpers import SMALL, assert_serves, interrupted_once, marked, marked_environment, params, states
from tests.support.cluster import eventually
from tests.support.models import random_model, save

BUCKET = 100_000  # bytes, which makes five of them
NORM = "model.norm.weight"


def test_buckets_are_bounded_unless_one_tensor_is_larger():
    named = [(str(index), torch.empty(size, dtype=torch.int16)) for index, size in enumerate([2, 3, 1, 9, 5, 1])]
    assert [[name for name, _ in each] for each in tensors.split_into_buckets(named, 10)] == [
        ["0", "1"],
        ["2"],
        ["3"],
        ["4"],
        ["5"],
    ]


def test_parameters_in_several_buckets_are_one_version(engine, trained):
    reply = engine.update_weights_from_tensor(trained.named_parameters(), weight_version="1", bucket_bytes=BUCKET)
    assert [(node["id"], node["weight_version"]) for node in reply["nodes"]] == [("decode-0", "1"), ("prefill-0", "1")]
    assert_serves(engine, trained, "1")
    assert engine.get_weights_by_name(NORM, 5) == pytest.approx(trained.model.norm.weight[:5].tolist())
    engine.update_weight_version("2")
    assert engine.get_weight_version() == "2"


def test_a_state_dict_may_have_tied_and_strided_tensors_and_a_wrappers_names(engine, trained):
    state = {f"_orig_mod.{name}": tensor for name, tensor in trained.state_dict().items()}
    state |= {name: tensor.T.contiguous().T for name, tensor in state.items() if "proj" in name}
    engine.update_weights_from_tensor(state, weight_version="a & b=ü")
    assert_serves(engine, trained, "a & b=ü")


def test_a_tied_head_may_come_first_but_must_equal_the_embedding(engine, reference, trained):
    state, head = trained.state_dict(), {"lm_head.weight": trained.lm_head.weight.detach()}
    for tensors_sent in (head, state | {"lm_head.weight": reference.lm_head.weight.detach()}):
        with pytest.raises(ControlError, match=r"lm_head\.weight differs from its embedding"):
            engine.update_weights_from_tensor(tensors_sent, weight_version="bad", bucket_bytes=BUCKET)
    assert_serves(engine, reference, "default")
    engine.update_weights_from_tensor(head | state, weight_version="head first", bucket_bytes=BUCKET)
    assert_serves(engine, trained, "head first")


def test_requests_wait_for_the_end_of_an_open_update(engine, trained):
    first, *rest = trained.named_parameters()
    engine.begin_weight_update(weight_version="3")
    with ThreadPoolExecutor(1) as thread:
        served = thread.submit(assert_serves, engine, trained, "3")
        engine.update_weights_from_tensor([first])
        engine.update_weights_from_tensor(rest, bucket_bytes=BUCKET)
        engine.end_weight_update()
        served.result()
    with pytest.raises(ControlError, match="no update is open"):
        engine.end_weight_update()


def test_a_bucket_that_is_refused_leaves_the_old_version(engine, reference, trained):
    state = trained.state_dict() | {NORM: torch.ones(3)}
    with pytest.raises(ControlError, match=NORM) as caught:
        engine.update_weights_from_tensor(state, weight_version="bad", bucket_bytes=BUCKET)
    results = [(node["success"], node["state"], node["weight_version"]) for node in caught.value.nodes]
    assert results == [(False, "ready", "default")] * 2
    assert_serves(engine, reference, "default")


def test_a_failure_in_the_trainer_abandons_the_update(engine, reference, trained):
    state = trained.state_dict() | {NORM: trained.model.norm.weight.to_sparse()}
    with pytest.raises(RuntimeError, match=r"(?i)sparse"):
        engine.update_weights_from_tensor(state, weight_version="half", bucket_bytes=BUCKET)
    assert states(engine) == {"ready"}
    assert_serves(engine, reference, "default")


def test_an_update_that_is_interrupted_before_it_has_begun_holds_nothing_up(engine, reference, trained):
    engine.slow_down(0.02)
    next(stream := engine.generate("a", params(2000), stream=True))  # the update waits for this
    with interrupted_once(lambda: "updating" in states(engine)):
        engine.update_weights_from_tensor(trained.named_parameters(), bucket_bytes=BUCKET)
    stream.close()
    eventually(lambda: states(engine) == {"ready"})
    engine.slow_down(None)
    assert_serves(engine, reference, "default")


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ([], {}, "no tensors"),
        ([torch.ones(2)], {}, "pairs of a name and a tensor"),
        ([(NORM, torch.ones(64))] * 2, {}, "given twice"),
        ({NORM: torch.ones(64, device="meta")}, {}, "meta device"),
        ({NORM: torch.ones(64)}, {"version": "1"}, "no option `version`"),
        ({NORM: torch.ones(64)}, {"flush_cache": False}, "`flush_cache` is not supported"),
        ({NORM: torch.ones(64)}, {"load_format": "flattened_bucket"}, "`load_format` is not supported"),
    ],
)
def test_bad_tensors_and_options_are_refused_by_name(engine, given, options, cause):
    with pytest.raises(ControlError, match=cause):
        engine.update_weights_from_tensor(given, **options)


def test_weights_come_from_disk(engine, trained, tmp_path):
    with pytest.raises(ControlError) as caught:
        engine.update_weights_from_disk(tmp_path)
    assert [(node["success"], node["weight_version"]) for node in caught.value.nodes] == [(False, "default")] * 2
    engine.update_weights_from_disk(save(trained, tmp_path), weight_version="disk", rolling=True)
    assert_serves(engine, trained, "disk")


def test_weights_come_from_a_group_in_which_the_caller_broadcasts(engine, trained):
    state, listener = trained.state_dict(), bind("127.0.0.1", 0)
    address = listener.getsockname()
    with ThreadPoolExecutor(1) as thread:
        joining = thread.submit(engine.init_weights_update_group, *address, 1, 3, "theirs", "gloo")
        group = BroadcastGroup(*address, 0, 3, "theirs", "gloo", torch.device("cpu"), 60, listener)
        joining.result()
        outline = state.keys(), [each.dtype for each in state.values()], [each.shape for each in state.values()]
        taking = thread.submit(engine.update_weights_from_distributed, *outline, "theirs", weight_version="sent")
        group.send(state.items())
        taking.result()
    engine.destroy_weights_update_group("theirs")
    group.close()
    assert_serves(engine, trained, "sent")


def test_weights_come_from_a_group_that_the_engine_leads(engine, reference, trained):
    with pytest.raises(ControlError, match="leads no group"):
        engine.broadcast_weights(trained.named_parameters())
    engine.lead_weights_update_group(backend="gloo")
    for version, model in (("1", reference), ("2", trained)):
        engine.broadcast_weights(model.named_parameters(), weight_version=version)
        assert_serves(engine, model, version)
    with pytest.raises(ControlError, match=NORM):
        engine.broadcast_weights({NORM: torch.ones(3)})
    with pytest.raises(ControlError, match="`lead_weights_update_group` again"):
        engine.broadcast_weights(reference.named_parameters())
    engine.destroy_weights_update_group()
    assert_serves(engine, trained, "2")


def test_weights_come_by_ipc_from_the_engine_or_from_another_sender(engine, reference, trained):
    engine.update_weights_from_ipc(trained.state_dict(), weight_version="ours")
    assert_serves(engine, trained, "ours")
    with serve_ipc_buffer(reference.named_parameters(), ["decode-0/0", "prefill-0/0"]) as handles:
        engine.update_weights_from_ipc(handles, weight_version="theirs")
    assert_serves(engine, reference, "theirs")


def test_nothing_is_offered_by_ipc_if_a_tensor_is_not_finite(engine, trained):
    with pytest.raises(ControlError, match=f"{NORM} has a value that is not finite") as caught:
        engine.update_weights_from_ipc(trained.state_dict() | {NORM: torch.full([64], torch.nan)})
    assert not caught.value.nodes


def run_trainer(folder, *arguments):
    """Returns what each of its two ranks has reported."""
    environment = marked_environment()
    command = [sys.executable, Path(__file__).with_name("trainer.py"), folder, *arguments]
    ranks = [subprocess.Popen(command, env=environment | {"RANK": str(rank)}) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    eventually(lambda: not marked(environment))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_send_sharded_weights_and_both_see_failures(engine, trained, tmp_path):
    first, second = run_trainer(save(trained, tmp_path), engine.url)
    assert first["versions"] == second["versions"] == ["broadcast", "ipc", "tensor"]
    assert first["refused"] == second["refused"] == [False, False]
    assert_serves(engine, trained, "tensor")


@pytest.mark.long
def test_only_rank_0_starts_a_cluster(tmp_path):
    first, second = run_trainer(save(random_model(), tmp_path))
    assert first["url"] == second["url"]
    assert (first["children"], second["children"]) == (1, 0)


@pytest.mark.long
def test_nodes_of_several_ranks_take_weights_by_every_way(tiny, reference):
    with Engine(model=tiny, decode_tp=2, tp_backend="gloo", **SMALL) as engine:
        engine.lead_weights_update_group(backend="gloo")
        ways = engine.update_weights_from_tensor, engine.update_weights_from_ipc, engine.broadcast_weights
        for seed, update in enumerate(ways, 1):
            model = random_model(seed=seed, tie_word_embeddings=True)
            update(model.named_parameters(), weight_version=str(seed))
            assert_serves(engine, model, str(seed))


@pytest.mark.gpu
def test_weights_on_a_gpu_are_taken(engine, reference, trained):
    for model, update in ((trained, engine.update_weights_from_ipc), (reference, engine.update_weights_from_tensor)):
        update(deepcopy(model).cuda().named_parameters(), weight_version=update.__name__)
        assert_serves(engine, model, update.__name__)
