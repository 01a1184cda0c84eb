"""An executor that is ready has no kernel left to compile."""

import gc
from collections import defaultdict

import numpy as np
import pytest

from kvrelay.engine.layers.parallel import TensorParallelGroup
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.scheduler.step import Span
from tests.support.engine import executor_for, four_layers_of_the_8b, load


@pytest.fixture
def nothing_compiled(monkeypatch):
    """What earlier tests have compiled would hide a gap."""
    from triton.runtime.jit import JITFunction

    for kernel in [each for each in gc.get_objects() if type(each) is JITFunction]:
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8", "graphs"), [("auto", True), ("auto", False), ("fp8", False)])
def test_no_step_compiles_a_kernel(fp8, graphs, tmp_path, monkeypatch, nothing_compiled):
    from triton import knobs

    four_layers_of_the_8b("llama", tmp_path)
    monkeypatch.setattr(TensorParallelGroup, "supports_cuda_graph", graphs)
    model, memory, sizes = load(tmp_path, quantization=fp8, kv_dtype=fp8, max_sequences=256)
    runner, compiled = executor_for(model, memory, sizes), []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"]))

    random, pages = np.random.default_rng(0), np.arange(sizes.pages, dtype=np.int32)
    for _ in range(300):
        counts = [1] * random.integers(2 ** random.integers(9)) + [int(2 ** random.uniform(0, 11.9))]
        plan = [
            Span([5] * count, int(random.choice([0, 77])), pages, SamplingParams(1, 1.0, 0.9, 5)) for count in counts
        ]
        runner.launch(plan).result()
    assert not compiled
