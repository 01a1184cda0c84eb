"""Expert parallelism under CUDA graphs, in a group of one rank, as NCCL wants a card for each."""

import gc
import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch import distributed

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.expert_parallel import dispatch, layer
from kvrelay.engine.expert_parallel.agreement import StepAgreement, StepShape
from kvrelay.engine.expert_parallel.layer import find_exchange
from kvrelay.engine.layers.parallel import ParallelGroups
from kvrelay.engine.weights.save_sharded import save_sharded
from kvrelay.node.rank_group import RankGroup
from kvrelay.protocol.errors import StartupError
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import DEEPSEEK_MODELS, random_deepseek
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, random_model, save
from tests.support.paths import ROOT
from tests.support.quantized import WIDE, quantized_pair
from tests.unit.engine.kernels.helpers import LONG_ON_A_CPU

ONE_LAYER = {
    "num_hidden_layers": 1,
    "head_dim": 16,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
FEW_GRAPHS = {"max_sequences": 2, "step_tokens": 8, "kv_tokens": 64, "page_size": 4, "two_batch_tokens": 2}


@contextmanager
def one_replica(backend):
    """Every node that is started gets the process groups of a data-parallel one."""

    def groups(*_):
        group = distributed.new_group(backend=backend)
        return ParallelGroups(data=group, experts=group, agreement=StepAgreement([]))

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with patch.object(RankGroup, "new_model_groups", groups):
            yield
    finally:
        gc.unfreeze()
        gc.collect()  # NCCL waits for the graphs that use a communicator before it destroys that
        distributed.destroy_process_group()


@contextmanager
def one_replica_in_graphs():
    """On NCCL, or without a GPU in Triton's interpreter, where a copy stands in for a collective of one rank."""
    if torch.cuda.is_available():
        with one_replica("nccl"):
            yield
        return

    def copy(into, given, *_, **__):
        into.copy_(given)
        return Mock()

    with (
        one_replica("gloo"),
        as_on_a_gpu(),
        patch.multiple(dispatch, _all_gather=copy, _reduce_scatter=copy),
        patch("kvrelay.engine.model_runner.is_capturable", lambda _: True),
    ):
        yield


def shuffle_experts(rank):
    exchange = find_exchange(rank.models.model.metadata_builders)

    def launch():
        moves = [each.slots.move(np.roll(each.slots.placement, 1), exchange.groups.experts) for each in exchange.layers]
        return lambda: moves

    assert all(rank.resources.serving.executor.run_between_steps(launch).result())


def join_anothers_step(rank, rows, in_a_graph):
    with patch.object(rank.agreement, "agree", lambda own: StepShape(rows, own.graphs * in_a_graph)):
        assert rank.launch([], []).result().tokens == []


def assert_serves_after_moves_and_empty_steps(model, folder, lengths, new_tokens, **settings):
    replays, replay = Counter(), torch.cuda.CUDAGraph.replay

    def counted(graph):
        replays["all"] += 1
        replay(graph)

    harness = InProcessNodes(folder, spare_experts=1, rebalance_steps=2, **settings)
    with patch.object(torch.cuda.CUDAGraph, "replay", counted):
        for _ in range(2):
            prompts = [fresh_prompt(length) for length in lengths]
            answers = harness.generate(prompts, new_tokens)
            assert [each.tokens for each in answers] == [greedy(model, prompt, new_tokens) for prompt in prompts]
            for node in harness.nodes:
                shuffle_experts(node.rank)
                for rows, in_a_graph in (1, True), (3, False), (1100, False):
                    join_anothers_step(node.rank, rows, in_a_graph)
    assert replays["all"] >= 2 * (new_tokens - 1 + len(harness.nodes))


@pytest.mark.gpu
def test_answers_equal_transformers_on_nccl(tmp_path):
    """The halves of the long prompt go by the all-to-all, and steps of 4 tokens or more in two halves."""
    model = random_deepseek(**DEEPSEEK_MODELS["v3"])
    with one_replica("nccl"):
        settings = {"step_tokens": 1200, "two_batch_tokens": 4}
        assert_serves_after_moves_and_empty_steps(model, save(model, tmp_path), [1, 17, 32, 90, 1150], 12, **settings)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter sees that the padding holds anything
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the test on NCCL instead")
def test_the_kernels_and_the_exchange_fit_into_graphs(tmp_path):
    model = random_model("qwen3_moe", **ONE_LAYER)
    with one_replica_in_graphs():
        assert_serves_after_moves_and_empty_steps(model, save(model, tmp_path), [5], 3, **FEW_GRAPHS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=LONG_ON_A_CPU) for name in ("block-fp8", "awq", "mxfp4", "nvfp4")]
)
def test_experts_in_the_kernels_formats_answer_alike_from_other_slots(name, tmp_path):
    """On a GPU this is in bfloat16 over NCCL, where the tokens of block FP8 travel in FP8."""
    plain = save(random_model("qwen3_moe", **ONE_LAYER | WIDE | {"moe_intermediate_size": 64}), tmp_path / "plain")
    (folder, _), prompt = quantized_pair(plain, tmp_path, name), fresh_prompt(3)  # too short to be cached
    with one_replica_in_graphs():
        harness = InProcessNodes(folder, dtype="bfloat16" if torch.cuda.is_available() else "float32", **FEW_GRAPHS)
        [before] = harness.generate([prompt], 3, handed_off=False)
        shuffle_experts(harness.decode.rank)
        join_anothers_step(harness.decode.rank, 3, in_a_graph=False)
        [after] = harness.generate([prompt], 3, handed_off=False)
    assert len(before.tokens) == 3 and after.tokens == before.tokens


@pytest.mark.gpu
def test_one_rank_of_deepseek_v3_steps_at_both_sizes_of_the_benchmark():
    command = [sys.executable, "-m", "benchmarks.expert_parallel", "decode", "--layers", "2"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True, timeout=240).stdout
    assert re.findall(r"(\d+) sequences: [\d.]+ ms a step", output) == ["64", "128"]


def test_each_half_of_a_step_travels_while_the_experts_compute_the_other(tmp_path):
    events = []

    def noted(owner, name):
        original = getattr(owner, name)
        return patch.object(owner, name, lambda *arguments: (events.append(name), original(*arguments))[1])

    with one_replica("gloo"):
        harness = InProcessNodes(save(random_deepseek(**DEEPSEEK_MODELS["v3"]), tmp_path), two_batch_tokens=8)
        with (
            noted(dispatch.CollectiveDispatcher, "dispatch"),
            noted(dispatch._AllGather, "combine"),
            noted(layer._TorchLocalExperts, "compute"),
        ):
            harness.generate([fresh_prompt(8)], 2, handed_off=False)
    halves = ["dispatch", "dispatch", "compute", "combine", "compute", "combine"]
    assert events == [*halves, "dispatch", "compute", "combine"]


def test_experts_that_compute_in_chunks_give_the_same_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(layer, "EXPERT_CHUNK_ROWS", 7)
    model, prompt = random_deepseek(**DEEPSEEK_MODELS["v3"]), fresh_prompt(30)
    with one_replica("gloo"):
        [answer] = InProcessNodes(save(model, tmp_path)).generate([prompt], 5)
    assert answer.tokens == greedy(model, prompt, 5)


def test_a_save_after_a_rebalance_shares_no_file_with_an_interrupted_one_from_before(tmp_path):
    folder = save(random_deepseek(**DEEPSEEK_MODELS["v3"]), tmp_path / "model")
    with one_replica("gloo"):
        rank, files = InProcessNodes(folder).decode.rank, []
        for _ in range(2):
            saving = rank.models.weights, find_checkpoint(str(folder)), Shard(0, 2), str(tmp_path / "save"), "abc"
            files.append(set(save_sharded(*saving)))
            shuffle_experts(rank)
    assert all(files) and not files[0] & files[1]


def test_a_plug_in_dispatcher_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[kvrelay.dispatchers]\nmine = {dispatch.__name__}:CollectiveDispatcher\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(dispatch.open_dispatcher("mine", None), dispatch.CollectiveDispatcher)
    with pytest.raises(StartupError, match="no --expert-dispatcher 'deepep': choose from torch, mine"):
        dispatch.open_dispatcher("deepep", None)
