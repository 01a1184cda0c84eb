"""Every two features of a request, in flight during every kind of event, on a cluster with every kind of cache.

The right answers are those of a plain colocated cluster that gets one request at a time.
"""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

from tests.support.adapters import random_adapter
from tests.support.cluster import change_role, cluster, eventually
from tests.support.media_files import fresh_image, to_base64
from tests.support.media_models import vision_model
from tests.support.models import blurred
from tests.support.versions import as_json, slowed

pytestmark = pytest.mark.long

VERSIONS, NEW_TOKENS = ("default", "new"), 40
PARAMS = {
    "sampling": {"temperature": 1.0, "top_p": 0.9},
    "choices": {"n": 3},
    "penalties": {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    "grammar": {"regex": "[a-z ]{400}"},
    "stop": {"stop_regex": r"(?s)^.{50}"},
}
FIELDS = {
    "image": {"image_data": to_base64(fresh_image())},
    "adapter": {"lora_path": "tuned"},
    "logprobs": {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2},
    "states": {"return_hidden_states": True},
    "salt": {"cache_salt": "ours"},
    "priority": {"priority": 5},
    "session": {"session_params": {"id": "shared", "rid": "root"}},
    "stream": {"stream": True},
    "prefix": {},
}
PAIRS = [pair for pair in combinations([*PARAMS, *FIELDS], 2) if pair != ("image", "session")]  # which is refused


def answer(client, pair):
    text = "all of these begin alike " * 8 * ("prefix" in pair) + " and ".join(pair) + " <image>" * ("image" in pair)
    params = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "sampling_seed": 1}
    body = {"text": text, "sampling_params": params}
    for feature in pair:
        params |= PARAMS.get(feature, {})
        body |= FIELDS.get(feature, {})
    if "stream" in pair:
        last = {event.get("index", 0): event for event in client.stream("/generate", body)}
        return [last[index] for index in sorted(last)]
    return results if isinstance(results := client.post("/generate", body), list) else [results]


def numbers(result):
    meta = result["meta_info"]
    logprobs = [
        value or 0 for value, *_ in meta.get("input_token_logprobs", []) + meta.get("output_token_logprobs", [])
    ]
    return torch.cat([torch.tensor(logprobs), *(torch.tensor(each).ravel() for each in meta.get("hidden_states", []))])


def open_session(client):
    """Its first turn has no output, so its history is the same with any weights."""
    client.post("/open_session", {"session_id": "shared"})
    root = {"text": "an earlier turn " * 3, "rid": "root", "session_params": {"id": "shared"}}
    client.post("/generate", root | {"sampling_params": {"max_new_tokens": 0}})


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root, right = tmp_path_factory.mktemp("pairs"), {}
    (root / "default").mkdir()
    first = vision_model(root / "default")
    models = dict(zip(VERSIONS, [first.model, blurred(first.model)], strict=True))
    models["new"].save_pretrained(root / "new")
    first.processor.save_pretrained(root / "new")
    random_adapter(first.model, root / "tuned", spread=1, target_modules=["o_proj"])
    for version in VERSIONS:
        with cluster(root / version, prefill=0, lora=f"tuned={root}/tuned") as plain:
            open_session(plain)
            right[version] = {pair: answer(plain, pair) for pair in PAIRS}
    return SimpleNamespace(root=root, models=models, right=right)


@pytest.fixture(scope="module", params=["lookup", "draft and two ranks"])
def client(world, request):
    flags = {"draft_lookup": True} if request.param == "lookup" else {"draft_model": world.root / "new", "decode_tp": 2}
    flags |= {"host_cache_tokens": 2048, "disk_cache": world.root / request.param, "kv_tokens": 2048}
    flags |= {"failure_prob": 0.1, "kv_checksum": True, "drain_seconds": 1, "lora": f"tuned={world.root}/tuned"}
    with cluster(world.root / "default", decode=2, step_tokens=100, **flags) as client:
        open_session(client)
        yield client


def other_version(client):
    return VERSIONS[client.call("/get_weight_version")[1]["weight_version"] == VERSIONS[0]]


def from_disk(**options):
    def update(client, world):
        name = other_version(client)
        client.post(
            "/update_weights_from_disk", {"model_path": str(world.root / name), "weight_version": name} | options
        )

    return update


def from_tensors(client, world):
    name = other_version(client)
    tensors = {key: tensor.clone() for key, tensor in world.models[name].state_dict().items()}
    client.post("/update_weights_from_tensor", as_json(tensors, weight_version=name))


def posts(*calls):
    return lambda client, _: [client.post(*call) for call in calls]


def paused(mode, *routes):
    return posts(("/pause_generation", {"mode": mode}), *((route, {}) for route in (*routes, "/continue_generation")))


def signalled(name, number):
    def end(client, _):
        os.kill(client.pids[name][0], number)
        client.await_successor(name)

    return end


def swap_roles(client, _):
    for role in ("prefill", "decode"):
        change_role(client, "decode-1", role)


EVENTS = {
    "flush": lambda client, _: client.open("/flush_cache", {}).close(),
    "pause in place": paused("in_place"),
    "retract and release": paused("retract", "/release_memory_occupation", "/resume_memory_occupation"),
    "release": posts(("/release_memory_occupation", {}), ("/resume_memory_occupation", {})),
    "smaller steps": posts(*(("/set_internal_state", {"server_args": {"step_tokens": n}}) for n in (7, 100))),
    "profile": posts(("/start_profile", {"num_steps": 3}), ("/stop_profile", {})),
    "tensors": from_tensors,
    "update": from_disk(),
    "rolling update": from_disk(rolling=True),
    "change of role": swap_roles,
    "drain": signalled("decode-0", signal.SIGTERM),
    "death of a decode node": signalled("decode-1", signal.SIGKILL),
    "death of a prefill node": signalled("prefill-0", signal.SIGKILL),
}


@pytest.mark.parametrize("event", EVENTS)
def test_no_answer_changes(client, world, event):
    before = client.total("tokens_generated")
    with ThreadPoolExecutor(len(PAIRS)) as threads, slowed(client, 0.02):
        answers = {pair: threads.submit(answer, client, pair) for pair in PAIRS}
        eventually(lambda: client.total("tokens_generated") > before + 10 * NEW_TOKENS)
        assert sum(not each.done() for each in answers.values()) > len(PAIRS) / 2
        EVENTS[event](client, world)
    for pair, results in answers.items():
        for choice, result in enumerate(results.result()):
            right = world.right[result["meta_info"]["weight_version"]][pair][choice]
            assert (result["output_ids"], result["text"]) == (right["output_ids"], right["text"]), pair
            torch.testing.assert_close(numbers(result), numbers(right), atol=2e-3, rtol=0, msg=str(pair))
    client.assert_clean()
    assert "Traceback" not in client.up.output()
