"""Agents' client libraries against a split cluster with real weights: 0.7 GB for Granite, and 6 GB for SmolLM3."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.checkpoint.files import find_model
from tests.e2e.agents.frameworks import FRAMEWORKS
from tests.support.cluster import cluster

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]


def greedy_cluster(model, folder, **flags):
    """The clients keep their defaults, so the checkpoint's `generation_config.json` makes the sampling greedy."""
    for path in find_model(model, weights=True).iterdir():
        if path.name == "generation_config.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"do_sample": False}))
        else:
            (folder / path.name).symlink_to(path)
    return cluster(folder, max_sequences=8, **flags)


def ask_for_the_temperature(run_tool_loop, url, instructions, question):
    calls = []

    def find_city(person: str) -> str:
        """Returns the city in which a person lives."""
        calls.append(person)
        return "Bergen"

    def get_temperature(city: str) -> str:
        """Returns the temperature in a city."""
        calls.append(city)
        # A small model may call both tools at once, with a guess at the city.
        return "17 degrees" if city == "Bergen" else "Wrong city. Call get_temperature again, with the person's city."

    return run_tool_loop(url, instructions, question, [find_city, get_temperature]), calls


def calls_of_each_client(split, instructions, question):
    """Runs all clients at once, and checks that each answer has the tool's result."""
    with ThreadPoolExecutor(len(FRAMEWORKS)) as threads:
        loops = [threads.submit(ask_for_the_temperature, x, split.url, instructions, question) for x in FRAMEWORKS]
    for framework, loop in zip(FRAMEWORKS, loops, strict=True):
        answer, calls = loop.result()
        assert "17" in answer and "think>" not in answer, (framework.__name__, calls)
    split.assert_no_fallback()
    return [loop.result()[1] for loop in loops]


def test_granite_answers_from_the_result_of_one_call(tmp_path):
    """At 350M parameters it guesses the second of two dependent calls instead of waiting for the first's result."""
    with greedy_cluster("ibm-granite/granite-4.0-350m", tmp_path, kv_tokens=8192) as split:
        calls = calls_of_each_client(split, "Be brief.", "What is the temperature in Bergen?")
    assert calls == [["Bergen"]] * len(FRAMEWORKS)


@pytest.mark.gpu
def test_smollm3_makes_a_second_call_from_the_result_of_the_first(tmp_path):
    question = "Find the city in which Ingrid lives. When you know it, get the temperature there and tell it to me."
    with greedy_cluster("HuggingFaceTB/SmolLM3-3B", tmp_path, dtype="bfloat16", kv_tokens=16384) as split:
        for mode in ("/no_think", "/think"):
            for calls in calls_of_each_client(split, f"Call one tool at a time, and be brief. {mode}", question):
                assert (calls[0], calls[-1]) == ("Ingrid", "Bergen")
