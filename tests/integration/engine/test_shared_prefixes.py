"""Whole answers of sequences that share prefixes, by the GPU's code path. Without a GPU, `fake_cuda` stands in."""

import pytest

from kvrelay.engine import shared_prefixes
from tests.support.engine import errors, four_layers_of_the_8b, logits_by_step, reference_logits
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt, greedy, random_model, save


@pytest.fixture
def shared_passes(monkeypatch):
    """The planners that have planned a shared pass."""
    planners, plan = set(), shared_prefixes.SharedPrefixPlanner.plan

    def record(planner, *arguments):
        if result := plan(planner, *arguments):
            planners.add(planner)
        return result

    monkeypatch.setattr(shared_prefixes.SharedPrefixPlanner, "plan", record)
    return planners


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
@pytest.mark.parametrize("drafts", [False, True])
def test_prompts_that_were_handed_off_together_share_their_prefix(drafts, shared_passes, monkeypatch, tmp_path):
    """One layer has a window, which the prefix leaves bit by bit."""
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 0)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_TOKENS", 0)
    model = random_model("qwen3", head_dim=16, use_sliding_window=True, sliding_window=44, max_window_layers=1)
    folder, prefix = save(model, tmp_path), fresh_prompt(48)
    prompts = [[*prefix, 1], [*prefix, 2, 3, 4]]
    flags = {"draft_model": str(folder), "draft_tokens": 1, "draft_batch": 2, "tail_pages": 48} if drafts else {}
    count = 8 * (1 + drafts)  # as many steps, so that the two decode together
    with as_on_a_gpu():
        harness = InProcessNodes(folder, max_sequences=2, step_tokens=16, kv_tokens=256, page_size=4, **flags)
        answers = harness.generate(prompts, count)
    assert [answer.tokens for answer in answers] == [greedy(model, prompt, count) for prompt in prompts]
    assert len(shared_passes) >= 2, "with and without the window, or behind draft tokens in both models"


@pytest.mark.gpu
def test_bfloat16_with_a_shared_pass_is_close_to_float32(shared_passes, monkeypatch, tmp_path):
    """Spans of one token each share their sequence's pages, in a decode step and beside another's prompt."""
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 0)
    model, sequences = four_layers_of_the_8b("llama", tmp_path), [fresh_prompt(2120), fresh_prompt(100)]
    singles = [(0, start, start + 1) for start in range(2100, 2116)]
    steps = [[(0, 0, 2100)], singles[:8], [*singles[8:], (1, 0, 100)]]
    ours = logits_by_step(tmp_path, "bfloat16", sequences, steps, max_sequences=16)
    assert shared_passes
    assert errors(ours, reference_logits(model.float(), sequences, steps)).max() <= 0.04
