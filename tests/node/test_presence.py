import subprocess
import sys

CRASH_WHILE_LOADING = """
import http.client, socket
from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.node.presence import Presence

listener = socket.create_server(("127.0.0.1", 0))
Presence(listener, BootstrapClient(f"127.0.0.1:{listener.getsockname()[1]}"))
probe = http.client.HTTPConnection(*listener.getsockname())
probe.request("GET", "/health")
raise RuntimeError(f"out of memory, with health {probe.getresponse().status}")
"""


def test_a_node_that_crashes_before_it_has_registered_exits():
    result = subprocess.run([sys.executable, "-c", CRASH_WHILE_LOADING], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "RuntimeError: out of memory, with health 200")
