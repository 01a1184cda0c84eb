"""LoRA on other model families, with other dtypes, and on the GPU path."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from peft.tuners.lora import LoraLayer

from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.lora import lora_capacity
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.engine.kernels.linear import SplitKTiling
from kvrelay.engine.layers.lora import LoRABackend
from kvrelay.engine.quantization import quantize
from kvrelay.engine.sizing import choose_sizes
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.protocol.sampling_params import OutputOptions
from kvrelay.settings import NodeSettings
from tests.support.adapters import PROJECTIONS, digests, random_adapter, submit
from tests.support.engine import four_layers_of_the_8b, load
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import BAMBA
from tests.support.in_process_nodes import InProcessNodes
from tests.support.media_models import vision_model
from tests.support.models import fresh_prompt, greedy, random_model, save

LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
DEEPSEEK = {"family": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 2, **LATENT}
SMALL = {"max_sequences": 2, "step_tokens": 16, "kv_tokens": 256, "page_size": 4}


def logprob_errors(harness, models, lengths, new_tokens):
    """The mean logprob error of each model's output, when all run in one batch."""
    outputs, errors = OutputOptions(logprobs=True), {}
    prompts = dict(zip(models, map(fresh_prompt, lengths), strict=True))
    answers = {name: submit(harness, prompts[name], digests(harness)[name], new_tokens, outputs) for name in models}
    harness.run()
    for name, answer in answers.items():
        with torch.inference_mode():
            logits = models[name](torch.tensor([prompts[name] + answer.tokens], device=models[name].device)).logits
        exact = logits[0, -new_tokens - 1 : -1].log_softmax(1)[range(new_tokens), answer.tokens].cpu().numpy()
        errors[name] = np.abs(np.frombuffer(answer.aux_outputs.output, outputs.row)["own"] - exact).mean()
    return errors


@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ({"family": "gemma3_text", "head_dim": 16, "sliding_window": 8}, PROJECTIONS),
        ({"family": "granite", "residual_multiplier": 0.4, "mlp_bias": True, "attention_bias": True}, PROJECTIONS),
        ({"family": "mixtral", "num_local_experts": 4}, PROJECTIONS[:4]),
        (DEEPSEEK, ["o_proj"]),
        (BAMBA, PROJECTIONS),
    ],
    ids=["gemma3", "granite", "mixtral", "deepseek", "bamba"],
)
def test_other_families_equal_peft(options, targets, tmp_path):
    model, prompt = random_model(**options), fresh_prompt(50)
    adapted = random_adapter(model, tmp_path / "it", spread=0.5, target_modules=targets)
    harness = InProcessNodes(save(model, tmp_path), lora=[f"it={tmp_path}/it"])
    answer = submit(harness, prompt, digests(harness)["it"])
    harness.run()
    assert answer.tokens == greedy(adapted, prompt, 12) != greedy(model, prompt, 12)


def test_a_vision_model_takes_adapters_on_its_text_model_but_not_its_encoder(tmp_path):
    model, prompt = vision_model(tmp_path).model, [token % 200 for token in fresh_prompt(20)]
    adapted = random_adapter(model, tmp_path / "text", spread=0.5, target_modules=r".*text_model.*_proj")
    harness = InProcessNodes(tmp_path, lora=[f"it={tmp_path}/text"], max_model_len=256)
    answer = submit(harness, prompt, digests(harness)["it"])
    harness.run()
    assert answer.tokens == greedy(adapted, prompt, 12) != greedy(model, prompt, 12)
    random_adapter(model, tmp_path / "both")
    with pytest.raises(CheckpointError, match=r"adapts model\.(connector|vision_model)"):
        InProcessNodes(tmp_path, lora=[f"it={tmp_path}/both"], max_model_len=256)


def test_a_module_that_the_family_builds_in_its_own_way_is_refused_by_name(tmp_path):
    model = random_model(**DEEPSEEK)
    random_adapter(model, tmp_path / "it", target_modules=["o_proj", "kv_b_proj"])
    with pytest.raises(CheckpointError, match=r"--lora it=.*adapts model.layers.0.self_attn.kv_b_proj"):
        InProcessNodes(save(model, tmp_path), lora=[f"it={tmp_path}/it"])


def test_lora_over_fp8_weights_equals_peft_over_quantized_ones(world, tmp_path):
    rounded = random_adapter(world.models[""], tmp_path, lora_alpha=16)
    for layer in (module.base_layer for module in rounded.modules() if isinstance(module, LoraLayer)):
        layer.weight.data = quantize(layer.weight.data).dequantize()
        layer.register_forward_pre_hook(lambda _, given: quantize(given[0][0]).dequantize()[None])
    harness = InProcessNodes(world.folder, lora=[f"it={tmp_path}"], quantization="fp8", device="cpu")
    assert logprob_errors(harness, {"it": rounded}, [9], 6)["it"] < 0.02


def test_the_memory_for_adapter_slots_is_planned(world):
    config, settings = read_config(world.folder), {"max_loras": 256, "max_lora_rank": 500}
    model, *_ = load(world.folder, **settings)
    bank = next(
        metadata_builder.bank
        for metadata_builder in model.metadata_builders
        if isinstance(metadata_builder, LoRABackend)
    )
    assert sum(a.numel() + b.numel() for a, b, _ in bank._weights) == lora_capacity(NodeSettings(**settings)).values(
        config
    )
    choose_sizes(NodeSettings(device="cpu", memory=0.5), config, ParallelConfig())
    with pytest.raises(StartupError, match="with --max-loras"):
        choose_sizes(NodeSettings(device="cpu", memory=0.5, **settings), config, ParallelConfig())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
def test_the_gpu_path_equals_peft(world):
    """Covers CUDA graphs with and without adapters, and an eager step, which prompt logprobs need."""
    prompts = {"patterns": fresh_prompt(21), "": fresh_prompt(3), "some": fresh_prompt(5)}
    with as_on_a_gpu():
        harness = InProcessNodes(world.folder, lora=world.flags, **SMALL)
        answers = {
            name: submit(
                harness, prompt, digests(harness)[name], 4, OutputOptions(prompt_from=1) if name == "some" else None
            )
            for name, prompt in prompts.items()
        }
        harness.run()
        [alone] = harness.generate([prompts[""]], 4)
    assert {name: each.tokens for name, each in answers.items()} == {
        name: greedy(world.models[name], prompt, 4) for name, prompt in prompts.items()
    }
    assert alone.tokens == answers[""].tokens


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_hopper_path_is_close_to_peft(tmp_path):
    """Forces the split-K GEMM, which is otherwise chosen only for large 16-bit weights."""

    def tiling(weight, max_splits):
        return None if len(weight) % 64 else SplitKTiling(64, 1)

    model = random_model(hidden_size=128, intermediate_size=128, num_hidden_layers=1, initializer_range=0.1)
    models = {"it": random_adapter(model, tmp_path / "it", r=20, lora_alpha=40), "": model}
    with as_on_a_gpu(), patch("kvrelay.engine.kernels.linear.splitk_tiling", tiling):
        harness = InProcessNodes(save(model, tmp_path), lora=[f"it={tmp_path}/it"], dtype="float16", **SMALL)
        assert all(error < 0.02 for error in logprob_errors(harness, models, [19, 3], 3).values())


@pytest.mark.gpu
def test_in_bfloat16_adapters_are_about_as_close_to_float32_as_the_base_model(tmp_path):
    model = four_layers_of_the_8b("llama", tmp_path).float()
    models = {name: random_adapter(model, tmp_path / name, rank, 0.02, r=rank) for name, rank in (("a", 16), ("b", 40))}
    flags = {"lora": [f"{name}={tmp_path / name}" for name in models], "step_tokens": 1024, "kv_tokens": 8192}
    errors = logprob_errors(
        InProcessNodes(tmp_path, dtype="bfloat16", **flags), models | {"": model}, [1500, 90, 300], 64
    )
    assert all(error <= 2 * errors[""] < 0.2 for error in errors.values())
