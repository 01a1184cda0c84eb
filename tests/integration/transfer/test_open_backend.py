"""Choosing a backend, its protocol and its RDMA NICs, and the error that says why a choice cannot be met."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from kvrelay.engine.devices import explain_out_of_memory
from kvrelay.protocol.errors import StartupError
from kvrelay.transfer.backend import BackendOptions, TransferError
from kvrelay.transfer.backends import backend_names, mooncake, nics, nixl, open_backend
from tests.integration.transfer.peers import Peer
from tests.support.hosts import private_network

CPU, GPU_1 = torch.device("cpu"), torch.device("cuda:1")


@pytest.fixture(autouse=True)
def sysfs(tmp_path, monkeypatch):
    """A host without adapters. Also keeps what the backends set for their libraries from later tests."""
    monkeypatch.setattr(nics, "SYSFS", tmp_path / "class/infiniband")
    monkeypatch.setattr(nics, "DEVICE_FILES", tmp_path / "dev")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return nics.SYSFS


@pytest.fixture
def with_nics(sysfs):
    for adapter in ("fake_0", "fake_1"):
        (sysfs / adapter / "ports" / "1").mkdir(parents=True)
    return sysfs


def use_sysfs(path):
    nics.SYSFS = path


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
def test_nics_that_the_library_cannot_use_never_mean_tcp(name, with_nics):
    with private_network() as network:
        peer = Peer(network)
        try:
            peer.run(use_sysfs, with_nics)
            with pytest.raises(StartupError, match="fake_0"):
                peer.start(name, BackendOptions(CPU, protocol="rdma"))
        finally:
            peer.kill()


@pytest.mark.parametrize(
    ("ib_device", "chosen"),
    [
        (None, ["fake_0", "fake_1"]),
        ("fake_1, fake_0", ["fake_1", "fake_0"]),
        ("0=fake_0,1=fake_1", ["fake_1"]),
        ("1=fake_0,1=fake_1", ["fake_0", "fake_1"]),
    ],
)
def test_each_gpu_gets_its_nics(with_nics, ib_device, chosen):
    assert nics.choose_protocol(BackendOptions(GPU_1, protocol="rdma", ib_device=ib_device)) == ("rdma", chosen)


@pytest.mark.parametrize(
    ("ib_device", "message"),
    [
        ("fake_2", "no RDMA adapter fake_2: this host has fake_0, fake_1"),
        ("0=fake_0", "no adapter for GPU 1"),
        *[(ib_device, "is neither like") for ib_device in ("", "fake_0,", "1=fake_0,fake_1", "x=fake_0", "1=")],
    ],
)
def test_a_wrong_list_of_nics_is_refused(with_nics, ib_device, message):
    with pytest.raises(StartupError, match=message):
        nics.choose_protocol(BackendOptions(GPU_1, ib_device=ib_device))


def plug_in(sysfs, place, numa_node, adapter=None, gigabits=400, state="4: ACTIVE", is_given=True):
    """A PCI device in the mock of /sys. `place` is its root complex, its bridges and itself."""
    root = sysfs.parents[1]
    (folder := root / "devices" / place).mkdir(parents=True)
    (folder / "numa_node").write_text(f"{numa_node}\n")
    (root / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "bus/pci/devices" / folder.name).symlink_to(folder)
    if adapter:
        (port := sysfs / adapter / "ports/1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text(f"{gigabits} Gb/sec (4X)\n")
        (sysfs / adapter / "device").symlink_to(folder)
        (folder / "infiniband_verbs" / f"uverbs_{adapter}").mkdir(parents=True)
        if is_given:
            (root / "dev" / f"uverbs_{adapter}").mkdir(parents=True)


@pytest.mark.parametrize(
    ("changes", "chosen"),
    [
        ({}, ["near"]),
        ({"near_slow": {"gigabits": 400}}, ["near", "near_slow"]),
        ({"near": {"state": "1: DOWN"}}, ["near_slow"]),
        ({"near": {"is_given": False}, "near_slow": None}, ["same_root"]),
        ({"near": None, "near_slow": None, "same_root": None}, ["same_numa"]),
        ({"near": None, "near_slow": None, "same_root": None, "same_numa": None}, ["far"]),
    ],
)
def test_by_default_a_gpu_gets_the_nearest_nics_that_work(sysfs, changes, chosen, monkeypatch):
    card = SimpleNamespace(pci_domain_id=0, pci_bus_id=0x1B, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {GPU_1: card}.get)
    plug_in(sysfs, "pci0000:10/port_a/switch/down_0/0000:1b:00.0", 0)
    for name, place, numa_node, gigabits in (
        ("near", "pci0000:10/port_a/switch/down_1/0000:1c:00.0", 0, 400),
        ("near_slow", "pci0000:10/port_a/switch/down_2/0000:1d:00.0", 0, 100),
        ("same_root", "pci0000:10/port_b/0000:1e:00.0", 0, 800),
        ("same_numa", "pci0000:11/port_a/0000:2a:00.0", 0, 200),
        ("far", "pci0000:90/port_a/0000:9a:00.0", 1, 800),
    ):
        if (change := changes.get(name, {})) is not None:
            plug_in(sysfs, place, numa_node, name, **{"gigabits": gigabits} | change)
    assert nics.choose_protocol(BackendOptions(GPU_1, protocol="rdma")) == ("rdma", chosen)
    assert nics.choose_protocol(BackendOptions(GPU_1, ib_device="far")) == ("rdma", ["far"])
    assert "far" in nics.choose_protocol(BackendOptions(CPU, protocol="rdma"))[1]


@pytest.fixture
def engine(with_nics, monkeypatch):
    """A mock of Mooncake's engine for CUDA, which has the environment that it was made in."""
    engine = Mock(**{"initialize.return_value": 0, "get_local_topology.return_value": '"fake_0"'})

    def make():
        engine.environment = dict(os.environ)
        return engine

    monkeypatch.setitem(sys.modules, "mooncake.engine", SimpleNamespace(SUPPORT_CUDA=True, TransferEngine=make))
    return engine


@pytest.mark.parametrize(
    ("module", "given", "value"),
    [(None, None, "0"), ("nvidia_peermem", None, "1"), ("nv_peer_mem", None, "1"), ("nvidia_peermem", "0", "0")],
)
def test_mooncake_registers_by_dma_buf_where_the_kernel_lacks_nvidia_peermem(engine, sysfs, module, given, value):
    (sysfs.parents[1] / "module" / (module or "nvidia")).mkdir(parents=True)
    os.environ.update({"WITH_NVIDIA_PEERMEM": given} if given else {})
    open_backend("mooncake", BackendOptions(GPU_1, protocol="rdma"))
    assert engine.environment["WITH_NVIDIA_PEERMEM"] == value


@pytest.mark.parametrize(("batch", "status"), [(7, -1), (0, 0)])
def test_a_write_that_fails_under_mooncake_s_rdma_is_not_sent_again_and_may_still_land(engine, batch, status):
    engine.configure_mock(register_memory=lambda *_: 0, batch_transfer_sync_write=lambda *_: 0)  # its resend succeeds
    engine.get_batch_transfer_status.return_value = 0
    backend = open_backend("mooncake", BackendOptions(CPU, protocol="rdma"))
    address = backend.allocate(64, CPU).data_ptr()
    connection = backend.connect(backend.endpoint())
    engine.batch_transfer_async_write, engine.get_batch_transfer_status = Mock(return_value=batch), lambda _: status
    with pytest.raises(TransferError) as caught:
        connection.write(np.array([(address, address, 64)]))
    assert (caught.value.may_still_land, engine.batch_transfer_async_write.call_count) == (True, 1)


@pytest.mark.parametrize(
    ("protocol", "given", "value"), [("rdma", None, "n"), ("rdma", "y", "y"), ("tcp", None, None), ("ipc", None, None)]
)
def test_nixl_s_rdma_does_not_give_way_to_copies_through_the_host(protocol, given, value):
    os.environ.update({"UCX_PROTO_EMULATION_ENABLE": given} if given else {})
    nixl._configure(protocol, [], "127.0.0.1", GPU_1)
    assert os.environ.get("UCX_PROTO_EMULATION_ENABLE") == value


@pytest.fixture
def driver_blocks(monkeypatch):
    """The blocks that were asked of a mock of the CUDA driver. They are in host memory."""
    blocks = []

    def allocate(size, _device):
        if size > 2**30:
            raise OSError("cuMemAlloc_v2 gave CUDA_ERROR_OUT_OF_MEMORY")
        blocks.append(Mock(memory=torch.empty(size, dtype=torch.uint8), handle=b""))
        return blocks[-1]

    monkeypatch.setattr("kvrelay.transfer.backend.GpuBlock", allocate)
    monkeypatch.setattr("kvrelay.transfer.backends.cuda_ipc.copy_ranges", Mock())
    return blocks


@pytest.mark.parametrize("name", ["local", "mooncake"])
def test_a_gpu_s_pool_comes_from_the_driver_in_whole_pages_and_goes_back_to_it(name, engine, driver_blocks):
    engine.register_memory = engine.unregister_memory = lambda *_: 0
    backend = open_backend(name, BackendOptions(GPU_1))
    memory = backend.allocate(1000, GPU_1)
    [block] = driver_blocks
    assert (memory.data_ptr(), len(memory), len(block.memory)) == (block.memory.data_ptr(), 1000, 2**21)
    with pytest.raises(StartupError, match="lower --kv-tokens"), explain_out_of_memory(GPU_1):
        backend.allocate(2**40, GPU_1)
    backend.free()
    block.free.assert_called_once()


def test_unused_nics_are_warned_of_unless_tcp_was_chosen(with_nics, caplog):
    assert nics.choose_protocol(BackendOptions(CPU, protocol="tcp")) == ("tcp", [])
    assert not caplog.text
    assert nics.choose_protocol(BackendOptions(CPU)) == ("tcp", [])
    assert "fake_0, fake_1" in caplog.text


@pytest.mark.parametrize(
    ("error", "hint"),
    [
        (ModuleNotFoundError("mooncake"), "pip install '.[mooncake]'"),
        (ImportError("libibverbs.so.1: cannot open"), "apt install --no-install-recommends libibverbs1"),
        (ImportError("libcuda.so.1: cannot open"), "uninstall it, then pip install '.[mooncake]'"),
    ],
)
def test_a_mooncake_that_does_not_load_says_what_to_install(monkeypatch, error, hint):
    def fail(_name):
        raise error

    monkeypatch.setattr(mooncake, "importlib", SimpleNamespace(import_module=fail))
    with pytest.raises(StartupError) as caught:
        open_backend("mooncake", BackendOptions(CPU))
    assert str(caught.value).endswith(hint)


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
