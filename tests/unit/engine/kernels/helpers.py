"""MERGED: needs a docstring."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from kvrelay.engine.kernels import pdl
from kvrelay.engine.kernels.gemm.splitk import GATE_INTERLEAVE


def interleaved(gate_then_up):
    """Interleaves the gate and up halves of a weight, its scales or its bias, as the kernels expect."""
    return gate_then_up.reshape(2, -1, GATE_INTERLEAVE.value, *gate_then_up.shape[1:]).transpose(0, 1).flatten(0, 2)


@contextmanager
def as_generation(major):
    """Makes the kernels choose the code that they would on a card of this generation."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("kvrelay.engine.kernels.") and hasattr(module, "generation"):
                stack.enter_context(patch.object(module, "generation", lambda _: major))
        pdl.pdl_options.cache_clear()
        stack.callback(pdl.pdl_options.cache_clear)
        yield
