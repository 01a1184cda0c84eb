"""The other end of a weight sync, in a process of its own, and the tensors that both ends know."""

import os
import signal
from contextlib import contextmanager

import psutil
import torch

from tests.support import forks
from tests.support.cluster import eventually


def weights(seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    made = {
        "norm": torch.randn(33, generator=generator),
        "embedding": torch.randn(700, 129, generator=generator).bfloat16(),
        "transposed": torch.randn(40, 7, generator=generator).half().T,
        "quantized": torch.randn(16, 16, generator=generator).to(torch.float8_e4m3fn),
        "scale": torch.randn((), generator=generator),
        "empty": torch.zeros(0, 4),
        "counts": torch.randint(2**40, (5,), generator=generator),
    }
    return [(name, tensor.to(device)) for name, tensor in made.items()]


def contents(named_tensors):
    """What can be compared and sent through a pipe. Each tensor is read before the next is asked for."""
    return [
        (name, t.dtype, tuple(t.shape), t.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        for name, t in named_tensors
    ]


class Other:
    def __init__(self, function, arguments):
        self._pipe, theirs = forks.context.Pipe()
        self.process = forks.context.Process(target=_run, args=(theirs, function, arguments), daemon=True)
        self.process.start()
        theirs.close()
        self.next()  # it has imported all that it needs

    def next(self):
        """What the function yields next."""
        assert self._pipe.poll(90), "the other process hangs"
        result = self._pipe.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.process.kill()
        self.process.join()


@contextmanager
def other(function, *arguments):
    """Runs a generator function, and then lives on."""
    made = Other(function, arguments)
    try:
        yield made
    finally:
        made.kill()


def _run(pipe, function, arguments):
    torch.set_num_threads(1)
    pipe.send(None)
    try:
        for result in function(*arguments):
            pipe.send(result)
    except Exception as error:
        pipe.send(error)
    pipe.poll(300)
