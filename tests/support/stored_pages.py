"""Pages whose bytes follow from their digests, so that any process can tell a right one from a wrong one."""

from hashlib import sha256

import numpy as np

PAGE_BYTES = 4000  # with its label, one block of a disk


def prefix(name, pages):
    return [sha256(f"{name} {number}".encode()).digest() for number in range(pages)]


def page_of(digest, size=PAGE_BYTES):
    return np.frombuffer(bytearray(digest + b"odd") * (size // 35 + 1), np.uint8)[:size]


def put(storage, digests, size=PAGE_BYTES):
    return storage.put(digests, [page_of(digest, size) for digest in digests])


def get(storage, digests, size=PAGE_BYTES):
    """How many were read. Each of them must be right."""
    into = np.zeros((len(digests), size), np.uint8)
    found = storage.get(digests, list(into))
    for digest, page in zip(digests[:found], into, strict=False):
        assert np.array_equal(page, page_of(digest, size))
    return found
