"""What FP8 costs a real model."""

import pytest
from transformers import AutoModelForCausalLM

from kvrelay.checkpoint.files import find_model
from tests.support.fp8 import rescaled, unscaled
from tests.support.models import SMOLLM
from tests.support.perplexity import perplexity, score, text_windows


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("size", ["135M", "360M"])
def test_fp8_raises_the_perplexity_of_smollm_by_a_few_percent_at_most(size):
    folder = find_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct", weights=True)
    windows = text_windows(folder, 16)

    exact = perplexity(folder, windows)
    for settings in ({"quantization": "fp8"}, {"kv_dtype": "fp8"}, {"quantization": "fp8", "kv_dtype": "fp8"}):
        narrow = perplexity(folder, windows, **settings)
        print(f"{size} {settings}: {narrow:.3f}, against {exact:.3f} in float32")
        assert exact != narrow < 1.1 * exact


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_kv_scales_make_the_size_of_smollm_s_values_irrelevant(tmp_path):
    folder = find_model(SMOLLM, weights=True)
    windows, model = text_windows(folder, 16)[::4, :256], AutoModelForCausalLM.from_pretrained(folder)
    exact, expected = score(folder, windows)
    print(f"float32: {exact:.2f}")
    for factor in (1, 1024, 1 / 1024):
        rescaled(model, values=factor).save_pretrained(tmp_path)
        with unscaled():
            without = score(tmp_path, windows, kv_dtype="fp8")
        scaled = score(tmp_path, windows, kv_dtype="fp8")
        for name, (measured, best) in {"scales of 1": without, "derived scales": scaled}.items():
            print(f"values times {factor:g}, {name}: {measured:.2f}, {best.eq(expected).float().mean():.1%} agree")
        assert scaled[0] < 1.03 * exact
