"""Reads features that a client has computed with the model's encoder, and sends in place of a medium."""

from io import BytesIO

import numpy as np

from kvrelay.checkpoint.encoders import MediaEncoder
from kvrelay.protocol.extras import MAX_MAGNITUDE
from kvrelay.router.media.jobs import Unfit


def blocks_of(file: bytes, encoder: MediaEncoder) -> list[tuple[bytes, int]]:
    """Splits precomputed encoder output, a .npy file, into pieces: each one's data, and its number of rows."""
    try:
        array = np.lib.format.read_array(BytesIO(file), allow_pickle=False)
    except ValueError:
        raise Unfit("must be a whole .npy file of numbers; pickles, as from `torch.save`, are never read") from None
    if array.dtype.kind != "f" or array.ndim < 2 or array.shape[-1] != encoder.output_size or not array.size:
        raise Unfit(f"must have rows of {encoder.output_size} floats, not {array.dtype.name} in shape {array.shape}")
    if not np.abs(array).max() <= MAX_MAGNITUDE:
        raise Unfit(f"has values that are not within ±{MAX_MAGNITUDE}")
    rows = array.reshape(-1, encoder.output_size).astype("<f4")
    blocks = np.split(rows, range(encoder.most_rows, len(rows), encoder.most_rows))
    return [(block.tobytes(), len(block)) for block in blocks]
