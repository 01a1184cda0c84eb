"""DeepSeek-V2 and V3, against `transformers`."""

import json
from functools import partial

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvrelay.bench.shapes import SHAPES
from kvrelay.checkpoint.families import read_fields
from kvrelay.engine.kernels.mla import backend, decode
from kvrelay.engine.layers.mla import TorchMLA
from kvrelay.engine.layers.rope import apply_rope
from tests.support.engine import (
    SEQUENCES,
    assert_logits_equal,
    errors,
    load,
    logits_by_step,
    reference_logits,
    steps_of_every_kind,
)
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import (
    DEEPSEEK_DENSE,
    DEEPSEEK_MODELS,
    DEEPSEEK_PAGE_BYTES,
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    random_deepseek,
)
from tests.support.fp8 import FP8, FP8_FORMATS, assert_rounds_like, rounded, save_in_fp8
from tests.support.in_process_nodes import InProcessNodes, assert_equals_transformers
from tests.support.models import fresh_prompt, greedy, random_model, save


@pytest.mark.parametrize("options", DEEPSEEK_MODELS.values(), ids=DEEPSEEK_MODELS)
def test_float32_logits_equal_transformers(options, tmp_path):
    model = random_deepseek(**options)
    model.save_pretrained(tmp_path)
    assert_logits_equal(model, tmp_path)


def test_logits_equal_transformers_if_the_backend_projects_the_queries(tmp_path, monkeypatch):
    """As a kernel does on Hopper."""
    projected = []

    def attend(backend, weight, x, positions, *others):
        shape = backend.shape
        queries = (x @ weight.T).unflatten(1, (shape.heads, -1))
        apply_rope(queries[:, :, shape.nope_dim :], backend.cos_sin_cache[positions], shape.interleaved)
        projected.append(queries)
        return backend.attend(queries, *others)

    monkeypatch.setattr(TorchMLA, "fused_attend", lambda self, up, _: partial(attend, self, up.weights.slots[0].get()))
    model = random_deepseek(**DEEPSEEK_V3)
    model.save_pretrained(tmp_path)
    assert_logits_equal(model, tmp_path)
    assert projected


@pytest.mark.parametrize("name", ["v2-lite", "v3"])
def test_answers_equal_transformers_across_a_hand_off(name, tmp_path):
    model = random_deepseek(**DEEPSEEK_MODELS[name])
    assert_equals_transformers(model, save(model, tmp_path))


def test_the_kernels_give_the_same_logits(tmp_path, monkeypatch):
    """On a CPU, under the interpreter. The steps are expanded, mixed and absorbed."""
    sizes = load(
        save(model := random_deepseek(**DEEPSEEK_MODELS["v2-lite"]), tmp_path), dtype="float32", step_tokens=50
    )[2]
    kernels = partial(backend.TritonMLA, sizes=sizes)
    monkeypatch.setattr("kvrelay.engine.models.deepseek.TorchMLA", kernels)
    monkeypatch.setattr(backend, "MIN_EXPANDED_SCORES", 1)
    steps = [[(0, 0, 64)], [(1, 0, 2), (0, 64, 128)], [(0, 128, 129), (1, 2, 3)]]
    assert_logits_equal(model, tmp_path, steps)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
def test_the_graphs_give_the_same_answers(tmp_path, monkeypatch):
    """The long prompt runs in the expanded form, its last step in two context chunks. Decode then splits its KV."""
    for name, value in {"MIN_EXPANDED_SPAN": 8, "MIN_EXPANDED_SCORES": 1, "_MIN_CHUNK_TOKENS": 16}.items():
        monkeypatch.setattr(backend, name, value)
    for name, value in {"BLOCK": 16, "PROGRAMS": 4}.items():
        monkeypatch.setattr(decode, name, value)
    model, prompts = (
        random_deepseek(**DEEPSEEK_MODELS["v3-biased-in-halves"] | DEEPSEEK_DENSE),
        [fresh_prompt(28), fresh_prompt(3)],
    )
    with as_on_a_gpu():
        answers = InProcessNodes(save(model, tmp_path), max_sequences=2, step_tokens=16, page_size=4).generate(
            prompts, 5
        )
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, 5) for prompt in prompts]


def test_a_model_that_drafts_for_itself_is_always_right(tmp_path):
    model, prompt = random_deepseek(**DEEPSEEK_V3), fresh_prompt(50)
    [answer] = InProcessNodes(save(model, tmp_path), draft_model=str(tmp_path)).generate([prompt], 21)
    assert answer.tokens == greedy(model, prompt, 21)
    assert msgspec.structs.astuple(answer.spec_stats) == (4, 16, 16)


@pytest.mark.parametrize(("kv_dtype", "page_bytes"), [("auto", DEEPSEEK_PAGE_BYTES), ("fp8", DEEPSEEK_PAGE_BYTES // 4)])
def test_only_the_latents_are_sent(kv_dtype, page_bytes, tmp_path):
    harness = InProcessNodes(save(random_deepseek(**DEEPSEEK_V2), tmp_path), kv_dtype=kv_dtype)
    harness.generate([fresh_prompt(100)], 2)
    assert harness.decode.counters.kv_bytes_received == 7 * page_bytes


def test_a_checkpoint_as_v3_is_published_loads(tmp_path):
    """Block-wise FP8, an extra multi-token prediction layer, and a config of `transformers` 4."""
    model = random_deepseek(**DEEPSEEK_MODELS["v3"])
    save_in_fp8(model, tmp_path, *FP8_FORMATS["deepseek"])
    saved, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    saved |= {name.replace("layers.1", "layers.2"): each.clone() for name, each in saved.items() if "layers.1" in name}
    save_file(saved | {"model.layers.2.eh_proj.weight": torch.ones(64, 128)}, tmp_path / "model.safetensors")
    rope = config.pop("rope_parameters")
    old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type")} | rope}
    old |= {"num_nextn_predict_layers": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    config = {name: value for name, value in config.items() if name not in ("head_dim", "rope_interleave")}
    (tmp_path / "config.json").write_text(json.dumps(config | old))

    assert_logits_equal(model, tmp_path, quantization="none")


def with_fp8(model, weights, latents):
    for name, module in model.model.layers.named_modules():
        if weights and isinstance(module, torch.nn.Linear) and not name.endswith("kv_b_proj"):
            module.weight.data = rounded(module.weight.data)
            module.register_forward_pre_hook(lambda _, given: rounded(given[0]))
        if latents and name.endswith("kv_b_proj"):
            module.register_forward_pre_hook(lambda _, given: given[0].to(FP8).float())
    if latents:
        plain = model.config.qk_nope_head_dim

        def attend(module, query, key, *more, **options):
            key = torch.cat([key[..., :plain], key[..., plain:].to(FP8).float()], dim=-1)
            return sdpa_attention_forward(module, query, key, *more, **options)

        AttentionInterface.register("rounded_latents", attend)
        model.set_attn_implementation("rounded_latents")
    return model


@pytest.mark.parametrize(("quantization", "kv_dtype"), [("fp8", "auto"), ("auto", "fp8")])
def test_fp8_logits_are_those_of_transformers_with_the_same_rounding(quantization, kv_dtype, tmp_path):
    model, steps = (
        random_deepseek(**DEEPSEEK_V3 | DEEPSEEK_DENSE),
        [[(1, 0, 18)], *([(1, n, n + 1)] for n in range(18, 24))],
    )
    model.save_pretrained(tmp_path)
    exact = reference_logits(model, SEQUENCES, steps)
    theirs = reference_logits(with_fp8(model, quantization == "fp8", kv_dtype == "fp8"), SEQUENCES, steps)
    options = {"quantization": quantization, "kv_dtype": kv_dtype, "device": "cpu"}
    assert_rounds_like(logits_by_step(tmp_path, "float32", SEQUENCES, steps, **options), theirs, exact)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "query_rank", "fp8"), [(16, None, False), (128, 1536, False), (32, 1536, True)], ids=str
)
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(heads, query_rank, fp8, tmp_path):
    """With dense layers, as a near tie between two experts would count for more than all rounding."""
    shape = {name: value for name, value in SHAPES["deepseek-v2-lite"].items() if name not in ("model_type", "dtype")}
    shape |= {"num_hidden_layers": 3, "first_k_dense_replace": 3, "vocab_size": 8192, "initializer_range": 0.02}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": heads, "q_lora_rank": query_rank}
    with torch.device("cuda"):
        model, (sequences, steps) = random_model("deepseek_v2", **shape), steps_of_every_kind()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path)
    options = {"quantization": "fp8", "kv_dtype": "fp8"} if fp8 else {}
    ours = logits_by_step(tmp_path, "bfloat16", sequences, steps, **options)
    theirs, exact = reference_logits(model, sequences, steps), reference_logits(model.float(), sequences, steps)
    if fp8:
        theirs = reference_logits(with_fp8(model, True, True), sequences, steps)
    our_error, their_error = errors(ours, exact), errors(theirs, exact)
    print(f"mean errors: ours {our_error.mean():.4f}, transformers' {their_error.mean():.4f}")
    assert our_error.mean() <= 1.1 * their_error.mean()
    assert our_error.max() <= 1.3 * their_error.max()


def test_the_lite_shape_has_its_published_size():
    config = read_fields(SHAPES["deepseek-v2-lite"])
    assert (round(config.parameters / 1e9, 1), config.kv_values_per_token) == (15.7, 27 * 576)


@pytest.mark.parametrize(
    "change",
    [
        {"norm_topk_prob": True},
        {"topk_method": "noaux_tc"},
        {"scoring_func": "sigmoid"},
        {"moe_layer_freq": 2},
        {"mlp_bias": True},
        {"qk_rope_head_dim": 63},
        {"q_lora_rank": -1},
    ],
    ids=str,
)
def test_what_the_model_code_would_get_wrong_is_refused_by_name(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        read_fields(SHAPES["deepseek-v2-lite"] | change)
