from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from kvrelay.engine.kernels import attention, expert_product, latent_attention, linear, overlap, prefill_attention


@contextmanager
def as_generation(major):
    """Makes the kernels choose the code that they would on a card of this generation."""
    with ExitStack() as stack:
        for module in (attention, expert_product, latent_attention, linear, overlap, prefill_attention):
            stack.enter_context(patch.object(module, "generation", lambda _: major))
        overlap.early_launch.cache_clear()
        stack.callback(overlap.early_launch.cache_clear)
        yield
