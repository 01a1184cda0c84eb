"""The label in front of each stored page, which shows whether it is the page that was asked for, and whole."""

import struct
from hashlib import sha256

from xxhash import xxh3_64

from kvrelay.storage.base import Page

FORMAT_VERSION = 1

_HEADER = struct.Struct("<8sQ32s32sQQ")  # magic, version, identity, digest, the page's bytes, its checksum
LABEL_BYTES = _HEADER.size


class Labels:
    """Makes the header of each stored page, which shows whether it is the page that was asked for, and intact."""

    def __init__(self, identity: bytes, page_bytes: int) -> None:
        self._identity, self._page_bytes = sha256(identity).digest(), page_bytes
        # The prefix of each page's name, so that other models, heads and formats can keep their pages beside ours.
        self.family = sha256(struct.pack("<QQ", FORMAT_VERSION, page_bytes) + identity).hexdigest()[:16]

    def of(self, digest: bytes, page: Page) -> bytes:
        checksum = xxh3_64()
        checksum.update(page.data)  # which releases the GIL
        return _HEADER.pack(
            b"KVRELAY\0", FORMAT_VERSION, self._identity, digest, self._page_bytes, checksum.intdigest()
        )
