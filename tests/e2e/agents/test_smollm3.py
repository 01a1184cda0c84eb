"""Agents' client libraries against a split cluster with real weights. The model takes 6 GB to download."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.checkpoint.files import find_model
from tests.e2e.agents.frameworks import FRAMEWORKS
from tests.support.cluster import cluster

pytestmark = [pytest.mark.long, pytest.mark.gpu, pytest.mark.timeout(1200)]

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """The clients keep their defaults, so the checkpoint's `generation_config.json` makes the sampling greedy."""
    folder = tmp_path_factory.mktemp("smollm3")
    for path in find_model(SMOLLM3, weights=True).iterdir():
        if path.name == "generation_config.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"do_sample": False}))
        else:
            (folder / path.name).symlink_to(path)
    with cluster(folder, dtype="bfloat16", kv_tokens=16384, max_sequences=8) as client:
        yield client


def ask_for_the_temperature(run_tool_loop, url, instructions):
    calls = []

    def find_city(person: str) -> str:
        """Returns the city in which a person lives."""
        calls.append(person)
        return "Tromsø"

    def get_temperature(city: str) -> str:
        """Returns the temperature in a city."""
        calls.append(city)
        return "17 degrees" if city == "Tromsø" else "unknown city"

    question = "Find the city in which Ingrid lives. When you know it, get the temperature there and tell it to me."
    return run_tool_loop(url, instructions, question, [find_city, get_temperature]), calls


@pytest.mark.parametrize("mode", ["/no_think", "/think"])
def test_tool_loops_in_which_one_result_leads_to_the_next_call(split, mode):
    instructions = f"Call one tool at a time, and be brief. {mode}"
    with ThreadPoolExecutor(len(FRAMEWORKS)) as threads:
        loops = {each: threads.submit(ask_for_the_temperature, each, split.url, instructions) for each in FRAMEWORKS}
    for framework, loop in loops.items():
        answer, calls = loop.result()
        print(framework.__name__, calls, repr(answer))
        assert "17" in answer and "think>" not in answer
        assert (calls[0], calls[-1]) == ("Ingrid", "Tromsø")
    split.assert_no_fallback()
