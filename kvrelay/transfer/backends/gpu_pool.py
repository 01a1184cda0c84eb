"""GPU memory for a KV pool, from the driver and not from torch's allocator.

Under `expandable_segments` or `backend:cudaMallocAsync`, torch's memory cannot be shared by CUDA IPC or be registered
for RDMA as one piece.
"""

import torch

from kvrelay.protocol.errors import OperatorError
from kvrelay.weight_sync.shared_memory import GpuBlock

_GPU_PAGE_BYTES = 2**21  # a dma-buf is exported for the whole allocation, whose size must be of whole pages


def allocate_on_gpu(size: int, device: torch.device) -> GpuBlock:
    """Allocates at least `size` bytes for a KV pool, from the CUDA driver and not from torch's allocator.

    Under `expandable_segments` or `backend:cudaMallocAsync`, torch's memory cannot be shared by CUDA IPC or be
    registered for RDMA as one piece.
    """
    try:
        return GpuBlock(-(-size // _GPU_PAGE_BYTES) * _GPU_PAGE_BYTES, device)
    except OSError as error:
        if "OUT_OF_MEMORY" in str(error):
            raise torch.OutOfMemoryError(str(error)) from error
        raise OperatorError(f"cannot allocate {size} bytes on {device} for transfers: {error}") from error
