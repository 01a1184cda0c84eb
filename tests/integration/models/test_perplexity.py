"""What FP8 costs a real model."""

import pytest

from kvrelay.checkpoint.files import find_model
from tests.support.perplexity import perplexity, text_windows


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
