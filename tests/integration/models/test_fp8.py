"""FP8 weights and KV against `transformers` with the same rounding, and FP8 checkpoints."""

import pytest
import torch

from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import find_checkpoint
from kvrelay.engine.sizing import choose_sizes
from kvrelay.engine.weights.loader import WeightRegistry, open_weight_loader
from kvrelay.protocol.errors import CheckpointError, StartupError
from kvrelay.settings import NodeSettings
from tests.support.engine import errors, four_layers_of_the_8b, logits_by_step, reference_logits, steps_of_every_kind
from tests.support.fp8 import (
    BLOCKS,
    FP8_FORMATS,
    FP8_SEQUENCES,
    FP8_STEPS,
    WHOLE,
    assert_rounds_like,
    compressed_tensors,
    save_in_fp8,
    with_fp8,
)
from tests.support.models import random_model


@pytest.mark.parametrize(("quantization", "kv_dtype"), [("fp8", "auto"), ("auto", "fp8"), ("fp8", "fp8")])
def test_logits_are_those_of_transformers_with_the_same_rounding(quantization, kv_dtype, tmp_path):
    model = random_model(attention_bias=True, mlp_bias=True)
    model.save_pretrained(tmp_path)
    exact = reference_logits(model, FP8_SEQUENCES, FP8_STEPS)
    model = with_fp8(model, quantization == "fp8", quantization == "fp8", kv_dtype == "fp8")

    options = {"quantization": quantization, "kv_dtype": kv_dtype, "device": "cpu"}
    ours = logits_by_step(tmp_path, "float32", FP8_SEQUENCES, FP8_STEPS, **options)
    assert_rounds_like(ours, reference_logits(model, FP8_SEQUENCES, FP8_STEPS), exact)


def test_qwen2_may_have_its_weights_in_fp8_but_not_its_keys(tmp_path):
    random_model("qwen2").save_pretrained(tmp_path)
    assert (
        logits_by_step(tmp_path, "float32", FP8_SEQUENCES, FP8_STEPS, quantization="fp8", device="cpu").isfinite().all()
    )
    with pytest.raises(StartupError, match="--kv-dtype fp8 is not for qwen2"):
        logits_by_step(tmp_path, "float32", [], [], kv_dtype="fp8", device="cpu")


@pytest.mark.gpu
def test_the_kernels_lose_no_more_than_the_rounding_does(tmp_path):
    model, (sequences, steps) = four_layers_of_the_8b("llama", tmp_path).float(), steps_of_every_kind()
    exact = reference_logits(model, sequences, steps)
    theirs = errors(reference_logits(with_fp8(model, True, True, True), sequences, steps), exact)
    ours = errors(logits_by_step(tmp_path, "bfloat16", sequences, steps, quantization="fp8", kv_dtype="fp8"), exact)
    print(
        f"worst errors: ours {ours.max():.3f}, theirs {theirs.max():.3f}; means {ours.mean():.3f}, {theirs.mean():.3f}"
    )
    assert ours.mean() <= 1.1 * theirs.mean()
    assert ours.max() <= 1.2 * theirs.max()


@pytest.mark.parametrize("saved", FP8_FORMATS.values(), ids=FP8_FORMATS)
def test_an_fp8_checkpoint_is_served_in_fp8_or_dequantized(saved, tmp_path):
    model = random_model()
    save_in_fp8(model, tmp_path, *saved)
    exact = reference_logits(model, FP8_SEQUENCES, FP8_STEPS)
    widened = logits_by_step(tmp_path, "float32", FP8_SEQUENCES, FP8_STEPS, quantization="none", device="cpu")
    torch.testing.assert_close(widened, exact, atol=3e-4, rtol=0)

    ours = logits_by_step(tmp_path, "float32", FP8_SEQUENCES, FP8_STEPS, device="cpu")
    if saved[1] == BLOCKS:  # a CPU leaves their inputs as they are
        torch.testing.assert_close(ours, exact, atol=3e-4, rtol=0)
    else:
        assert_rounds_like(ours, reference_logits(with_fp8(model, inputs=True), FP8_SEQUENCES, FP8_STEPS), exact)


@pytest.mark.parametrize("name", ["channels", "deepseek"])
def test_a_rank_reads_its_part_of_a_weight_with_the_right_scales(name, tmp_path):
    model = random_model()
    save_in_fp8(model, tmp_path, *FP8_FORMATS[name])
    saved = find_checkpoint(str(tmp_path))
    with open_weight_loader(
        saved, choose_sizes(NodeSettings(device="cpu"), saved.config, ParallelConfig()), WeightRegistry(), 0
    ) as weights:
        part = weights.load("model.layers.0.mlp.up_proj.weight", (96, 64), range(60, 70), range(40, 64))
    assert part.equal(model.model.layers[0].mlp.up_proj.weight[60:70, 40:])


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (({"quant_method": "fp8"}, BLOCKS, "weight_scale_inv", None), "weight_scale_inv has shape"),
        (({"quant_method": "fp8"}, WHOLE, "scale", ()), "lack model.layers.0.self_attn.q_proj.weight_scale"),
        ((compressed_tensors(num_bits=4), *FP8_FORMATS["channels"][1:]), "`group_size` must be 16 or 32"),
    ],
)
def test_what_could_be_misread_is_refused(saved, complaint, tmp_path):
    save_in_fp8(random_model(), tmp_path, *saved)
    with pytest.raises(CheckpointError, match=complaint):
        logits_by_step(tmp_path, "float32", [], [], device="cpu")
