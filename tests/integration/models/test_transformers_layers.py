"""kvrelay's layers inside the model code of `transformers`: fusion, tensor parallelism, quantization and adapters."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier, Lock
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Olmo2Config

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import find_and_validate, find_checkpoint
from kvrelay.engine.kv_memory import KvMemory
from kvrelay.engine.layers.parallel import ParallelGroups, TensorParallelGroup
from kvrelay.engine.model_runner import load_models
from kvrelay.engine.sizing import choose_precision, choose_sizes
from kvrelay.engine.transformers_backend import modeling
from kvrelay.engine.transformers_backend.rewrite import Rewriter
from kvrelay.engine.weights.save_sharded import save_sharded
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings
from tests.support.adapters import digests, random_adapter, submit
from tests.support.engine import (
    SEQUENCES,
    STEPS,
    assert_logits_equal,
    errors,
    executor_for,
    greedy_span,
    load,
    logits_by_step,
    record_logits,
    reference_logits,
)
from tests.support.families import random_generic
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import VOCAB, change_config, fresh_prompt, greedy, save
from tests.support.quantized import FORMATS, WIDE, change_tensors, quantized_pair
from tests.support.weight_pairs import LoadedEngine, assembled

LONG = pytest.mark.long


class Exchange:
    """Stands in for a process group whose ranks are threads."""

    def __init__(self, ranks):
        self.barrier, self._given = Barrier(ranks, timeout=60), [None] * ranks

    def all_gather(self, rank, x):
        self._given[rank] = x.clone()
        self.barrier.wait()
        given = list(self._given)
        self.barrier.wait()
        return given


@dataclass(frozen=True)
class ThreadGroup(TensorParallelGroup):
    def all_reduce(self, x):
        return x.copy_(sum(self.group.all_gather(self.shard.rank, x)))

    def gather_logits(self, part, size):
        return torch.cat(self.group.all_gather(self.shard.rank, part), dim=1)


def on_ranks(folder, ranks, **flags):
    """Loads the model on threads, and runs `STEPS`. Returns the logits, and each rank's weights."""
    settings = NodeSettings(model=str(folder), device="cpu", kv_tokens=1024, max_sequences=4, **flags)
    (checkpoint, _), exchange, lock = find_and_validate(settings), Exchange(ranks), Lock()

    def one_at_a_time(*arguments, build=modeling.empty_module):
        """`transformers` changes global state while it builds a model."""
        with lock:
            return build(*arguments)

    def run(shard):
        sizes = choose_sizes(settings, checkpoint.config, ParallelConfig(tp=shard.tp_size, rank=shard.rank))
        models = load_models(checkpoint, None, sizes, ParallelGroups(ThreadGroup(shard, exchange)))
        memory = KvMemory.allocate(checkpoint.config, shard, sizes, lambda size, _: torch.zeros(size).byte())
        seen, logits = record_logits(models.model, sizes), []
        executor, pages = executor_for(models.model, memory, sizes), np.arange(32, dtype=np.int32).reshape(2, -1)
        for step in STEPS:
            executor.launch([greedy_span(sizes, SEQUENCES[n], *span, pages[n]) for n, *span in step]).result()
            logits.append(seen[: len(step)].clone())
        return torch.cat(logits), models.weights

    with (
        patch.object(modeling, "empty_module", one_at_a_time),
        patch("kvrelay.engine.models.generic.empty_module", one_at_a_time),
        ThreadPoolExecutor(ranks) as pool,
    ):
        logits, weights = zip(*pool.map(run, [Shard(rank, ranks) for rank in range(ranks)]), strict=True)
    assert all(each.equal(logits[0]) for each in logits)
    return logits[0], weights


def assert_equal_on_ranks(model, folder, ranks):
    logits, weights = on_ranks(folder, ranks)
    torch.testing.assert_close(logits, reference_logits(model, SEQUENCES, STEPS), atol=3e-4, rtol=0)
    return weights


def plan_of(folder):
    """The plan with which the model is loaded."""
    with patch("kvrelay.engine.models.generic.Rewriter", wraps=Rewriter) as rewriter:
        load(folder)
    return rewriter.call_args.args[1]


@pytest.mark.parametrize(
    ("family", "options", "counts"),
    [
        ("smollm3", {}, (2, 2, 5)),
        ("gemma", {}, (2, 2, 5)),  # its norms multiply by 1 + weight
        ("exaone4", {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}, (2, 2, 9)),
        ("cohere", {}, (0, 2, 0)),  # it rotates neighbours, and its norms subtract the mean
        ("olmo", {"clip_qkv": 50.0}, (0, 2, 0)),  # a limit that ordinary values would not reveal
        ("smollm3", {"hidden_act": "gelu"}, (2, 0, 5)),  # the exact GELU, where the kernels have its approximation
    ],
)
def test_a_module_is_replaced_only_if_it_computes_what_the_kernels_do(family, options, counts, tmp_path):
    model = random_generic(family, **options)
    plan = plan_of(save(model, tmp_path))
    assert (len(plan.attention_blocks), len(plan.mlps), len(plan.norms)) == counts
    assert plan.attention_blocks or [len(group) for group in plan.groups] == [3, 1] * 2
    assert_logits_equal(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("starcoder2", 4),  # biases, and more ranks than KV heads
        ("olmoe", 2),  # experts, and a norm across all heads
        ("granite_swa", 2),  # sinks
        *(pytest.param(each, 2, marks=LONG) for each in ("phi3", "gpt_neox", "opt", "minicpm3", "qwen2_moe", "laguna")),
        *(pytest.param(each, 4, marks=LONG) for each in ("cohere2", "olmo2", "gpt_bigcode")),
    ],
)
def test_ranks_equal_transformers_and_hold_only_their_part(family, ranks, tmp_path):
    model = random_generic(family)
    all_ranks = assert_equal_on_ranks(model, save(model, tmp_path), ranks)
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert assembled(all_ranks, name).equal(tensor), name
    held = [sum(piece.numel() for _, piece in all_ranks[0].pieces(name)) for name in all_ranks[0].schemes]
    assert 0 < sum(held) <= sum(np.prod(all_ranks[0].shapes[name]) for name in all_ranks[0].schemes) / 2


def test_a_tensor_parallel_plan_that_gives_other_outputs_is_not_followed(tmp_path, caplog):
    """OLMo 2 normalizes all heads together, so a rank cannot do with its own."""
    model, plan = random_generic("olmo2"), Olmo2Config.base_model_tp_plan
    with patch.dict(plan, {f"layers.*.self_attn.{x}_proj": "colwise" for x in "qkv"}), caplog.at_level("INFO"):
        assert_equal_on_ranks(model, save(model, tmp_path), 2)
    assert "olmo2 is tried with fewer fused layers" in caplog.text


def test_the_self_check_sees_a_missing_all_reduce_under_quantization(tmp_path):
    save(random_generic("olmoe"), tmp_path)
    with patch.object(ThreadGroup, "all_reduce", lambda _, x: x), pytest.raises(StartupError, match="% off"):
        on_ranks(tmp_path, 2, quantization="fp8")


@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x in ("awq", "block-fp8") else LONG) for x in FORMATS])
def test_a_quantized_checkpoint_equals_its_twin_also_when_saved_by_two_ranks(name, tmp_path):
    plain = save(random_generic("olmoe", **WIDE), tmp_path / "plain")
    quantized, twin = quantized_pair(plain, tmp_path, name)
    model = AutoModelForCausalLM.from_pretrained(twin)
    for rank, weights in enumerate(assert_equal_on_ranks(model, quantized, 2)):
        assert len(set(weights.schemes.values())) == 1 and None not in weights.schemes.values()
        save_sharded(weights, find_checkpoint(str(quantized)), Shard(rank, 2), str(tmp_path / "save"), "abc")
    LoadedEngine(tmp_path / "save", device="cpu").assert_answers_as(model)


def test_fp8_at_load_computes_as_the_built_in_family_does(tmp_path):
    """With RoPE in every layer, SmolLM3 is Llama."""
    save(random_generic("smollm3"), tmp_path)
    plain, ours = (logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, quantization=x) for x in ("none", "fp8"))
    change_config(tmp_path, model_type="llama")
    built_in = logits_by_step(tmp_path, "float32", SEQUENCES, STEPS, quantization="fp8")
    assert errors(ours, built_in).median() < 0.2 * errors(ours, plain).median()


def test_the_memory_of_sharded_and_quantized_experts_is_counted(tmp_path):
    model, gpu = random_generic("olmoe"), torch.device("cuda")
    config = read_config(save(model, tmp_path)).sharded(Shard(0, 2))
    settings = NodeSettings(quantization="fp8", dtype="bfloat16")
    projections = sum(each.numel() for name, each in model.named_parameters() if "_proj" in name)
    expected = projections // 2 + 2 * (model.num_parameters() - projections)
    assert choose_precision(settings, config, torch.device("cpu")).weight_bytes(config, gpu) == expected


@pytest.mark.parametrize("family", ["smollm3", "phi3", pytest.param("gpt_neox", marks=LONG)])
def test_an_adapter_equals_peft(family, tmp_path):
    model, prompt = random_generic(family), fresh_prompt(50)
    adapted = random_adapter(model, tmp_path / "adapter", target_modules="all-linear")
    harness = InProcessNodes(save(model, tmp_path / "model"), lora=[f"it={tmp_path / 'adapter'}"])
    answers = [submit(harness, prompt, digest, 6) for digest in digests(harness).values()]
    harness.run()
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 6), greedy(adapted, prompt, 6)]
    assert answers[0].tokens != answers[1].tokens


def random_wrapper(family, text):
    vision = {"model_type": "siglip_vision_model", "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 8}
    text_config = random_generic(text).config.to_dict()
    config = AutoConfig.for_model(family, text_config=text_config, vision_config=vision, image_token_index=VOCAB)
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize(("family", "text"), [("aya_vision", "cohere2"), pytest.param("llava", "olmoe", marks=LONG)])
def test_the_text_model_of_a_wrapper_has_the_wrappers_head_and_no_tower(family, text, tmp_path):
    """Aya Vision does not scale its logits, though its text model alone would."""
    model = random_wrapper(family, text)
    model.save_pretrained(tmp_path)
    assert_equals_transformers(model, tmp_path)
    ours = LoadedEngine(tmp_path)
    assert not [name for name in ours.weights.shapes if "vision" in name or "projector" in name]
    for tensor in model.state_dict().values():
        tensor += 0.05 * torch.randn_like(tensor)
    ours.write(model.state_dict())
    ours.assert_answers_as(model)


def test_weights_under_their_names_in_memory_are_converted(tmp_path):
    model = random_generic("phimoe", num_local_experts=4)
    assert_logits_equal(model, save(model, tmp_path, save_original_format=False))


def test_random_weights_can_be_loaded_again(tmp_path):
    model = random_generic("olmoe")
    ours = LoadedEngine(save(model, tmp_path), load_format="dummy")
    before = ours.logits()
    ours.write(model.state_dict())
    ours.assert_answers_as(model)
    ours.weights.load_checkpoint(find_checkpoint(str(tmp_path), weights=False))
    assert ours.logits().equal(before)


def test_a_saved_head_that_is_not_the_tied_embedding_is_used(tmp_path):
    change_tensors(save(random_generic("gpt2"), tmp_path), {"lm_head.weight": torch.randn(VOCAB, 64) / 4})
    assert_logits_equal(AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"), tmp_path)
