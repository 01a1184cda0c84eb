from kvrelay.bootstrap.store import LEASE_SECONDS, MemoryStore
from tests.support.fakes import record


def test_a_lease_lasts_while_it_is_renewed():
    store = MemoryStore(0)
    store.put(record("a", "decode"), 0)
    store.put(record("b", "decode"), 0)
    version = store.version

    store.put(record("a", "decode"), 3)
    assert store.version == version
    store.expire(LEASE_SECONDS + 1)
    assert (list(store.records), store.version != version) == (["a"], True)


def test_a_new_directory_is_incomplete_for_one_lease():
    store = MemoryStore(100)
    store.expire(100 + LEASE_SECONDS - 1)
    assert not store.complete
    store.expire(100 + LEASE_SECONDS)
    assert store.complete
