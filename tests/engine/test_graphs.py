"""Whole answers by the GPU's code path, in CUDA graphs and eagerly. Without a GPU, `fake_cuda` stands in for one."""

import pytest

from kvrelay.protocol.extras import Extras, Wanted
from kvrelay.protocol.messages import Sampling
from tests.support.models import greedy, random_model, save
from tests.support.rehearsal import as_on_a_gpu
from tests.support.relay import Relay

SMALL = {"max_sequences": 2, "step_tokens": 16, "kv_tokens": 256, "page_size": 4}
HALF_SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
@pytest.mark.parametrize("drafts", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_model_with_two_kinds_of_cache(drafts, tmp_path):
    model = random_model("qwen3", head_dim=16, **HALF_SLIDING)
    # The same weights without the window, so that some draft tokens are accepted and some are not.
    draft = {"draft_model": str(save(random_model("qwen3", head_dim=16), tmp_path / "draft")), "draft_tokens": 2}
    with as_on_a_gpu():
        relay = Relay(save(model, tmp_path / "model"), **SMALL | (draft if drafts else {}))
        prompts = [list(range(21)), [1, 2, 3]]
        scored = relay.submit(prompts[0], Sampling(5), extras=Extras(21, wanted=Wanted(logprobs=True, prompt_from=9)))
        [plain] = relay.generate(prompts[1:], 7)
    assert [scored.tokens, plain.tokens] == [greedy(model, prompts[0], 5), greedy(model, prompts[1], 7)]
    guesses = relay.decode.counters.guesses
    assert (0 < guesses.accepted < guesses.made) == drafts
