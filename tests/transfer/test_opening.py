"""Choosing a backend, its protocol and its adapters, and the one line that says why a choice cannot be met."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.backend import BackendOptions
from kvrelay.transfer.backends import adapters, backend_names, mooncake, nixl, open_backend
from tests.support.hosts import private_network
from tests.transfer.peers import Peer

CPU, GPU_1 = torch.device("cpu"), torch.device("cuda:1")


@pytest.fixture(autouse=True)
def sysfs(tmp_path, monkeypatch):
    """A host without adapters. Also keeps what the backends set for their libraries from later tests."""
    monkeypatch.setattr(adapters, "SYSFS", tmp_path / "infiniband")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return adapters.SYSFS


@pytest.fixture
def with_adapters(sysfs):
    for adapter in ("fake_0", "fake_1"):
        (sysfs / adapter / "ports" / "1").mkdir(parents=True)
    return sysfs


def use_sysfs(path):
    adapters.SYSFS = path


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pigeon", {}, "choose from local, mooncake, nixl"),
        ("local", {"protocol": "tcp"}, "--transfer-protocol tcp needs"),
        ("local", {"ib_device": "mlx5_0"}, "--ib-device needs"),
        ("mooncake", {"protocol": "ipc"}, "rdma or tcp"),
        ("mooncake", {"protocol": "rdma"}, "lists no adapter"),
        ("mooncake", {"host": "0.0.0.0"}, "peers cannot send"),
        ("nixl", {"protocol": "rdma"}, "lists no adapter"),
        ("nixl", {"ib_device": "mlx5_0"}, "lists no adapter"),
        ("nixl", {"protocol": "tcp", "ib_device": "mlx5_0"}, "is for RDMA"),
        ("nixl", {"host": "192.0.2.1"}, "no network interface"),
    ],
)
def test_what_cannot_be_had_is_a_start_error(name, options, message):
    with pytest.raises(StartupError, match=message):
        open_backend(name, BackendOptions(CPU, **options))


def test_mooncake_is_left_its_tuning_but_no_other_choice_of_transport():
    os.environ.clear()
    choices = ["MC_FORCE_HCA", "MC_FORCE_MNNVL", "MC_USE_TENT", "MC_USE_TEV1", "MC_USE_IPV6", "MC_TCP_PROTO"]
    os.environ.update(dict.fromkeys(choices, "1"), MC_TCP_LANES_PER_PEER="8")
    mooncake._configure("tcp", "127.0.0.1")
    assert os.environ == {"MC_FORCE_TCP": "1", "MC_TCP_LANES_PER_PEER": "8", "MC_LOG_LEVEL": "ERROR"}


@pytest.mark.parametrize("protocol", ["rdma", "tcp", "ipc"])
def test_a_cpu_node_has_the_transport_that_nixl_demands_on_a_host_with_a_gpu(protocol):
    nixl._configure(protocol, [], "127.0.0.1", CPU)
    assert "cuda_copy" in os.environ["UCX_TLS"].split(",")


@pytest.mark.parametrize("name", ["mooncake", "nixl"])
def test_adapters_that_the_library_cannot_use_never_mean_tcp(name, with_adapters):
    with private_network() as network:
        peer = Peer(network)
        try:
            peer.run(use_sysfs, with_adapters)
            with pytest.raises(StartupError, match="fake_0"):
                peer.start(name, BackendOptions(CPU, protocol="rdma"))
        finally:
            peer.kill()


@pytest.mark.parametrize(
    ("typed", "chosen"),
    [
        (None, ["fake_0", "fake_1"]),
        ("fake_1, fake_0", ["fake_1", "fake_0"]),
        ("0=fake_0,1=fake_1", ["fake_1"]),
        ("1=fake_0,1=fake_1", ["fake_0", "fake_1"]),
    ],
)
def test_each_gpu_gets_its_adapters(with_adapters, typed, chosen):
    assert adapters.choose_protocol(BackendOptions(GPU_1, protocol="rdma", ib_device=typed)) == ("rdma", chosen)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("fake_2", "no RDMA adapter fake_2: this host has fake_0, fake_1"),
        ("0=fake_0", "no adapter for GPU 1"),
        *[(typed, "is neither like") for typed in ("", "fake_0,", "1=fake_0,fake_1", "x=fake_0", "1=")],
    ],
)
def test_a_wrong_list_of_adapters_is_refused(with_adapters, typed, message):
    with pytest.raises(StartupError, match=message):
        adapters.choose_protocol(BackendOptions(GPU_1, ib_device=typed))


def test_unused_adapters_are_warned_of_unless_tcp_was_chosen(with_adapters, caplog):
    assert adapters.choose_protocol(BackendOptions(CPU, protocol="tcp")) == ("tcp", [])
    assert not caplog.text
    assert adapters.choose_protocol(BackendOptions(CPU)) == ("tcp", [])
    assert "fake_0, fake_1" in caplog.text


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (ModuleNotFoundError("mooncake"), "pip install '.[mooncake]'"),
        (ImportError("libibverbs.so.1: cannot open"), "apt install --no-install-recommends libibverbs1"),
        (ImportError("libcuda.so.1: cannot open"), "uninstall it, then pip install '.[mooncake]'"),
    ],
)
def test_a_mooncake_that_does_not_load_says_what_to_install(monkeypatch, error, cure):
    def fail(_name):
        raise error

    monkeypatch.setattr(mooncake, "importlib", SimpleNamespace(import_module=fail))
    with pytest.raises(StartupError) as caught:
        open_backend("mooncake", BackendOptions(CPU))
    assert str(caught.value).endswith(cure)


def test_a_mooncake_without_cuda_is_refused_for_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", SimpleNamespace(SUPPORT_CUDA=False))
    with pytest.raises(StartupError, match="mooncake-cuda13"):
        open_backend("mooncake", BackendOptions(GPU_1))


def test_a_missing_nixl_says_what_to_install(monkeypatch):
    monkeypatch.setattr(nixl, "find_spec", lambda _name: None)
    with pytest.raises(StartupError, match=r"pip install '\.\[nixl\]'"):
        open_backend("nixl", BackendOptions(CPU))


def test_a_third_party_backend_loads_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "pigeon_post.py").write_text("def make(options): return ('pigeon', options)")
    info = tmp_path / "pigeon_post-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: pigeon-post\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[kvrelay.transfer_backends]\npigeon = pigeon_post:make\nlocal = pigeon_post:make\nlost = lost_pigeon:make\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = BackendOptions(CPU)

    assert {"local", "pigeon"} <= set(backend_names())
    assert open_backend("pigeon", options) == ("pigeon", options)
    assert open_backend("local", options).reach.startswith("local")
    with pytest.raises(StartupError, match="No module named 'lost_pigeon'"):
        open_backend("lost", options)
