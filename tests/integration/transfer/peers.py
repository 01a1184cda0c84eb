"""A backend in a process of its own, which a test drives. So no library is ever loaded into the test's process."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import psutil
import torch

from kvrelay.transfer.backend import why_not_free
from kvrelay.transfer.backends import open_backend
from tests.support import forks
from tests.support.cluster import eventually

SIZES = {"pool": 16 * 2**20, "slots": 4096}


class Peer:
    """Calling a method of `_Worker` on this runs it in the process."""

    def __init__(self, network=None):
        self._pipe, theirs = forks.context.Pipe()
        self._process = forks.context.Process(target=_serve, args=(network, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*arguments):
            self._pipe.send((method, arguments))
            assert self._pipe.poll(90), f"{method} hangs"
            result = self._pipe.recv()
            if isinstance(result, Exception):
                raise result
            return result

        return call

    def start(self, name, options):
        self.endpoint, self.bases, self.reach = self.open(name, options)
        return self

    def resume(self, ballast):
        self.endpoint, self.bases, self.reach = self.allocate(ballast)

    @contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            os.kill(self._process.pid, signal.SIGCONT)

    def freeze(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)

    def has_unread_input(self):
        """Whether bytes or callers are waiting at any of the process's TCP sockets."""
        folder = Path(f"/proc/{self._process.pid}")
        own = {os.readlink(descriptor) for descriptor in (folder / "fd").iterdir()}
        rows = [line.split() for table in folder.glob("net/tcp*") for line in table.read_text().splitlines()[1:]]
        return any(int(row[4].partition(":")[2], 16) for row in rows if f"socket:[{row[9]}]" in own)

    def kill(self):
        self._process.kill()
        self._process.join()


class _Worker:
    def open(self, name, options):
        self._backend, self._device = open_backend(name, options), options.device
        self._threads, self._connections, self._pending = {}, {}, {}
        return self.allocate()

    def allocate(self, ballast=0):
        devices = {"pool": self._device, "slots": torch.device("cpu")}
        self._memory = {block: self._backend.allocate(size, devices[block]) for block, size in SIZES.items()}
        if ballast:
            self._backend.allocate(ballast, self._device).fill_(1)
        self.fill(None)
        bases = {block: memory.data_ptr() for block, memory in self._memory.items()}
        return self._backend.endpoint(), bases, self._backend.reach

    def why_not_free(self):
        return why_not_free(self._backend)

    def free(self):
        """How many bytes the driver or the kernel got back, and the memfds that are still open."""
        before = _in_use(self._device)
        self._memory = {}
        self._backend.free()
        torch.cuda.empty_cache()
        descriptors = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return before - _in_use(self._device), [name for name in descriptors if "memfd:kvrelay" in name]

    def fill(self, seed):
        for block, memory in self._memory.items():
            memory.copy_(torch.from_numpy(pattern(seed, block)))
            memory[:1].cpu()  # waits for a GPU

    def read(self, block, size=None):
        return self._memory[block][:size].cpu().numpy()

    def begin(self, endpoint, ranges=None):
        """Connects if need be, and writes, on a thread for that peer which has never touched the device."""

        def work():
            if endpoint not in self._connections:
                self._connections[endpoint] = self._backend.connect(endpoint)
            if ranges is not None:
                self._connections[endpoint].write(ranges)

        self._pending[endpoint] = self._threads.setdefault(endpoint, ThreadPoolExecutor(1)).submit(work)

    def is_finished(self, endpoint):
        return self._pending[endpoint].done()

    def finish(self, endpoint):
        self._pending.pop(endpoint).result()

    def write(self, endpoint, ranges=None):
        self.begin(endpoint, ranges)
        self.finish(endpoint)

    def disconnect(self, endpoint):
        self._threads.pop(endpoint).submit(self._connections.pop(endpoint).close).result()

    def has_exited(self, endpoint):
        return self._backend.has_exited(endpoint)

    def cpu_seconds(self):
        return time.process_time()

    def run(self, function, *arguments):
        return function(*arguments)


def pattern(seed, block):
    """What `fill` puts into a block: no zeros, or for no seed only zeros."""
    if seed is None:
        return np.zeros(SIZES[block], np.uint8)
    return np.frombuffer(np.random.default_rng(seed).bytes(SIZES[block]), np.uint8) | 1


def _in_use(device):
    return -torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.Process().memory_info().rss


def _serve(network, pipe):
    torch.set_num_threads(1)
    worker = _Worker()
    with network.enter() if network else nullcontext():
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(worker, method)(*arguments))
            except Exception as error:
                pipe.send(error)
