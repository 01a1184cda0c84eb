"""Starts the cluster under test, on this host or with each process in a network namespace of its own."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import aiohttp
import psutil

from chaos.live.hosts import Host, hosts, private_network
from kvrelay.launch.child import ChildProcess
from kvrelay.net.ports import reserve_port
from kvrelay.net.router_client import read_cluster
from kvrelay.protocol.addresses import url
from kvrelay.protocol.directory import AssignedRole
from kvrelay.protocol.errors import OperatorError
from kvrelay.settings import DEFAULT_BOOTSTRAP_PORT, DEFAULT_PORT

_NODE_FLAGS = {"device": "cpu", "dtype": "float32", "threads": 1, "kv_tokens": 2048, "local_prefill_below": 0}
_NODE_FLAGS |= {"max_sequences": 16, "step_tokens": 96}  # so that the longer prompts leave in chunks


@dataclass(frozen=True, slots=True)
class ClusterSpec:
    model: Path
    prefill: int
    decode: int
    tp: int
    transfer: str
    checksum: bool
    environment: dict[str, str]
    # The rest need a cluster on one host.
    flags: dict[str, Any] = field(default_factory=dict)  # of `kvrelay up`
    auto_roles: bool = False  # the decode nodes are started by `--nodes`
    key_file: Path | None = None
    named_model: Path | None = None  # served beside `model`, under its folder's name

    @property
    def nodes(self) -> list[str]:
        kind = "node" if self.auto_roles else "decode"
        own = [f"prefill-{n}" for n in range(self.prefill)] + [f"{kind}-{n}" for n in range(self.decode)]
        return own + self.named_nodes

    @property
    def named_nodes(self) -> list[str]:
        return ["prefill-named", "decode-named-0", "decode-named-1"] if self.named_model else []

    @property
    def node_flags(self) -> dict[str, Any]:
        return _NODE_FLAGS | {"model": self.model, "transfer": self.transfer, "kv_checksum": self.checksum}


@dataclass(slots=True)
class LiveCluster:
    layout: ClusterSpec
    url: str
    log: Path  # shared by all processes
    hosts: dict[str, Host] = field(default_factory=dict)  # by process name, if they run on separate hosts
    children: list[ChildProcess] = field(default_factory=list)
    _secret: str = field(default_factory=secrets.token_hex)

    async def read(self) -> dict[str, Any]:
        """The router's `/cluster`, or an empty cluster while the router does not answer."""
        try:
            return await read_cluster(self.url, self._secret)
        except OperatorError:
            return {"nodes": [], "bootstrap": {"pid": None}}

    async def assign(self, node: str, role: AssignedRole) -> None:
        """Gives a node of a pool a role. It may be refused, as the node may be dead."""
        headers = {"Authorization": f"Bearer {self._secret}"}
        async with aiohttp.request(
            "POST", f"{self.url}/cluster/nodes/{node}/role", json={"role": role}, headers=headers
        ):
            pass

    def keep_named_nodes(self, bootstrap: str) -> None:
        """Joins the named model's nodes to the running cluster, and restarts those that have died, as `up` its own."""
        layout, started = self.layout, {child.name: child for child in self.children}
        for node in layout.named_nodes:
            if node not in started:
                assert layout.named_model is not None
                flags = layout.node_flags | {"model": layout.named_model, "model_name": layout.named_model.name}
                self.start(node.partition("-")[0], bootstrap=bootstrap, node_id=node, tp=layout.tp, **flags)
            elif started[node].process.poll() is not None:
                with _standard_error_to(self.log):
                    started[node].restart_when_due()

    def exit_reasons(self) -> list[str]:
        """Why each dead child that nothing restarts has exited."""
        dead = (child for child in self.children if child.process.poll() is not None)
        return [child.exit_reason() for child in dead if child.name not in self.layout.named_nodes]

    def processes(self) -> dict[psutil.Process, str]:
        """All running kvrelay processes, with their names."""
        found = {}
        for child in self.children:
            if child.process.poll() is None:
                root = psutil.Process(child.process.pid)
                for process in (root, *root.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        found[process] = _name(process.cmdline())
        return {process: name for process, name in found.items() if name}

    def start(self, command: str, **flags: Any) -> None:
        flags |= {"admin_key": self._secret, "cluster_secret": self._secret}
        with patch.dict(os.environ, self.layout.environment), _standard_error_to(self.log):
            self.children.append(ChildProcess(flags.get("node_id", command), command, flags))

    def close(self) -> None:
        """Kills the children. The kernel then kills what they have started."""
        for child in self.children:
            child.kill()


@contextmanager
def on_one_host(layout: ClusterSpec, log: Path) -> Iterator[LiveCluster]:
    """`kvrelay up`, which restarts what dies."""
    with ExitStack() as stack:
        if layout.transfer == "mooncake":  # it listens on every interface
            stack.enter_context(private_network())
        port = stack.enter_context(reserve_port("127.0.0.1"))
        cluster = LiveCluster(layout, url("http", "127.0.0.1", port), log)
        stack.callback(cluster.close)
        sizes = {"prefill": layout.prefill, "decode": layout.decode, "prefill_tp": layout.tp, "decode_tp": layout.tp}
        sizes = {"nodes": layout.decode, "decode_tp": layout.tp} if layout.auto_roles else sizes
        cluster.start("up", port=port, key_file=layout.key_file, **sizes | layout.node_flags | layout.flags)
        yield cluster


@contextmanager
def on_separate_hosts(layout: ClusterSpec, log: Path) -> Iterator[LiveCluster]:
    """Gives each process a host. The caller moves to the router's, so that no partition separates clients from it."""
    parts = ["router", "bootstrap", *layout.nodes]
    with hosts(len(parts)) as made, ExitStack() as stack:
        front, directory, *_ = made
        cluster = LiveCluster(layout, url("http", front.ipv4, DEFAULT_PORT), log, dict(zip(parts, made, strict=True)))
        stack.callback(cluster.close)
        joining = {"bootstrap": url("http", directory.ipv4, DEFAULT_BOOTSTRAP_PORT), "model": layout.model}
        flags = {node: joining | layout.node_flags | {"node_id": node, "tp": layout.tp} for node in layout.nodes}
        flags |= {"router": joining | {"port": DEFAULT_PORT}, "bootstrap": {"port": DEFAULT_BOOTSTRAP_PORT}}
        for part, host in cluster.hosts.items():
            with host.enter():
                cluster.start(part.partition("-")[0], host=host.ipv4, **flags[part])
        with front.enter():
            yield cluster


def _name(arguments: list[str]) -> str:
    """The name of a kvrelay process, from its command line. Empty for any other process, or one that has ended."""
    if "kvrelay" not in arguments:
        return ""
    command, *flags = arguments[arguments.index("kvrelay") + 1 :]
    values = dict(flag.partition("=")[::2] for flag in flags)
    return values.get("--node-id", command) + (f" rank {values['--local-rank']}" if "--local-rank" in values else "")


@contextmanager
def _standard_error_to(path: Path) -> Iterator[None]:
    """Redirects standard error, which a child process inherits for its log."""
    sys.stderr.flush()
    with path.open("ab") as log, open(os.dup(2), "wb") as ours:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(ours.fileno(), 2)
