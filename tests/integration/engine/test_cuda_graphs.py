"""Whole answers by the GPU's code path, in CUDA graphs and eagerly. Without a GPU, `fake_cuda` stands in for one."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

from kvrelay.protocol.errors import StartupError
from kvrelay.protocol.sampling_params import OutputOptions, SamplingParams, SequenceOptions
from tests.support.fake_cuda import as_on_a_gpu
from tests.support.families import GRANITE_HYBRID, QWEN3_5, random_hybrid
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import greedy, random_model, save

SMALL = {"max_sequences": 2, "step_tokens": 16, "kv_tokens": 256, "page_size": 4}
HALF_SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@pytest.mark.filterwarnings("ignore:overflow encountered")  # the sampler hashes
@pytest.mark.parametrize("draft_batch", [1, *(pytest.param(size, marks=pytest.mark.long) for size in (0, 2))])
def test_a_model_with_two_kinds_of_cache(draft_batch, tmp_path):
    """A larger `draft_batch` has more graphs to capture, which is slow without a GPU. With 0 there is no draft."""
    model = random_model("qwen3", head_dim=16, **HALF_SLIDING)
    # The same weights without the window, so that some draft tokens are accepted and some are not.
    draft = str(save(random_model("qwen3", head_dim=16), tmp_path / "draft"))
    flags = {"draft_model": draft, "draft_tokens": 2, "draft_batch": draft_batch} if draft_batch else {}
    flags |= {"draft_fixed": True}
    with as_on_a_gpu():
        harness = InProcessNodes(save(model, tmp_path / "model"), **SMALL | flags)
        prompts = [list(range(21)), [1, 2, 3]]
        scored = harness.submit(
            prompts[0],
            SamplingParams(5),
            options=SequenceOptions(21, outputs=OutputOptions(logprobs=True, prompt_from=9)),
        )
        [plain] = harness.generate(prompts[1:], 7)
    assert [scored.tokens, plain.tokens] == [greedy(model, prompts[0], 5), greedy(model, prompts[1], 7)]
    spec_stats = harness.decode.counters.spec_stats
    assert (0 < spec_stats.accepted < spec_stats.made) == bool(draft_batch)


def test_a_capture_that_runs_out_of_memory_is_ended(tmp_path, monkeypatch):
    folder, calls = save(random_model(head_dim=16), tmp_path), []

    def forward(*_):
        calls.append("forward")
        if "begin" in calls:
            raise torch.OutOfMemoryError("CUDA out of memory")

    graph = SimpleNamespace(capture_begin=lambda *_: calls.append("begin"), capture_end=lambda: calls.append("end"))
    with pytest.raises(StartupError, match="memory"), as_on_a_gpu(), monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "CUDAGraph", lambda: graph)
        patches.setattr("kvrelay.engine.cuda_graphs._warm_up_eager_steps", lambda *_: None)
        patches.setattr("kvrelay.engine.model_forward.ModelForward.forward", forward)
        InProcessNodes(folder, **SMALL)
    assert calls == ["forward", "begin", "forward", "end"]


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    "on_a_gpu", [pytest.param(False, marks=pytest.mark.long), pytest.param(True, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("family", [GRANITE_HYBRID, QWEN3_5], ids=["mamba", "delta-net"])
def test_recurrent_layers_verify_draft_tokens_and_resume_from_checkpoints(family, on_a_gpu, tmp_path):
    model, prompt = random_hybrid(**family), list(range(21))
    draft = deepcopy(model)
    with torch.no_grad():  # so that some draft tokens are accepted and some are not
        draft.lm_head.weight.mul_(1 + 0.3 * torch.randn_like(draft.lm_head.weight))
    flags = {"draft_model": str(save(draft, tmp_path / "draft")), "draft_tokens": 2, "draft_batch": 1}
    flags |= {"draft_fixed": True}
    with as_on_a_gpu():
        harness = InProcessNodes(save(model, tmp_path / "model"), device="cuda" if on_a_gpu else "cpu", **SMALL | flags)
        [first] = harness.generate([prompt], 14)
        [second] = harness.generate([prompt + first.tokens], 2, handed_off=False)
    assert (first.tokens + second.tokens, second.cached_tokens) == (greedy(model, prompt, 16), 32)
    assert 0 < first.spec_stats.accepted < first.spec_stats.made
