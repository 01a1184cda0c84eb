"""Every kind of request at once, with faults on, while an operator uses every control and nodes die.

The right answers are those of a plain colocated cluster, for each of two versions of the weights.
"""

import itertools
import os
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from chaos.live.monitor import ProcessSamples, early_and_late
from tests.support.adapters import random_adapter
from tests.support.chat import CITY, TOOLS, write_marked_tokenizer
from tests.support.cluster import cluster, eventually
from tests.support.models import fresh_prompt, random_model, save

pytestmark = [pytest.mark.long, pytest.mark.timeout(0)]

VERSIONS, CLIENTS = ("a", "b"), 6
SECONDS_BETWEEN_CONTROLS = 10
WARM_SECONDS = 600  # before which memory may still grow


def requests():
    """Each kind with and without an adapter, greedy and sampled."""
    stems = [fresh_prompt(900), fresh_prompt(600)]
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    for number, (adapter, temperature, _) in enumerate(itertools.product(["default", "tuned"], [0, 1], range(3))):
        common = {"model": adapter, "temperature": temperature, "seed": number, "max_tokens": 40}
        chat = common | {"messages": [{"role": "user", "content": f"hello {number} " * (1 + 3 * number)}]}
        yield "/v1/chat/completions", chat
        yield "/v1/chat/completions", chat | {"response_format": schema, "n": 2}
        yield "/v1/chat/completions", chat | {"tools": TOOLS, "tool_choice": "required"}
        yield "/v1/completions", common | {"prompt": stems[number % 2] + fresh_prompt(9)}
        yield "/v1/completions", common | {"prompt": fresh_prompt(7) * 9, "n": 3, "logprobs": 2, "frequency_penalty": 1}


def told(reply):
    def of(choice):
        message = choice.get("message", {})
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return choice.get("text"), message.get("content"), calls, choice["finish_reason"]

    return [*map(of, reply["choices"])]


def controls(client, root):
    """For ever. The first node of each role is spared, so that its memory can be followed."""
    for version in itertools.cycle(reversed(VERSIONS)):
        for victim, mode in (("decode-1", "retract"), ("prefill-1", "in_place")):
            yield client.post(
                "/update_weights_from_disk", {"model_path": str(root / version), "rolling": mode == "retract"}
            )
            client.post("/pause_generation", {"mode": mode})
            for route in ("/release_memory_occupation", "/resume_memory_occupation") if mode == "retract" else ():
                client.post(route, {})
            yield client.post("/continue_generation", {})
            os.kill(client.pids[victim][0], signal.SIGKILL)
            yield client.await_successor(victim)


def test_all_answers_are_right_and_nothing_leaks(tmp_path, request):
    for seed, version in enumerate(VERSIONS):
        write_marked_tokenizer(save(model := random_model(seed=seed), tmp_path / version))
    random_adapter(model, tmp_path / "tuned")
    flags, cases, right = {"lora": f"tuned={tmp_path}/tuned", "reasoning_parser": "none"}, [*requests()], []
    for version in VERSIONS:
        with cluster(tmp_path / version, prefill=0, **flags) as plain:
            right.append([told(plain.post(*case)) for case in cases])

    flags |= {
        "failure_prob": 0.1,
        "faults": "corrupt=0.02,write_delay=0.005",
        "kv_checksum": True,
        "draft_lookup": True,
    }
    flags |= {"host_cache_tokens": 4096, "disk_cache": tmp_path / "disk", "disk_cache_gib": 0.01, "kv_tokens": 2048}
    counts, wrong, lives, stop = Counter(), [], defaultdict(lambda: ProcessSamples("")), threading.Event()

    def ask(rng):
        while not stop.is_set():
            path, body = cases[number := rng.randrange(len(cases))]
            if rng.random() < 0.1:
                with client.abandon(path, body | {"stream": True}):
                    time.sleep(rng.random() / 10)
                counts["abandoned"] += 1
                continue
            status, reply = client.call(path, body)
            if status == 200 and told(reply) in [each[number] for each in right]:
                counts["right"] += 1
            else:
                wrong.append((number, status, reply))

    def watch():
        while not stop.wait(1):
            for process in psutil.Process(client.up.process.pid).children():
                with suppress(psutil.NoSuchProcess):
                    lives[process].name = " ".join(process.cmdline()[4:5])
                    lives[process].resident.append(process.memory_info().rss)
                    lives[process].descriptors.append(process.num_fds())

    with cluster(tmp_path / "a", prefill=2, decode=2, step_tokens=256, **flags) as client:
        with ThreadPoolExecutor(CLIENTS + 1) as threads:
            running = [threads.submit(watch), *(threads.submit(ask, random.Random(seed)) for seed in range(CLIENTS))]
            end = time.monotonic() + 60 * request.config.getoption("--soak-minutes")
            try:
                for _ in itertools.takewhile(
                    lambda _: time.monotonic() < end and not wrong, controls(client, tmp_path)
                ):
                    counts["controls"] += 1
                    time.sleep(SECONDS_BETWEEN_CONTROLS)
            finally:
                stop.set()
        for each in running:
            each.result()
        long_lived = [life for life in lives.values() if len(life.resident) > WARM_SECONDS]
        print(dict(counts), {name: client.call("/cluster")[1][name] for name in ("retries", "moves")})
        for life in long_lived:
            print(life.name, [size >> 20 for size in early_and_late(life.resident)], early_and_late(life.descriptors))
        assert not wrong
        eventually(lambda: len(client.nodes()) == 4)
        client.assert_clean()
        assert client.call("/cluster")[1]["retries"] > 0
        assert [life.name for life in long_lived if not life.is_flat] == []
        assert "Traceback" not in client.up.output()
