"""The newer families where features meet. `test_combinations.py` has each feature alone, for each kind of model."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING

from kvrelay.protocol.sampling_params import OutputOptions
from tests.support import families
from tests.support.adapters import digests, random_adapter, submit
from tests.support.checked_nodes import CheckedNodes, storm
from tests.support.deepseek_relatives import random_relative
from tests.support.deepseek_v4 import random_deepseek_v4
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, save

pytestmark = pytest.mark.long

HYBRIDS = families.QWEN3_5_MOE, families.QWEN3_NEXT, families.QWEN4_NGRAMS, families.NEMOTRON_3_LATENT
RELATIVES = "deepseek_v32", "glm_moe_dsa", "glm4_moe", "minimax_m2", "ministral3", "mistral4"
MODELS = {
    **{options["family"]: partial(families.random_hybrid, **options) for options in HYBRIDS},
    **{f"gemma4-{size}": partial(families.random_gemma4, **each) for size, each in families.GEMMA4_MODELS.items()},
    **{family: partial(random_relative, family) for family in RELATIVES},
    "gpt_oss": families.random_gpt_oss,
    "deepseek_v4": random_deepseek_v4,
}


@pytest.fixture(scope="module", params=MODELS)
def world(request, tmp_path_factory):
    if request.param.partition("-")[0] not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    torch.manual_seed(0)
    model = MODELS[request.param]()
    return model, save(model, tmp_path_factory.mktemp("model"))


def test_forks_prompt_logprobs_drafts_and_host_memory_change_no_answer(world):
    model, folder = world
    small = {"kv_tokens": 192, "page_size": 4, "step_tokens": 16, "reserved_decode_tokens": 0}
    storm(CheckedNodes(model, folder, host_cache_ratio=4, draft_model=str(folder), **small), random.Random(1))


def test_an_adapter_and_the_base_model_share_steps_with_drafts(world, tmp_path):
    model, folder = world
    if model.config.model_type in ("nemotron_h", "deepseek_v4"):
        pytest.skip("it takes no adapters")
    modules = ["o_proj"] if hasattr(model.config, "kv_lora_rank") else [f"{each}_proj" for each in "qkvo"]
    if not any("experts" in name for name, _ in model.named_modules()):  # which `peft` would adapt too
        modules += "gate_proj", "up_proj", "down_proj"
    adapted, prompt = random_adapter(model, tmp_path, spread=0.3, target_modules=modules), fresh_prompt(50)
    harness = InProcessNodes(folder, lora=[f"one={tmp_path}"], draft_model=str(folder))
    with_adapter, base = (submit(harness, prompt, digests(harness)[name]) for name in ("one", ""))
    harness.run()
    assert with_adapter.tokens == greedy(adapted, prompt, 12) != greedy(model, prompt, 12) == base.tokens


def test_hidden_states_from_the_middle_of_a_cached_prompt_are_those_of_transformers(world):
    model, folder = world
    harness, prompt = InProcessNodes(folder), fresh_prompt(90)
    harness.generate([prompt], 2)
    answer = submit(harness, prompt, "", 1, OutputOptions(states_from=50))
    harness.run()
    with torch.no_grad():
        theirs = model.base_model(torch.tensor([prompt]), use_cache=False).last_hidden_state[0, 50:]
    np.testing.assert_allclose(np.frombuffer(answer.aux_outputs.states, np.float32), theirs.flatten(), atol=2e-3)


def test_logprobs_with_an_fp8_cache_are_near_those_in_float32(world):
    model, folder = world
    if model.config.model_type.startswith(("qwen4", "deepseek_v4")):
        pytest.skip("it refuses an FP8 cache")
    prompt, wanted = fresh_prompt(90), OutputOptions(logprobs=True, prompt_from=1)
    harness = InProcessNodes(folder, kv_dtype="fp8", draft_model=str(folder))
    answer = submit(harness, prompt, "", 30, wanted)
    harness.run()
    tokens = torch.tensor(prompt + answer.tokens)
    with torch.no_grad():
        scores = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(1)
    theirs = scores.gather(1, tokens[1:, None])[:, 0].numpy()
    ours = np.frombuffer(answer.aux_outputs.prompt + answer.aux_outputs.output, wanted.row)["own"]
    for errors in np.split(np.abs(ours - theirs), [len(prompt)]):
        assert 0 < np.median(errors) < 0.25 * theirs.std()
