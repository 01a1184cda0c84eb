import numpy as np
import pytest
import torch

from kvrelay.engine.kv_memory import CacheStore
from kvrelay.engine.sizing import HostPageLayout
from kvrelay.node.host_memory import HostCopyStream, HostMemory
from kvrelay.protocol.pages import PageSet


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("widths", [(4096, 64), (4096, 24), (132,)])
def test_pages_of_any_size_come_back_bit_for_bit(widths, device):
    """Bytes of 255 are NaN in any float type, and must be kept too."""
    pools = [torch.randint(240, 256, (2, 3, 9, width), dtype=torch.uint8, device=device) for width in widths]
    before = [pool.clone() for pool in pools]
    layout = HostPageLayout.of([6 * sum(widths)])
    memory = HostMemory(layout.page_bytes, 4, pools[0].device)
    memory.add_segment()
    stream = HostCopyStream([CacheStore(pool, range(3), range(2), 0, {}) for pool in pools], memory, layout, 2)
    host, sources, destinations = np.array([[3, 0, 1], [5, 1, 2], [0, 8, 7]], np.int32)
    stream.copy(host, PageSet(sources), to_host=True)
    stream.copy(host, PageSet(destinations), to_host=False)
    for pool, expected in zip(pools, before, strict=True):
        expected[:, :, destinations.tolist()] = expected[:, :, sources.tolist()]
        assert torch.equal(pool, expected)
