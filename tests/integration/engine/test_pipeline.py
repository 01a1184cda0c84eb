"""Nodes with pipeline stages give the answers of `transformers`, with every family and feature."""

import random
from functools import partial
from threading import Barrier, RLock
from unittest.mock import patch

import pytest
import torch

from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.engine.executor import GpuExecutor
from kvrelay.engine.model_forward import ModelForward
from kvrelay.engine.model_runner import ModelRunner
from kvrelay.protocol.errors import StartupError
from tests.support import families, weight_pairs
from tests.support.adapters import digests, model_with_adapters, submit
from tests.support.checked_nodes import CheckedNodes, storm
from tests.support.deepseek_relatives import random_relative
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import fresh_prompt, greedy, random_model, save
from tests.support.staged_nodes import with_stages

WHOLE_ONLY = "gemma4-e2b", "vision", "audio", *weight_pairs.GENERIC
MODELS = {name: partial(make, None) for name, make in weight_pairs.FAMILIES.items() if name not in WHOLE_ONLY} | {
    "glm-5": partial(
        random_relative, "glm_moe_dsa", index_topk=8, num_hidden_layers=3, indexer_types=["full", "shared", "full"]
    ),
    "gemma4-26b": partial(families.random_gemma4, **families.GEMMA4_MODELS["26b"]),
    "gemma4-31b": partial(families.random_gemma4, **families.GEMMA4_MODELS["31b"]),
    "gpt-oss": families.random_gpt_oss,
    "ministral3": partial(random_relative, "ministral3"),
}


def cases(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.long] * (name not in quick)) for name in names]


@pytest.mark.parametrize("name", cases(MODELS, "gpt-oss"))
def test_a_family_equals_transformers(name, tmp_path):
    with with_stages(prefill=2, decode=2):
        assert_equals_transformers(model := MODELS[name](), save(model, tmp_path))


@pytest.mark.parametrize("stages", cases([(5, 1), (1, 5), (2, 3), (7, 4)], (5, 1)), ids=str)
def test_a_hand_off_works_between_any_stages_also_where_they_cut_bands(stages, tmp_path):
    model = random_model(num_hidden_layers=12, initializer_range=0.15)
    with with_stages(*stages):
        harness = assert_equals_transformers(model, save(model, tmp_path))
    last, *earlier = (
        rank.models.weights for rank in (harness.nodes[stages[0] == 1].rank, *harness.nodes[stages[0] == 1].rank.others)
    )
    for name in last.shapes.keys() - {"model.norm.weight"}:
        assert sum(bool(each.pieces(name)) for each in (last, *earlier)) == 1, name


def test_all_stages_compute_chunks_of_one_prompt_at_the_same_time(tmp_path):
    model, prompt = random_model(num_hidden_layers=3), fresh_prompt(100)
    with with_stages(prefill=3, decode=1):
        harness = InProcessNodes(save(model, tmp_path), step_tokens=20)
        together, met = Barrier(3, timeout=60), []
        for chunk, rank in enumerate((harness.prefill.rank, *harness.prefill.rank.others)):

            def forward(tokens, batch, *rest, start=20 * chunk, original=rank.models.model.forward):
                if batch.positions[0] == start:
                    met.append(together.wait())
                return original(tokens, batch, *rest)

            rank.models.model.forward = forward
        [answer] = harness.generate([prompt], 3)
    assert (answer.tokens, len(met)) == (greedy(model, prompt, 3), 3)


@pytest.mark.parametrize("name", cases(["llama", "gpt-oss", "qwen3.5-moe", "deepseek-v4"]))
def test_forks_logprobs_drafts_preemption_and_host_memory_change_no_answer(name, tmp_path):
    folder = save(model := MODELS[name](), tmp_path)
    small = {"kv_tokens": 192, "page_size": 4, "step_tokens": 16, "reserved_decode_tokens": 0}
    with with_stages(prefill=2, decode=2):
        storm(CheckedNodes(model, folder, host_cache_ratio=4, draft_model=str(folder), **small), random.Random(1))


def test_no_stage_waits_for_the_draft_tokens_of_a_lookup(tmp_path):
    model, prompt = random_model(tie_word_embeddings=True, initializer_range=0.05), fresh_prompt(9)  # it repeats itself
    with with_stages(prefill=1, decode=2), patch("tests.support.staged_nodes._QueueLinks.broadcast_from_last") as waits:
        [answer] = InProcessNodes(save(model, tmp_path), draft_lookup=True).generate([prompt], 20)
    assert (answer.tokens, answer.spec_stats.accepted > 0, waits.call_count) == (greedy(model, prompt, 20), True, 0)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
@pytest.mark.skipif(
    torch.cuda.is_available(), reason="a GPU's stages are processes, as two threads cannot capture at once"
)
def test_stages_replay_recorded_graphs_of_the_kernels(tmp_path):
    model, prompt, interpreter = random_model(), fresh_prompt(21), RLock()

    def one_at_a_time(owner, method):
        def locked(*arguments, original=getattr(owner, method)):  # noqa: B008
            with interpreter:
                return original(*arguments)

        return patch.object(owner, method, locked)

    with (
        as_on_a_gpu(),
        one_at_a_time(GpuExecutor, "_prepare"),
        one_at_a_time(ModelForward, "run"),
        one_at_a_time(ModelRunner, "run_inter_step_ops"),
        with_stages(prefill=1, decode=2),
    ):
        harness = InProcessNodes(save(model, tmp_path), max_sequences=1, step_tokens=16, kv_tokens=64)
        [answer] = harness.generate([prompt], 3, handed_off=False)
    assert answer.tokens == greedy(model, prompt, 3)


@pytest.mark.long
def test_an_adapter_and_the_base_model_share_steps(tmp_path):
    world, prompt = model_with_adapters(tmp_path), fresh_prompt(50)
    with with_stages(prefill=2, decode=2):
        harness = InProcessNodes(world.folder, lora=world.flags)
        answers = {name: submit(harness, prompt, digest) for name, digest in digests(harness).items()}
        harness.run()
    assert {name: each.tokens for name, each in answers.items()} == {
        name: greedy(model, prompt, 12) for name, model in world.models.items()
    }


@pytest.mark.long
def test_stages_with_fp8_weights_and_kv_pair_with_a_whole_node_and_answer_like_it(tmp_path):
    folder, prompts = save(MODELS["qwen3-moe"](), tmp_path), [fresh_prompt(length) for length in (9, 70)]
    flags = {"quantization": "fp8", "kv_dtype": "fp8"}
    with with_stages(prefill=2, decode=1):
        harness = InProcessNodes(folder, **flags)
        staged, whole = (node.rank for node in harness.nodes)
        assert (staged.fingerprint, staged.reconciler.kv_digest) == (whole.fingerprint, whole.reconciler.kv_digest)
        answers = harness.generate(prompts, 12)
    assert answers == InProcessNodes(folder, **flags).generate(prompts, 12)
    assert staged.models.weights.required == whole.models.weights.required


@pytest.mark.parametrize(
    ("name", "stages", "cause"),
    [
        ("llama", 3, "--pp 3 does not work with llama: it has only 2 layers"),
        ("gpt2", 2, "the Transformers backend runs a model whole"),
        ("gemma4-e2b", 2, "read the KV of earlier ones"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused_by_name(name, stages, cause, tmp_path):
    config = read_config(save(weight_pairs.FAMILIES[name](None), tmp_path))
    with pytest.raises(StartupError, match=cause):
        ParallelConfig(pp=stages).rank_config(config)
