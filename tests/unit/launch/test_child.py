import subprocess
import sys
from contextlib import suppress

import psutil

from kvrelay.launch.child import ChildProcess
from tests.support.cluster import eventually, have_ended

POOL = """
import os
from kvrelay.launch.child import process_pool

pool = process_pool(1)
print(pool.submit(os.getpid).result(), flush=True)
input()
"""


def test_a_pool_s_worker_ends_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", POOL], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    try:
        eventually(lambda: have_ended([worker]), seconds=20)
    finally:
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def test_a_flag_that_is_turned_off_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("KVRELAY_AS_RECORDED", "1")
    child = ChildProcess("the plan", "plan", {"trace": "trace.jsonl", "gpus": 1, "as_recorded": False})
    try:
        child.process.wait(60)
        assert child.exit_reason().startswith("a split needs --gpus 2")
    finally:
        child.kill()
