"""Versions of one tiny model, and how to tell which of them has answered."""

import base64
import threading
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
from safetensors.torch import save as to_bytes

from tests.support.cluster import eventually, generate_body
from tests.support.models import fresh_prompt, greedy, random_model, save


class Versions:
    """`default`, `one` and `two` are saved in folders of those names."""

    def __init__(self, root):
        self.root, self.models = root, {}
        for seed, name in enumerate(["default", "one", "two"]):
            self.models[name], rng = random_model(), torch.Generator().manual_seed(seed)
            for parameter in self.models[name].parameters():
                parameter.data += 0.1 * torch.randn(parameter.shape, generator=rng)
            save(self.models[name], root / name)

    def tensors(self, name):
        return {key: tensor.clone() for key, tensor in self.models[name].state_dict().items()}

    def assert_serves(self, client, name, prompt=None, model=None):
        """Returns the cached tokens."""
        reply = client.generate(prompt := prompt or fresh_prompt(40), 8)
        expected = greedy(model or self.models[name], prompt, 8)
        assert (reply["meta_info"]["weight_version"], reply["output_ids"]) == (name, expected)
        return reply["meta_info"]["cached_tokens"]

    def load(self, client, name, **options):
        body = {"model_path": str(self.root / name), "weight_version": name}
        return client.post("/update_weights_from_disk", body | options)

    @contextmanager
    def under_load(self, client):
        """Each answer must be wholly that of the version which it names. The prompts are few, so caches are hit."""
        prompts, stop, seen = [fresh_prompt(length) for length in (20, 33, 50)], threading.Event(), []
        expected = {name: [greedy(model, each, 24) for each in prompts] for name, model in self.models.items()}

        def ask(number):
            while not stop.is_set():
                reply = client.generate(prompts[number], 24)
                seen.append(name := reply["meta_info"]["weight_version"])
                assert reply["output_ids"] == expected[name][number]

        def await_answers_of(name):
            start = len(seen)
            eventually(lambda: seen[start:].count(name) >= 6 or any(each.done() for each in askers))

        with ThreadPoolExecutor(6) as threads:
            askers = [threads.submit(ask, number % 3) for number in range(6)]
            try:
                yield await_answers_of
            finally:
                stop.set()
        for asker in askers:
            asker.result()


def as_json(tensors, **options):
    return {"serialized_named_tensors": [base64.b64encode(to_bytes(tensors)).decode()]} | options


def push(client, tensors, **options):
    """As a body of bytes."""
    client.headers["Content-Type"] = "application/octet-stream"
    try:
        return client.call(f"/update_weights_from_tensor?{urllib.parse.urlencode(options)}", to_bytes(tensors))
    finally:
        del client.headers["Content-Type"]


def states(reply):
    return {node["id"]: (node["state"], node["weight_version"]) for node in reply["nodes"]}


@contextmanager
def streaming(client, prompt, new_tokens):
    """A future of the reply, once its first token has come."""
    before = client.total("tokens_generated")
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(client.call, "/generate", generate_body(prompt, new_tokens))
        eventually(lambda: client.total("tokens_generated") > before)
        yield reply


@contextmanager
def occupied(client):
    """By decode node, a stream that keeps it busy until it is closed.

    A hand-off that fails is tried again elsewhere, so a stream may land beside another. Then a new one is sent.
    """
    streams = {}

    def busy_nodes(sequences):
        counts = {name: node["sequences"] for name, node in client.decodes().items() if node["sequences"]}
        return sum(counts.values()) == sequences and counts.keys()

    def is_each_busy():
        body = generate_body(fresh_prompt(9), 2000) | {"stream": True}
        stream = stack.enter_context(client.open("/generate", body))
        assert stream.readline().startswith(b"data:")
        if new := eventually(lambda: busy_nodes(len(streams) + 1)) - streams.keys():
            streams[new.pop()] = stream
        else:
            stream.close()
            eventually(lambda: busy_nodes(len(streams)))
        return streams.keys() == client.decodes().keys()

    with slowed(client), ExitStack() as stack:
        eventually(is_each_busy)
        yield streams


@contextmanager
def slowed(client, seconds=0.05):
    client.post("/slow_down", {"forward_sleep_time": seconds})
    try:
        yield
    finally:
        client.post("/slow_down", {"forward_sleep_time": None})
