"""Sliding windows of two sizes and recurrent states in one model, with the lower tiers and with speculation."""

import random

import msgspec
import pytest
import torch

from kvrelay.checkpoint import saved_model
from kvrelay.checkpoint.families.hybrid import HybridConfig
from tests.support.checked_nodes import CheckedNodes, storm
from tests.support.families import GRANITE_HYBRID, random_hybrid
from tests.support.models import fresh_prompt, random_model, save

WINDOWS = {1: 6, 2: 24}  # by layer
KINDS = "recurrent", "window", "window", "full"
SMALL = {"kv_tokens": 160, "tail_pages": 10, "reserved_decode_tokens": 0}  # it holds one prompt
either_way = pytest.mark.parametrize("handed_off", [True, False], ids=["handed-off", "local"])


class MixedConfig(HybridConfig, frozen=True, kw_only=True):
    """No published family has all these kinds of layer."""

    def window_of(self, layer):
        return super().window_of(layer) and WINDOWS[layer]


@pytest.fixture(scope="module")
def model():
    """Granite 4, in which two of the attention layers get a mask for a window."""

    def with_window(attention, arguments, keywords):
        distance = (positions := torch.arange(keywords["hidden_states"].shape[1]))[:, None] - positions
        is_visible = (distance >= 0) & (distance < WINDOWS[attention.layer_idx])
        return arguments, keywords | {"attention_mask": torch.where(is_visible, 0, -torch.inf)[None, None]}

    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", *["full_attention"] * 3]}
    model = random_hybrid(**GRANITE_HYBRID | layers)
    for layer in WINDOWS:
        model.model.layers[layer].self_attn.register_forward_pre_hook(with_window, with_kwargs=True)
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder, find_checkpoint = save(model, tmp_path_factory.mktemp("mixed")), saved_model.find_checkpoint

    def with_windows(name, **options):
        checkpoint = find_checkpoint(name, **options)
        fields = msgspec.structs.asdict(checkpoint.config) | {"layer_kinds": KINDS, "sliding_window": 6}
        return checkpoint._replace(config=MixedConfig(**fields)) if name == str(folder) else checkpoint

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saved_model, "find_checkpoint", with_windows)
        yield folder


@pytest.fixture(scope="module")
def window_draft(tmp_path_factory):
    return str(save(random_model("mistral", sliding_window=10), tmp_path_factory.mktemp("draft")))


def total(harness, counter):
    return sum(getattr(node.counters, counter) for node in harness.nodes)


def test_each_window_size_of_either_model_has_a_pool(model, folder, window_draft):
    harness = CheckedNodes(model, folder, draft_model=window_draft)
    assert [group.spec.window for group in harness.decode.rank.sizes.state_groups] == [6, 10, 24, None]
    system = fresh_prompt(70)
    assert [harness.hit(system + fresh_prompt(length), 20) for length in (3, 30, 9)] == [0, 64, 64]


def test_the_checksum_is_of_the_pages_that_were_sent_though_the_cache_has_others_for_their_tokens(model, folder):
    """A prompt's last page is computed again, and need not be the same bits as the cached one."""
    harness, prompt = CheckedNodes(model, folder), fresh_prompt(16)
    harness.hit(prompt)
    for store in harness.prefill.rank.resources.memory.stores:
        store.pages.zero_()
    harness.hit(prompt)


def test_windows_that_cannot_slide_leave_the_recurrent_states(model, folder):
    harness = CheckedNodes(model, folder, max_model_len=6)
    assert [group.spec.kind for group in harness.decode.rank.sizes.state_groups] == ["recurrent"]
    harness.hit(fresh_prompt(3))


@pytest.mark.parametrize("logprobs", [True, False], ids=["deferred", "sampled-in-the-step"])
def test_accepted_and_rejected_draft_tokens_leave_the_states_right(model, folder, tmp_path, logprobs):
    """The draft is the same model without its windows, so it is right only some of the time."""
    harness, prompt = CheckedNodes(model, folder, draft_model=str(save(model, tmp_path)), page_size=4), fresh_prompt(5)
    [answer] = harness.ask(prompt, 40, logprobs=logprobs)
    harness.run()
    assert 0 < answer.spec_stats.accepted < answer.spec_stats.made
    assert harness.hit(prompt + answer.tokens, handed_off=False) == 44


@either_way
@pytest.mark.parametrize("policy", ["write_through", pytest.param("write_back", marks=pytest.mark.long)])
def test_conversations_that_outgrow_the_pools_come_back_from_host_memory(model, folder, handed_off, policy):
    harness = CheckedNodes(model, folder, host_cache_ratio=8, cache_write_policy=policy, **SMALL | {"tail_pages": 32})
    prompts = [fresh_prompt(120) for _ in range(3)]
    assert [harness.hit(prompt, handed_off=handed_off) for prompt in prompts] == [0] * 3
    assert [harness.hit(prompt + fresh_prompt(20), handed_off=handed_off) for prompt in prompts] == [112] * 3
    assert total(harness, "host_hit_tokens") > 2 * 112


def test_checkpoints_outlast_a_restart_and_storage_shows_where_prompts_part(model, folder, tmp_path):
    def after_a_restart(prompt):
        harness = CheckedNodes(model, folder, disk_cache=str(tmp_path), host_cache_ratio=4, **SMALL)
        hit = harness.hit(prompt)
        assert harness.prefill.counters.storage_hit_tokens == hit
        return hit

    first, second = fresh_prompt(120), fresh_prompt(50)
    prompts = first, first + second[:20], first[:70] + second, first[:70] + fresh_prompt(40)
    assert [after_a_restart(prompt) for prompt in prompts] == [0, 112, 0, 64]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 48))])
def test_a_storm_in_small_pools_changes_no_answer_and_leaks_nothing(model, folder, window_draft, tmp_path, seed):
    rng = random.Random(seed)
    speculation = [{"draft_model": str(folder)}, {"draft_lookup": True}, {"draft_model": window_draft}, {}][seed % 4]
    settings = {
        "page_size": (size := rng.choice([2, 4, 16])),
        "step_tokens": 16,
        "kv_tokens": 192,
        "tail_pages": 56 // size + rng.choice([3, 20]),
        "host_cache_ratio": rng.choice([0.5, 4]),
        "cache_write_policy": rng.choice(["write_through", "selective", "write_back"]),
        "disk_cache": rng.choice([None, str(tmp_path)]),
        "reserved_decode_tokens": rng.choice([0, 8]),
    }
    storm(CheckedNodes(model, folder, **settings, **speculation), rng)
