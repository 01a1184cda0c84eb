"""Every cell of the manual's table of what works with what."""

from contextlib import nullcontext

import pytest

from kvrelay.checkpoint.config import Shard
from kvrelay.checkpoint.families import read_config
from kvrelay.protocol.errors import StartupError
from tests.support.adapters import digests, random_adapter, submit
from tests.support.deepseek_v4 import random_deepseek_v4
from tests.support.families import DEEPSEEK_V3, GRANITE_HYBRID, random_generic, random_hybrid
from tests.support.families import GEMMA_FAMILIES as GEMMAS
from tests.support.in_process_nodes import InProcessNodes
from tests.support.media_models import vision_model
from tests.support.models import fresh_prompt, greedy, random_model, save
from tests.support.paths import ROOT

_SECTION = (ROOT / "docs/reference/models.md").read_text().split("## What works with what")[1]
_LINES = [line for line in _SECTION.split("\n## ")[0].splitlines() if line.startswith("| ")]
TABLE = {kind: cells for kind, *cells in (line.strip("| ").split(" | ") for line in _LINES[1:])}
MODELS = {
    "Dense": random_model,
    "Experts": lambda: random_model("mixtral"),
    "Latent": lambda: random_model(**DEEPSEEK_V3),
    "Compressed": random_deepseek_v4,
    "Windows": lambda: random_model(attn_implementation="eager", **GEMMAS["gemma3"]),
    "Recurrent": lambda: random_hybrid(**GRANITE_HYBRID),
    "Generic": lambda: random_generic("olmo2"),
}


@pytest.fixture(scope="module", params=TABLE)
def world(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "Media":
        return TABLE["Media"], vision_model(folder).model, folder
    model = MODELS[request.param]()
    return TABLE[request.param], model, save(model, folder)


def with_two_ranks(model, folder, scratch):
    """Each family's own tests run clusters of several ranks."""
    config = read_config(folder)
    assert config.sharded(Shard(1, 2)).parameters < config.parameters


def rounding(**settings):
    def check(model, folder, scratch):
        harness, prompt = InProcessNodes(folder, step_tokens=64, **settings), fresh_prompt(50)
        [here] = harness.generate([prompt], 6, handed_off=False)
        harness.decode.scheduler.flush()
        assert harness.generate([prompt], 6)[0].tokens == here.tokens

    return check


def from_host_memory(model, folder, scratch):
    harness, prompt = (
        InProcessNodes(folder, kv_tokens=128, host_cache_tokens=1024, reserved_decode_tokens=0),
        fresh_prompt(97),
    )
    for each in (prompt, fresh_prompt(100), prompt):
        [answer] = harness.generate([each], 6)
    assert (answer.tokens, harness.prefill.counters.host_hit_tokens > 0) == (greedy(model, prompt, 6), True)


def drafting_for_itself(model, folder, scratch):
    prompt = fresh_prompt(50)
    [answer] = InProcessNodes(folder, draft_model=str(folder)).generate([prompt], 11)
    assert (answer.tokens, answer.spec_stats.accept_rate) == (greedy(model, prompt, 11), 1)


def with_an_adapter(model, folder, scratch):
    adapted = random_adapter(model, scratch, spread=1, target_modules=["o_proj", "o_b_proj"])
    prompt = fresh_prompt(50)
    harness = InProcessNodes(folder, lora=[f"one={scratch}"])
    answer = submit(harness, prompt, digests(harness)["one"])
    harness.run()
    assert answer.tokens == greedy(adapted, prompt, 12) != greedy(model, prompt, 12)


def with_a_draft(model, folder, scratch):
    draft, prompt = save(random_model(vocab_size=read_config(folder).vocab_size), scratch), fresh_prompt(50)
    (draft / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    [answer] = InProcessNodes(folder, draft_model=str(draft)).generate([prompt], 11)
    assert (answer.tokens, answer.spec_stats.made > 0) == (greedy(model, prompt, 11), True)


COLUMNS = {
    "ranks": with_two_ranks,
    "quantized weights": rounding(quantization="fp8"),
    "fp8 kv": rounding(kv_dtype="fp8"),
    "tiers": from_host_memory,
    "speculation": with_a_draft,
    "as a draft": drafting_for_itself,
    "adapters": with_an_adapter,
}


@pytest.mark.parametrize("column", COLUMNS)
def test_it_works_or_is_refused_at_start(world, column, tmp_path):
    cells, model, folder = world
    works = dict(zip(COLUMNS, cells, strict=True))[column].startswith("yes")
    with nullcontext() if works else pytest.raises(StartupError, match=r"does not work with|--draft-model must"):
        COLUMNS[column](model, folder, tmp_path)


@pytest.mark.parametrize(
    "make",
    [lambda: random_model("mistral", sliding_window=24), MODELS["Windows"], lambda: random_generic("cohere2")],
    ids=["mistral", "gemma3", "generic"],
)
@pytest.mark.parametrize(("length", "state_pools"), [(24, 0), (25, 1)])
def test_a_window_has_the_lower_tiers_whether_or_not_it_can_slide(make, length, state_pools, tmp_path):
    model, prompt = make(), fresh_prompt(18)
    harness = InProcessNodes(
        save(model, tmp_path), max_model_len=length, kv_tokens=24, page_size=4, host_cache_tokens=256
    )
    for each in (prompt, fresh_prompt(18), prompt):
        [answer] = harness.generate([each], 6)
    assert (answer.tokens, harness.prefill.counters.host_hit_tokens > 0) == (greedy(model, prompt, 6), True)
    assert len(harness.decode.rank.sizes.state_groups) == state_pools
