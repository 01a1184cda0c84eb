"""A real master of Mooncake Store. Its clients listen on every interface, so it runs only in a private network."""

import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import Client, eventually
from tests.support.hosts import private_network

PORT, METRICS_PORT = 50051, 9003


@cache
def why_mooncake_does_not_load():
    attempt = subprocess.run([sys.executable, "-c", "import mooncake.engine"], capture_output=True, text=True)
    return attempt.stderr.strip().rpartition("\n")[2] if attempt.returncode else None


class Master:
    address = f"127.0.0.1:{PORT}"

    def __init__(self, flags):
        self.flags, self.process = flags, None

    def start(self):
        command = [Path(sys.executable).with_name("mooncake_master"), f"--rpc_port={PORT}", "--rpc_thread_num=2"]
        command += ["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1", *self.flags]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        eventually(self.listens, 20)

    def listens(self):
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", PORT)):
            return True

    def pages(self):
        with Client(METRICS_PORT).open("/metrics") as metrics:
            return int(re.search(rb"^master_key_count (\d+)", metrics.read(), re.MULTILINE)[1])

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def mooncake_master(*flags, started=True):
    """Whatever this thread starts inside is in the master's network."""
    if cause := why_mooncake_does_not_load():
        pytest.skip(f"needs Mooncake and its system libraries (see docs/guides/kv-transfer.md): {cause}")
    with private_network():
        master = Master(flags)
        try:
            if started:
                master.start()
            yield master
        finally:
            master.kill()
