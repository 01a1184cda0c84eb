"""Agents' client libraries against a split cluster with real weights: 0.7 GB for Granite, and 6 GB for SmolLM3."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.checkpoint.files import find_model
from tests.e2e.agents.frameworks import FRAMEWORKS
from tests.support.cluster import cluster

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]
INSTRUCTIONS = "Use the tool until you have the answer, and never ask the user."


def greedy_cluster(model, folder, **flags):
    """The clients keep their defaults, so the checkpoint's `generation_config.json` makes the sampling greedy."""
    for path in find_model(model, weights=True).iterdir():
        if path.name == "generation_config.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"do_sample": False}))
        else:
            (folder / path.name).symlink_to(path)
    return cluster(folder, max_sequences=8, **flags)


def find_the_secret(run_tool_loop, url, instructions):
    """Only the first call's result tells which call comes second."""
    notes, calls = {1: "The secret is not here. Open box 42 next.", 42: "The secret number is 17."}, []

    def open_box(number: int) -> str:
        """Opens a box, and returns the note in it."""
        calls.append(number)
        return notes.get(number, "This box is empty.")

    return run_tool_loop(url, instructions, "What is the secret number? Start with box 1.", [open_box]), calls


def assert_each_client_finds_the_secret(split, instructions):
    with ThreadPoolExecutor(len(FRAMEWORKS)) as threads:
        loops = [threads.submit(find_the_secret, each, split.url, instructions) for each in FRAMEWORKS]
    for framework, loop in zip(FRAMEWORKS, loops, strict=True):
        answer, calls = loop.result()
        assert "17" in answer and "think>" not in answer, (framework.__name__, calls)
        assert calls == [1, 42], framework.__name__
    split.assert_no_fallback()


def test_granite_makes_a_second_call_from_the_result_of_the_first(tmp_path):
    with greedy_cluster("ibm-granite/granite-4.0-350m", tmp_path, kv_tokens=8192) as split:
        assert_each_client_finds_the_secret(split, INSTRUCTIONS)


@pytest.mark.gpu
def test_smollm3_makes_a_second_call_from_the_result_of_the_first(tmp_path):
    with greedy_cluster("HuggingFaceTB/SmolLM3-3B", tmp_path, dtype="bfloat16", kv_tokens=16384) as split:
        assert_each_client_finds_the_secret(split, f"{INSTRUCTIONS} /no_think")
