"""Real `kvrelay` processes on loopback, driven over HTTP."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection

import psutil

from kvrelay.net.ports import reserve_port
from kvrelay.protocol.addresses import url

KVRELAY = [sys.executable, "-m", "kvrelay"]
_held_ports = deque(maxlen=64)  # older ones are let go


def free_port(host="127.0.0.1"):
    _held_ports.append(holder := reserve_port(host))
    return holder.__enter__()


def eventually(condition, seconds=60):
    """Returns the first true value of `condition()`. The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def arguments(**flags):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in flags.items()]


class Component:
    def __init__(self, command, **flags):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen([*KVRELAY, command, *arguments(**flags)], stdout=self._log, stderr=self._log)

    def output(self):
        """Reads without seeking: the child shares the file's position, and would overwrite its own output."""
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print(self.output())
        self._log.close()


class Client:
    def __init__(self, port, host="127.0.0.1", admin_key=None, tls=None):
        """With `tls`, an SSL context, it speaks HTTPS."""
        self.headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
        self.port, self.url = port, url("https" if tls else "http", host, port)
        https = [urllib.request.HTTPSHandler(context=tls)] if tls else []
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), *https)
        self.pids = None  # by node, once they are known

    def open(self, path, body=None, method=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return self._opener.open(
                urllib.request.Request(self.url + path, data, self.headers, method=method), timeout=200
            )
        except urllib.error.HTTPError as error:
            return error

    def call(self, path, body=None, **options):
        with self.open(path, body, **options) as response:
            return response.status, json.loads(response.read() or "null")

    def status(self, path):
        try:
            return self.call(path)[0]
        except OSError:
            return None

    def post(self, path, body):
        status, reply = self.call(path, body)
        assert status == 200, reply
        return reply

    def stream(self, path, body):
        with self.open(path, body | {"stream": True}) as response:
            assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
            return events(response.read())

    @contextmanager
    def abandon(self, path, body):
        """Sends a request, and hangs up after the block without having read anything."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", path, json.dumps(body))
            yield

    def generate(self, prompt, new_tokens, **params):
        return self.post("/generate", generate_body(prompt, new_tokens, **params))

    def post_at_once(self, path, bodies):
        with ThreadPoolExecutor(len(bodies)) as threads:
            return list(threads.map(partial(self.post, path), bodies))

    def generate_at_once(self, prompts, new_tokens, **params):
        results = self.post_at_once("/generate", [generate_body(prompt, new_tokens, **params) for prompt in prompts])
        return [result["output_ids"] for result in results]

    def nodes(self):
        return {node["id"]: node for node in self.call("/cluster")[1]["nodes"]}

    def decodes(self):
        return {name: node for name, node in self.nodes().items() if node["role"] == "decode"}

    def total(self, counter):
        return sum(node[counter] for node in self.nodes().values())

    def note_pids(self):
        self.pids = {name: node["pids"] for name, node in self.nodes().items()}

    def await_successor(self, name):
        """`up` restarts a node that has ended."""
        old = self.pids[name]
        eventually(lambda: (node := self.nodes().get(name)) and node["pids"] != old and node["state"] == "ready", 200)
        self.pids[name] = self.nodes()[name]["pids"]

    def assert_no_fallback(self):
        """Every prompt was handed off, at the first attempt."""
        assert {(node["prompt_tokens_computed"], node["fallbacks"]) for node in self.decodes().values()} == {(0, 0)}
        assert self.call("/cluster")[1]["retries"] == 0

    def assert_clean(self):
        """Nothing is held, and not because a node has died."""

        def is_clean(node):
            pages = node["pages"]
            return not node["sequences"] and pages["free"] + pages["cached"] == pages["total"] > 0

        eventually(lambda: all(map(is_clean, self.nodes().values())))
        assert {name: node["pids"] for name, node in self.nodes().items()} == self.pids


def generate_body(prompt, new_tokens, **params):
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True} | params
    return {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling}


def events(stream):
    *bodies, done, rest = stream.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [json.loads(body.removeprefix(b"data: ")) for body in bodies]


@contextmanager
def cluster(model, **flags):
    """`kvrelay up`, by default in float32 and with every prompt handed off."""
    client = Client(free_port())
    defaults = {"dtype": "float32", "local_prefill_below": 0, "kv_tokens": 4096, "max_sequences": 32, "threads": 1}
    with Component("up", model=model, port=client.port, **defaults | flags) as client.up:
        eventually(lambda: client.up.process.poll() is not None or client.status("/ready") == 200, seconds=300)
        # Until `up` has seen that too, it takes a death for a failure to start.
        eventually(lambda: client.up.process.poll() is not None or "kvrelay is ready" in client.up.output())
        assert client.up.process.poll() is None, client.up.output()
        client.note_pids()
        yield client


def run_command(command, **flags):
    return subprocess.run([*KVRELAY, command, *arguments(**flags)], capture_output=True, text=True, timeout=300)


def assert_fails_with_one_line(result, cause):
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("kvrelay: error: ")
    assert cause in line


def have_ended(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, processes))


def change_role(client, name, role):
    assert client.call(f"/cluster/nodes/{name}/role", {"role": role})[0] in (200, 202)
    eventually(lambda: (node := client.nodes().get(name)) and (node["role"], node["state"]) == (role, "ready"))
