"""A real master of Mooncake Store. Its clients listen on every interface, so it runs only in a private network."""

import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.conftest import why_mooncake_does_not_load
from tests.support.cluster import eventually
from tests.support.hosts import private_network

PORT = 50051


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

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


@contextmanager
def mooncake_master(*flags, started=True):
    """Whatever this thread starts inside is in the master's network."""
    if cause := why_mooncake_does_not_load():
        pytest.skip(f"needs Mooncake and its system libraries (see docs/transfer.md): {cause}")
    with private_network():
        master = Master(flags)
        try:
            if started:
                master.start()
            yield master
        finally:
            master.kill()
