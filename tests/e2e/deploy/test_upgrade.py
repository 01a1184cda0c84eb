"""Helm and the real controllers replace every pod, as local processes, while streams go through the Service."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch

from kvrelay.net.tls import own_child_context
from tests.e2e.deploy.chart import CHART, HelmError
from tests.e2e.deploy.container import FULL_INSTALL
from tests.e2e.deploy.control_plane import Release
from tests.e2e.deploy.kubelet import kubelet
from tests.support import last_release
from tests.support.cluster import Client, eventually, generate_body
from tests.support.etcd import Certificates, Etcd
from tests.support.models import fresh_prompt, greedy

WAIT = "--wait", "--timeout=10m"
CLIENTS, MAX_STREAMS, PROMPT_TOKENS, NEW_TOKENS = 3, 5000, 50, 100


class Site:
    """A release, and what its operator and its clients see."""

    def __init__(self, release, node, weights):
        self._release, self._node, self._weights = release, node, weights

    def helm(self, command, *options, values=None, chart=CHART):
        """Returns once the pods that it replaces have exited, and the new ones pass `helm test`."""
        self._release.helm(command, *options, *WAIT, example=values and "cpu", values=values, chart=chart)
        eventually(self._is_settled, seconds=330)
        self._release.helm("test")

    def _is_settled(self):
        """Helm hears of the last deletion before the kubelet does, so the API server is asked."""
        is_ending = any("deletionTimestamp" in pod["metadata"] for pod in self._release.list("pods").values())
        return not is_ending and all(pod.ready for pod in self._node.running())

    def roll(self, command, *options, values=None):
        """Returns whose weights gave the answers meanwhile, and whose give them now."""
        old = [pod for pod in self._node.running() if pod.part != "bootstrap"]
        with self.load() as streams:
            self.helm(command, *options, values=values)
        assert {pod.exit_code for pod in old} == {0}
        assert {pod.exit_code for pod in self._node.pods.values()} == {0, None}
        print(f"{len(old)} pods were replaced under {len(streams)} streams")
        return {self.source_model(tokens) for tokens in streams}, self.serving_model()

    def serving_model(self):
        client = self._client()
        with self._node.machine.enter():
            return self.source_model(_stream(client))

    def _client(self):
        return Client(8000, self._node.machine.ipv4, self._release.secret("llm-keys")["api-key"])

    @contextmanager
    def load(self):
        client, streams, done = self._client(), [], threading.Event()

        def ask():
            with self._node.machine.enter():
                while not done.wait(0.05):
                    assert len(streams) < MAX_STREAMS
                    streams.append(_stream(client))

        with ThreadPoolExecutor(CLIENTS) as threads:
            clients = [threads.submit(ask) for _ in range(CLIENTS)]
            try:
                yield streams
            finally:
                done.set()
        for each in clients:
            each.result()

    @torch.inference_mode()
    def source_model(self, tokens):
        """The model whose greedy choice each new token is, allowing for a tie. A spliced answer has none."""
        ids = torch.tensor(tokens)
        for name, model in self._weights.items():
            logits = model(ids[None, :-1]).logits[0, PROMPT_TOKENS - 1 :]
            if (logits.gather(1, ids[PROMPT_TOKENS:, None]) > logits.amax(1, keepdim=True) - 1e-3).all():
                return name
        return None


def _stream(client):
    prompt = fresh_prompt(PROMPT_TOKENS)
    last = client.stream("/generate", generate_body(prompt, NEW_TOKENS))[-1]
    assert len(last.get("output_ids", ())) == NEW_TOKENS, last
    return prompt + last["output_ids"]


def test_a_change_of_weights_fails_no_request(plane, trial, weights, tmp_path):
    release = Release(plane, "privileged")  # for the host's folder
    with kubelet(release, tmp_path) as node:
        site = Site(release, node, weights)
        site.helm("install", values=trial)
        assert site.roll("upgrade", values=trial | {"model.name": "/models/new"}) == ({"old", "new"}, "new")

        release.kubectl("scale", "deployment/llm-prefill", "--replicas=0")
        eventually(lambda: "prefill" not in {pod.part for pod in node.running()})
        with pytest.raises(HelmError, match="llm-test"):
            release.helm("test")
        assert site.serving_model() == "new"


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("transfer", "surge"), [("nixl", True), ("mooncake", False)])
def test_replicas_restart_change_weights_and_roll_back(plane, trial, weights, tmp_path, transfer, surge):
    release = Release(plane, "privileged")
    values = trial | {f"{part}.replicas": 2 for part in ("router", "prefill", "decode")}
    values |= {"transfer.backend": transfer, "prefill.surge": surge, "decode.surge": surge}
    with kubelet(release, tmp_path) as node:
        site = Site(release, node, weights)
        site.helm("install", values=values)
        values |= {"logFormat": "json"}  # which replaces the bootstrap server too
        assert site.roll("upgrade", values=values) == ({"old"}, "old")
        assert site.roll("upgrade", values=values | {"model.name": "/models/new"}) == ({"old", "new"}, "new")
        assert site.roll("rollback") == ({"new", "old"}, "old")
        release.helm("uninstall")
        eventually(lambda: not node.running(), seconds=330)
        assert {pod.exit_code for pod in node.pods.values()} == {0}


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_split_becomes_nodes_with_automatic_roles_without_a_failed_request(plane, trial, weights, tmp_path):
    release = Release(plane, "privileged")
    with kubelet(release, tmp_path) as node:
        site = Site(release, node, weights)
        site.helm("install", values=trial)
        with site.load() as streams:
            site.helm("upgrade", values=trial | {"nodes": 2})
        assert sorted(pod.part for pod in node.running() if pod.part in ("prefill", "decode")) == ["decode"] * 2
        assert set(map(site.source_model, streams)) == {"old"}


@pytest.mark.long
@pytest.mark.timeout(900)
def test_bootstrap_replicas_on_etcd_are_replaced_with_the_rest(plane, trial, weights, tmp_path):
    release = Release(plane, "privileged")
    release.add_secret("etcd-login", {"username": "kvrelay", "password": "sesame"})
    with kubelet(release, tmp_path) as node, ExitStack() as stack:
        with node.machine.enter():
            etcd = stack.enter_context(Etcd(tmp_path, node.machine.ipv4))
            etcd.require_login("kvrelay", "sesame", f"/kvrelay/{release.namespace}/llm")
        values = trial | {"bootstrap.replicas": 2, "bootstrap.etcd": {"urls": [etcd.url], "loginSecret": "etcd-login"}}
        values |= {"decode.tp": 2}
        site = Site(release, node, weights)
        site.helm("install", values=values)
        assert site.roll("upgrade", values=values | {"logFormat": "json"}) == ({"old"}, "old")
        assert [pod.exit_code for pod in node.pods.values() if pod.part == "bootstrap"] == [0, 0, None, None]


def add_certificate(release, name, folder):
    """Adds a Secret as cert-manager would, for the DNS name `name`."""
    certificates = Certificates(folder, name)
    files = zip(("tls.crt", "tls.key", "ca.crt"), (*certificates.server, certificates.ca), strict=True)
    release.add_secret(name, {key: path.read_text() for key, path in files})


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_last_release_is_upgraded_and_then_secured_without_a_failed_request(plane, trial, weights, tmp_path):
    release, old = Release(plane, "privileged"), last_release.check_out(tmp_path)
    add_certificate(release, "llm-bootstrap", tmp_path)
    with kubelet(release, tmp_path) as node:
        node.images["last-release"] = FULL_INSTALL | {"PYTHONPATH": str(old)}
        site, images = Site(release, node, weights), {"images": dict.fromkeys(("router", "node"), "last-release")}
        site.helm("install", values=trial | images, chart=old / "deploy/k8s")
        assert site.roll("upgrade", values=trial) == ({"old"}, "old")

        key = release.secret("llm-keys")["api-key"]
        release.add_secret("tenants", {"tenants.yaml": f"tenants: {{all: {{keys: ['{key}']}}}}", "test-key": key})
        values = trial | {"keys.tenantsSecret": "tenants", "bootstrap.tls.secret": "llm-bootstrap"}
        assert site.roll("upgrade", values=values | {"bootstrap.tls.prepare": True}) == ({"old"}, "old")
        assert "KVRELAY_ALLOW_BEARER_TOKEN" not in str(release.list("pods"))
        assert site.roll("upgrade", values=values) == ({"old"}, "old")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_two_models_serve_their_tenants_over_tls(plane, trial, weights, tmp_path):
    release = Release(plane, "privileged")
    add_certificate(release, "llm-router", tmp_path)
    tenants = "tenants: {a: {keys: [key-a]}, b: {keys: [key-b], models: [old]}}"
    release.add_secret("tenants", {"tenants.yaml": tenants, "test-key": "key-a"})
    models = [{"name": f"/models/{name}", "servedName": name} for name in weights]
    models[0]["prefill"] = {"replicas": 0}
    values = trial | {"model.name": "", "model.servedName": "", "models": models}
    with kubelet(release, tmp_path) as node:
        values |= {"router.tls.secret": "llm-router", "keys.tenantsSecret": "tenants"}
        Site(release, node, weights).helm("install", values=values)
        a, b = (Client(8000, node.machine.ipv4, key, own_child_context()) for key in ("key-a", "key-b"))
        body = generate_body(prompt := fresh_prompt(PROMPT_TOKENS), 8)
        with node.machine.enter():
            for name, model in weights.items():
                assert a.post("/generate", body | {"model": name})["output_ids"] == greedy(model, prompt, 8)
            assert [b.call("/generate", body | {"model": name})[0] for name in weights] == [200, 404]
