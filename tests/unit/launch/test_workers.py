"""Forked workers, with nothing of a router in them."""

import json
import subprocess
import sys

LOGGING = """
import logging, signal
from kvrelay.cli.logs import JsonFormatter
from kvrelay.launch.child import run_workers

signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or the first to finish would stop the others
logging.basicConfig()
logging.root.handlers[0].setFormatter(JsonFormatter("part"))
run_workers(3, lambda index: [logging.warning(str(index) * 100_000) for _ in range(20)], lambda: None)
"""


def test_long_log_lines_of_several_workers_stay_whole_in_a_pipe():
    lines = subprocess.run([sys.executable, "-c", LOGGING], stderr=subprocess.PIPE, check=True, timeout=60).stderr
    messages = sorted(json.loads(line)["message"] for line in lines.splitlines())
    assert [(set(each), len(each)) for each in messages] == [({digit}, 100_000) for digit in "012" for _ in range(20)]
