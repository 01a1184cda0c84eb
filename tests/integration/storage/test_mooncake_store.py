import json
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from hashlib import sha256

import psutil
import pytest

from chaos.live.hosts import Network
from kvrelay.node.cache_tiers import open_storage
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings
from kvrelay.storage.base import HEADER_BYTES, PageHeaders
from tests.support.cluster import eventually, frozen
from tests.support.mooncake_master import Master, has_ended, mooncake_master
from tests.support.stored_pages import PAGE_BYTES, page_of, prefix

RANK = """
import hashlib, json, sys
from kvrelay.settings import NodeSettings
from kvrelay.storage import mooncake_store as module
from tests.support.stored_pages import get, prefix, put

master, gib, identity, size = json.loads(sys.argv[1])
settings = NodeSettings(mooncake_store=master, mooncake_store_gib=gib)
model = hashlib.sha256(identity.encode()).hexdigest()[:16]
store = module.MooncakeStore(settings, model, identity.encode(), size, "127.0.0.1")
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


class Rank:
    """A process with the store open."""

    def __init__(self, stack, gib=1 / 16, identity="model", size=PAGE_BYTES):
        command = [sys.executable, "-c", RANK, json.dumps([Master.address, gib, identity, size])]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(self.process.kill)
        assert self("store.tier") == "EXTERNAL"

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or pytest.fail(self.process.stderr.read()))

    def put(self, name, pages=6):
        return self(f"put(store, prefix({name!r}, {pages}), size=size)")

    def get(self, name, pages=6):
        return self(f"get(store, prefix({name!r}, {pages}), size)")

    def count(self, name, pages=6):
        return self(f"store.count(prefix({name!r}, {pages}))")

    def client(self):
        (client,) = psutil.Process(self.process.pid).children()
        return client

    def end(self):
        """Its log. It must exit cleanly, and take its client with it."""
        client = self.client()
        _, log = self.process.communicate(timeout=20)
        assert self.process.returncode == 0, log
        eventually(lambda: has_ended(client), 20)
        return log


@contextmanager
def stopped(pid):
    """A signal takes a moment to reach every thread."""
    with frozen(pid):
        threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
        eventually(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))
        yield


def plant(values):
    code = (
        "import pickle, sys; from mooncake.store import MooncakeDistributedStore as Store; store = Store();"
        f"assert not store.setup('127.0.0.1', 'P2PHANDSHAKE', 0, 2**24, 'tcp', '', {Master.address!r});"
        "assert not any(store.put(key, value) for key, value in pickle.load(sys.stdin.buffer).items())"
    )
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(values), check=True, capture_output=True)


def test_ranks_share_right_pages_and_clear_only_their_own():
    with mooncake_master() as master, ExitStack() as stack:
        giver, taker, other = Rank(stack), Rank(stack, gib=0), Rank(stack, gib=0, identity="other", size=2**21)
        assert giver.put("a", 1100) == taker.count("a", 1200) == taker.get("a", 1200) == 1100
        assert taker.put("a", 1200) == giver.get("a", 1200) == 1200
        assert other.count("a") == other.get("a") == 0
        assert other.put("a", 20) == other.get("a", 20) == 20

        labels, whole = PageHeaders(b"model", PAGE_BYTES), HEADER_BYTES + PAGE_BYTES
        sizes = {"foreign": whole, "short": 10, "long": whole + 1}
        model = sha256(b"model").hexdigest()[:16]
        damaged = {
            f"{model}/{labels.namespace}/{prefix(name, 6)[3].hex()}": b"x" * size for name, size in sizes.items()
        }
        unnamed = {  # the keys of the first release have no model
            f"{labels.namespace}/{digest.hex()}": labels.of(digest, page_of(digest)) + page_of(digest).tobytes()
            for digest in prefix("unnamed", 4)
        }
        plant({f"kvrelay/{key}": value for key, value in (damaged | unnamed).items()})
        assert taker.count("unnamed") == taker.get("unnamed") == 4
        assert taker.put("unnamed") == giver.get("unnamed") == 6
        assert master.pages() == 1200 + 20 + len(damaged) + 6
        taker("len(store.take_evicted())")
        for name in sizes:
            giver.put(name)
            assert taker.get(name) == 3
            assert taker("[digest.hex() for digest in store.take_evicted()]") == [prefix(name, 6)[3].hex()]
            assert giver.put(name) == taker.get(name) == 6

        taker("store.set_identity(b'the next version')")
        assert taker.put("a") == 6
        assert taker("store.clear()")
        assert (giver.count("a"), giver.get("a"), other.get("a", 20)) == (0, 0, 20)
        assert master.pages() == 20
        assert taker.end().count("\n") == 1


@pytest.mark.long
def test_a_store_that_is_late_and_then_restarts_is_used_whenever_it_is_there():
    with mooncake_master(started=False) as master, ExitStack() as stack:
        rank = Rank(stack)
        for _ in range(2):
            assert rank.put("a") == rank.count("a") == rank.get("a") == 0
            master.start()
            eventually(lambda: rank.put("a") == rank.get("a") == 6)
            master.kill()
        assert rank.end().count("is not available") == 1


@pytest.mark.long
def test_a_frozen_master_costs_misses_and_a_clear_is_made_up_for():
    with mooncake_master() as master, ExitStack() as stack:
        rank = Rank(stack)
        assert rank.put("a") == 6
        with stopped(master.process.pid):
            assert rank.get("a") == rank.count("a") == rank.put("b") == 0
            assert not rank("store.clear()")
        assert rank.get("a") == 0
        eventually(lambda: rank.put("b") == rank.get("b") == 6)
        assert rank.get("a") == 0
        with stopped(master.process.pid):
            assert rank.get("b") == 0
            rank.end()


@pytest.mark.long
def test_a_client_that_freezes_or_dies_costs_misses_and_is_replaced():
    with mooncake_master("--client_ttl=3"), ExitStack() as stack:
        giver, taker = Rank(stack), Rank(stack, gib=0)
        assert giver.put("a") == taker.get("a") == 6
        with stopped(giver.client().pid):
            assert taker.get("a") == giver.count("a", 5000) == giver.put("b") == 0
        eventually(lambda: giver.put("a") == taker.get("a") == 6)

        (client := giver.client()).kill()
        eventually(lambda: has_ended(client))
        assert giver.get("a") == taker.get("a") == 0
        eventually(lambda: giver.put("a") == taker.get("a") == 6)

        giver("setattr(module, '_STUCK_SECONDS', 0)")
        with stopped(giver.client().pid):
            assert giver.get("a") == 0
            eventually(lambda: giver.put("b") == giver.get("b") == 6)


@pytest.mark.long
def test_a_full_store_evicts_old_pages_for_new():
    with mooncake_master("--default_kv_lease_ttl=200"), ExitStack() as stack:
        rank = Rank(stack, size=2**21)
        for name in range(12):  # 144 MiB, in a store of 64
            eventually(lambda name=name: rank.put(name) == rank.get(name) == 6)
        assert rank.count(0) < 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mooncake_store": "master"}, "--mooncake-store 'master' is not HOST:PORT"),
        ({"mooncake_store_gib": 0.001}, "--mooncake-store-gib must be"),
        ({"ib_device": "absent_0"}, "--ib-device"),
        ({}, r"No module named.*pip install '\.\[mooncake\]'"),
    ],
    ids=["address", "size", "adapter", "package"],
)
def test_what_cannot_work_is_refused_at_the_start(tmp_path, monkeypatch, flags, message):
    (tmp_path / "mooncake.py").touch()  # hides the package
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (work := tmp_path / "work").mkdir()
    (work / "msgspec.py").touch()  # hides nothing, as the working folder is not searched
    monkeypatch.chdir(work)
    with pytest.raises(StartupError, match=message):
        open_storage(NodeSettings(**{"mooncake_store": Master.address} | flags), b"", PAGE_BYTES, "127.0.0.1")


@pytest.mark.long
def test_a_client_on_loopback_listens_on_no_other_interface():
    with mooncake_master(), ExitStack() as stack:
        Network("/proc/thread-self/ns/net").ip("link add outer up type bridge", "address add 10.77.0.1/24 dev outer")
        rank = Rank(stack)
        assert rank.put("a") == 6
        ports = [each.laddr.port for each in rank.client().net_connections() if each.status == psutil.CONN_LISTEN]
        assert len(ports) >= 2
        for port in ports:
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("10.77.0.1", port), 30)
