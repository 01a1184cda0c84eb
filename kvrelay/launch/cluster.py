"""A whole cluster on this host: starts, supervises and stops its router, bootstrap server and nodes."""

import os
import secrets
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from http.client import HTTPConnection, HTTPSConnection
from itertools import accumulate, islice
from pathlib import Path

from kvrelay.bootstrap.store import init_state_file
from kvrelay.checkpoint.hubs import plain_name
from kvrelay.checkpoint.parallel_config import ParallelConfig
from kvrelay.checkpoint.saved_model import find_and_validate
from kvrelay.launch.child import ChildProcess, report_ready
from kvrelay.launch.placement import choose_nodes, find_devices, merge_rank_settings, place_ranks, threads_per_rank
from kvrelay.launch.validate_args import validate_node_args
from kvrelay.net.events_config import KvEventsConfig
from kvrelay.net.ports import reserve_port
from kvrelay.net.tls import own_child_context, server_context
from kvrelay.protocol.addresses import from_this_host, url
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import (
    ClusterSettings,
    LogFormat,
    NodeSettings,
    RankSettings,
    RouterSettings,
    TimingSettings,
    TlsSettings,
)

_STOP_SECONDS = 5.0  # for a process that has no requests left


class LocalCluster:
    """A context manager: inside it the cluster is ready, and after it no child is left."""

    def __init__(
        self,
        cluster: ClusterSettings,
        node: NodeSettings,
        router: RouterSettings,
        host: str,
        port: int,
        timing: TimingSettings | None = None,
        secret: str | None = None,
        log_format: LogFormat = "text",
    ) -> None:
        validate_node_args(node)
        server_context(router)  # a bad certificate is refused before the model is downloaded
        if node.memory is not None and cluster.memory_share != ClusterSettings.memory_share:
            raise StartupError("give --memory or --memory-share, not both")
        self._events = KvEventsConfig.parse(node.kv_events_config)
        self._events.resolved(host)
        self._cluster, self._node, self._router, self._timing = cluster, node, router, timing or TimingSettings()
        self._secret = (secret or "").strip() or secrets.token_hex(32)
        self._ports = ExitStack()  # held until the end, as a server may restart
        self._port, self._bootstrap_port = (self._ports.enter_context(reserve_port(host, each)) for each in (port, 0))
        state = os.memfd_create("kvrelay-desired-state")  # it outlasts our children, and ends with us
        self._ports.callback(os.close, state)
        self._state_file = Path(f"/proc/{os.getpid()}/fd/{state}")
        init_state_file(self._state_file)
        self._host, self._log_format = host, log_format
        self.url = url("https" if router.tls_cert else "http", from_this_host(host), self._port)
        self._servers: list[ChildProcess] = []  # the router, then the bootstrap server
        self._nodes: list[ChildProcess] = []

    def __enter__(self) -> "LocalCluster":
        try:
            self._start()
            self._wait_until_ready()
            report_ready(self.url)
        except KeyboardInterrupt:  # the router may be serving already
            self.__exit__()
            raise
        except BaseException:
            self._kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """Stops the router first: once its streams have ended, no node has any work left."""
        try:
            _stop(self._servers[:1], self._timing.drain_seconds + _STOP_SECONDS)
            _stop(self._nodes, _STOP_SECONDS)
            _stop(self._servers[1:], _STOP_SECONDS)
        finally:
            self._kill()

    def supervise(self) -> None:
        """Restarts any child that exits, until it is interrupted."""
        while True:
            time.sleep(0.25)
            for child in self._servers + self._nodes:
                if child.process.poll() is not None:
                    child.restart_when_due()

    def _start(self) -> None:
        size, devices = self._cluster, find_devices(self._node.device)
        counts, node = choose_nodes(size, self._node, devices)
        replicas = [size.layout(role)["dp"] for role, count in counts.items() for _ in range(count)]
        by_replica = self._events.for_nodes(sum(replicas))
        events_configs = [by_replica[first] for first in accumulate(replicas[:-1], initial=0)]
        # Downloaded and validated once, here, and not by every child at the same time.
        (folder, config, _), _ = find_and_validate(self._node)
        nodes = {
            f"{role}-{n}": RankSettings(**size.layout(role))  # type: ignore[arg-type]
            for role, count in counts.items()
            for n in range(count)
        }
        for ranks in set(nodes.values()):
            ParallelConfig.of(ranks).rank_config(config)
        common = {"cluster_secret": self._secret, "host": self._host, "log_format": self._log_format}
        bootstrap = url("http", from_this_host(self._host), self._bootstrap_port)
        joining = common | asdict(self._timing) | {"bootstrap": bootstrap, "revision": None}  # they get a folder

        served_name = self._router.served_model_name or plain_name(self._node.model)
        flags = asdict(replace(self._router, served_model_name=served_name))
        flags |= {"port": self._port, "model": folder, "wait_for_nodes": sum(replicas)}
        self._servers.append(ChildProcess("router", "router", joining | flags))
        state_file = None if os.environ.get("KVRELAY_ETCD") else self._state_file
        flags = {"port": self._bootstrap_port, "state_file": state_file} | asdict(TlsSettings())
        self._servers.append(ChildProcess("bootstrap", "bootstrap", common | flags))

        node = replace(node, model=str(folder))
        placed = iter(place_ranks(node, sum(ranks.size for ranks in nodes.values()), devices, size.memory_share))
        for (name, ranks), events in zip(nodes.items(), events_configs, strict=True):
            role = name.partition("-")[0]
            flags = {"port": 0, "advertise_host": from_this_host(self._host), "node_id": name} | size.layout(role)
            if size.nodes:
                flags |= {"node_id": (name := name.replace(role, "node")), "auto_role": True}
            own = merge_rank_settings(list(islice(placed, ranks.size)))
            flags |= asdict(own.without_expert_parallelism() if ranks.dp == 1 < max(replicas) else own)
            if role == "prefill" and ranks.size > ranks.tp:  # it could keep no target, even if it were made to decode
                flags["target_itl"] = None
            flags["kv_events_config"] = self._node.kv_events_config and events
            # Each role has all the cores to share out: prefill comes in bursts, and would leave its half idle.
            flags["threads"] = threads_per_rank(self._node, ranks.size * counts[role])
            self._nodes.append(ChildProcess(name, role, joining | flags))

    def _wait_until_ready(self) -> None:
        while not self._is_ready():
            for child in self._servers + self._nodes:
                if child.process.poll() is not None:
                    raise StartupError(child.exit_reason())
            time.sleep(0.1)

    def _is_ready(self) -> bool:
        address = from_this_host(self._host), self._port
        if self._router.tls_cert:
            router: HTTPConnection = HTTPSConnection(*address, timeout=1, context=own_child_context())
        else:
            router = HTTPConnection(*address, timeout=1)
        with suppress(OSError), closing(router):
            router.request("GET", "/ready")
            return router.getresponse().status == 200
        return False

    def _kill(self) -> None:
        for child in self._servers + self._nodes:
            child.kill()
        self._ports.close()


def seconds_to_stop(drain_seconds: float) -> float:
    """The longest that a cluster takes to stop."""
    return drain_seconds + 3 * _STOP_SECONDS


def _stop(children: list[ChildProcess], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for child in children:
        child.process.terminate()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.wait(max(0, deadline - time.monotonic()))
