"""Stands in for the scheduler and the kubelet, so that the real controllers and Helm can roll real processes."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

from chaos.live.hosts import Network
from kvrelay.net.tls import own_child_context
from tests.e2e.deploy.chart import need
from tests.e2e.deploy.container import FULL_INSTALL, Container
from tests.e2e.deploy.services import Services
from tests.support.cluster import Client
from tests.support.hosts import hosts

_TICK_SECONDS = 0.25
_ROUTING_LAG_SECONDS = 1.0  # for which a Service still sends connections to a deleted pod
_ADDRESSES = 24


class Pod:
    def __init__(self, manifest, host):
        self.name, self.labels, self.spec = (
            manifest["metadata"]["name"],
            manifest["metadata"]["labels"],
            manifest["spec"],
        )
        self.part, self.host = self.labels["app.kubernetes.io/component"], host
        self.ports = {port["name"]: port["containerPort"] for port in self.spec["containers"][0].get("ports", ())}
        self.ready, self.deleted_at, self.exit_code = False, math.inf, None

    @property
    def is_deleted(self):
        return self.deleted_at < math.inf

    @property
    def is_endpoint(self):
        return self.ready and time.monotonic() < self.deleted_at + _ROUTING_LAG_SECONDS


class Kubelet:
    """It restarts nothing, so that a crash cannot go unseen."""

    def __init__(self, release, folder, router_image, machine, free_hosts):
        self.machine = machine  # the host of the Services, and of whatever a test adds
        self.pods = {}  # all that it has ever run, by uid
        self.stopping = threading.Event()
        self._release, self._folder, self._free_hosts = release, folder, free_hosts
        self.images = {"kvrelay-router": router_image, "kvrelay-node": FULL_INSTALL}

    def running(self):
        return [pod for pod in list(self.pods.values()) if pod.exit_code is None]

    def run(self):
        with ThreadPoolExecutor(_ADDRESSES) as threads, Services(self.machine, self._folder / "hosts") as services:
            pod_runs = []
            try:
                while not self.stopping.wait(_TICK_SECONDS):
                    for manifest in self._release.list("pods").values():
                        uid = manifest["metadata"]["uid"]
                        if uid not in self.pods:
                            self.pods[uid] = Pod(manifest, self._free_hosts.pop(0))
                            pod_runs.append(threads.submit(self._run_pod, self.pods[uid], self._folder / uid))
                        if "deletionTimestamp" in manifest["metadata"]:
                            self.pods[uid].deleted_at = min(self.pods[uid].deleted_at, time.monotonic())
                    services.route(self._release.list("services"), self.running())
            finally:
                self.stopping.set()
        for pod_run in pod_runs:
            pod_run.result()

    def _run_pod(self, pod, folder):
        binding = {"metadata": {"name": pod.name}, "target": {"name": "machine"}}
        self._release.call("POST", f"pods/{pod.name}/binding", binding)
        self.stopping.wait(_TICK_SECONDS)  # for the Services' names
        folder.mkdir()
        pod.host.ip("link set eth0 up")
        image = self.images[pod.spec["containers"][0]["image"].partition(":")[0]]
        container = Container(self._release, pod, image, folder, self._folder / "hosts")
        try:
            self._watch(pod, container)
        finally:
            container.process.kill()
            code = container.process.wait()
            print(f"--- {pod.name} exited with {code}\n{(folder / 'log').read_text()}")
        pod.host.ip("link set eth0 down")  # a pod's address vanishes with it
        self._free_hosts.append(pod.host)
        pod.exit_code = code
        if pod.spec["restartPolicy"] == "Always" and not pod.is_deleted:
            self._release.has_crashed = True
            return
        self._report(pod, "Failed" if code else "Succeeded", ready=False)
        if pod.is_deleted:
            self._release.call("DELETE", f"pods/{pod.name}?gracePeriodSeconds=0")

    def _watch(self, pod, container):
        (spec,) = pod.spec["containers"]
        pause = spec.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
        started = terminated = False
        while container.process.poll() is None and not self.stopping.wait(_TICK_SECONDS):
            since_deletion = time.monotonic() - pod.deleted_at
            if since_deletion > pod.spec["terminationGracePeriodSeconds"]:
                return
            if since_deletion > pause and not terminated:
                container.terminate()
                terminated = True
            if not pod.is_deleted and "startupProbe" in spec:
                started = started or self._passes(pod, spec["startupProbe"])
                ready = (
                    started and self._passes(pod, spec["livenessProbe"]) and self._passes(pod, spec["readinessProbe"])
                )
                if ready != pod.ready:
                    pod.ready = ready
                    self._report(pod, "Running", ready)

    def _passes(self, pod, probe):
        get = probe["httpGet"]
        tls = own_child_context() if get["scheme"] == "HTTPS" else None  # a kubelet verifies nothing either
        with Network.enter(self.machine):
            return Client(pod.ports[get["port"]], pod.host.ipv4, tls=tls).status(get["path"]) == 200

    def _report(self, pod, phase, ready):
        now = datetime.now(UTC).isoformat(timespec="seconds")
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}]}
        self._release.call("PATCH", f"pods/{pod.name}/status", {"status": status})


@contextmanager
def kubelet(release, folder, router_image=FULL_INSTALL):
    need("unshare", "setpriv", "mount")
    with hosts(1 + _ADDRESSES) as (machine, *free_hosts), ThreadPoolExecutor(1) as thread:
        running = Kubelet(release, folder, router_image, machine, free_hosts)
        loop = thread.submit(running.run)
        try:
            yield running
        finally:
            running.stopping.set()
            loop.result()
