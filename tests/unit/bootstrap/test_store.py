import asyncio

from kvrelay.bootstrap.store import LEASE_SECONDS, MemoryStore
from tests.support.fakes import record


def test_a_lease_lasts_while_it_is_renewed():
    store = MemoryStore()
    asyncio.run(store.put(record("a", "decode")))
    asyncio.run(store.put(record("b", "decode")))
    version = store.version

    asyncio.run(store.tick(3))
    asyncio.run(store.put(record("a", "decode")))
    assert store.version == version
    asyncio.run(store.tick(LEASE_SECONDS - 2))
    assert (list(store.records), store.version != version) == (["a"], True)


def test_a_new_directory_is_incomplete_for_one_lease():
    store = MemoryStore()
    asyncio.run(store.tick(LEASE_SECONDS - 1))
    assert not store.complete
    asyncio.run(store.tick(1))
    assert store.complete
