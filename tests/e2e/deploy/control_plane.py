"""A real API server with its etcd and its workload controllers, all on loopback."""

import base64
import json
import os
import re
import secrets
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPSConnection

from tests.e2e.deploy.chart import CHART, helm, need
from tests.support.cluster import arguments, eventually, free_port
from tests.support.etcd import Certificates, Etcd

CUSTOM_KINDS = {  # with the API of each
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "BackendTLSPolicy": "gateway.networking.k8s.io/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


class ApiError(Exception):
    pass


class ControlPlane:
    def __init__(self, folder):
        self.kubeconfig, self.certificates = folder / "kubeconfig", Certificates(folder)
        self.port, self.token = free_port(), secrets.token_hex(16)
        self._tls = ssl.create_default_context(cafile=self.certificates.ca)
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.certificates.ca)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        with closing(HTTPSConnection("127.0.0.1", self.port, timeout=60, context=self._tls)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            if response.status >= 300:
                raise ApiError(response.read().decode())
            return response.read()


class Release:
    """One called `llm`, in a namespace of its own that admits only pods of this Pod Security level."""

    def __init__(self, plane, security="restricted"):
        self._plane, self.namespace = plane, f"test-{secrets.token_hex(4)}"
        metadata = {"name": self.namespace, "labels": {"pod-security.kubernetes.io/enforce": security}}
        plane.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        self.has_crashed = False  # then Helm would wait in vain
        self._where = [f"--kubeconfig={plane.kubeconfig}", f"--namespace={self.namespace}"]

    def helm(self, command, *options, chart=CHART, **values):
        charts = [chart] if command in ("install", "upgrade") else []
        return helm(command, "llm", *charts, *self._where, *options, **values, is_hopeless=lambda: self.has_crashed)

    def kubectl(self, *words):
        cache = f"--cache-dir={self._plane.kubeconfig.parent}/cache"
        return subprocess.check_output(["kubectl", *self._where, cache, *words], text=True)

    def call(self, method, path, body=None):
        """For the kinds of the core API."""
        return json.loads(self._plane.call(method, f"/api/v1/namespaces/{self.namespace}/{path}", body))

    def list(self, kind):
        return {each["metadata"]["name"]: each for each in self.call("GET", kind)["items"]}

    def secret(self, name):
        return {
            key: base64.b64decode(data).decode() for key, data in self.call("GET", f"secrets/{name}")["data"].items()
        }

    def add_secret(self, name, data):
        self.call("POST", "secrets", {"metadata": {"name": name}, "stringData": data})


def _install_other_projects(plane):
    """What other projects install. Their kinds have no schemas, unless KVRELAY_TEST_CRDS is a folder with those."""
    cluster = Release(plane)
    if folder := os.environ.get("KVRELAY_TEST_CRDS"):
        cluster.kubectl("create", f"--filename={folder}")
    known = cluster.kubectl("get", "customresourcedefinitions", "--output=jsonpath={..spec.names.kind}").split()
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in CUSTOM_KINDS.keys() - known:
        (group, version), plural = CUSTOM_KINDS[kind].split("/"), re.sub("y$", "ie", kind.lower()) + "s"
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": anything}],
        }
        metadata = {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
        plane.call(
            "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", {"metadata": metadata, "spec": spec}
        )
    cluster.kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
    plane.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "nvidia"}, "handler": "nvidia"})


@contextmanager
def control_plane(folder):
    need("helm", "kubectl", "kube-apiserver", "kube-controller-manager")
    plane = ControlPlane(folder)
    cert, key = plane.certificates.server
    (folder / "tokens.csv").write_text(f"{plane.token},admin,admin,system:masters\n")
    with ExitStack() as stack:

        def start(program, **flags):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([program, *arguments(**flags)], stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        server = start(
            "kube-apiserver",
            etcd_servers=stack.enter_context(Etcd(folder)).url,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=plane.port,
            tls_cert_file=cert,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            service_account_issuer="test",
            service_account_key_file=cert,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/16",
            endpoint_reconciler_type="none",
            disable_admission_plugins="ServiceAccount",
        )

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
            with suppress(OSError, ApiError):
                return plane.call("GET", "/readyz")

        eventually(is_ready, seconds=200)
        controllers = "deployment,replicaset,statefulset,garbagecollector"
        flags = {"kubeconfig": plane.kubeconfig, "leader_elect": "false", "secure_port": 0}
        start("kube-controller-manager", controllers=controllers, **flags)
        _install_other_projects(plane)
        yield plane
