"""What the engine's tests share."""

import os
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from tests.support.cluster import eventually
from tests.support.models import fresh_prompt, greedy

SMALL = {"dtype": "float32", "local_prefill_below": 0, "kv_tokens": 4096, "threads": 1}
MARK = "ENGINE_TEST_MARK"


def params(new_tokens, **others):
    return {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True} | others


def total(engine, counter):
    return sum(node[counter] for node in engine.get_cluster()["nodes"])


def await_idle(engine):
    eventually(lambda: not total(engine, "sequences"))


def states(engine):
    return {node["state"] for node in engine.get_cluster()["nodes"]}


@contextmanager
def interrupted_once(condition):
    """Presses Ctrl-C when it comes true."""

    def press():
        eventually(condition)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
            thread.submit(press)
            yield
    finally:
        signal.signal(signal.SIGINT, usual)


def assert_serves(engine, model, version):
    """After a hand-off, so both nodes have those weights."""
    prompt, before = fresh_prompt(30), total(engine, "kv_bytes_received")
    result = engine.generate(None, params(8), prompt)
    assert (result["output_ids"], result["meta_info"]["weight_version"]) == (greedy(model, prompt, 8), version)
    assert total(engine, "kv_bytes_received") > before


@torch.inference_mode()
def next_logprobs(model, prompt):
    return model(torch.tensor([prompt], device=model.device)).logits[0, -1].log_softmax(-1)


def marked_environment():
    """With one thread for torch, as threads that wait for each other spin on cores that clusters need."""
    return os.environ | {MARK: uuid.uuid4().hex, "OMP_NUM_THREADS": "1", "KVRELAY_THREADS": "1"}


def marked(environment):
    """The live processes that have inherited it, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == environment[MARK]:
                found.append(process)
    return found
