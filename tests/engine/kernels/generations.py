import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from kvrelay.engine.kernels import overlap


@contextmanager
def as_generation(major):
    """Makes the kernels choose the code that they would on a card of this generation."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("kvrelay.engine.kernels.") and hasattr(module, "generation"):
                stack.enter_context(patch.object(module, "generation", lambda _: major))
        overlap.early_launch.cache_clear()
        stack.callback(overlap.early_launch.cache_clear)
        yield
