"""The real API server takes each example through its whole life. Its controllers make pods, but nothing runs them."""

from collections import Counter

import pytest

from tests.e2e.deploy.chart import EXAMPLES, HelmError
from tests.e2e.deploy.control_plane import Release
from tests.support.cluster import eventually

KINDS = "deployments,statefulsets,services,hpa,pdb,networkpolicies,ingresses,configmaps,servicemonitors,prometheusrules"
SECURITY = {"rdma": "privileged"}  # for the host's network and IPC_LOCK


@pytest.fixture(scope="module", autouse=True)
def prometheus_kinds(plane):
    """Their names only: the operator's schemas are not here."""
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        spec = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
        }
        body = {"metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"}, "spec": spec}
        plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
    Release(plane).kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")


def pods(release):
    return {
        name: pod["metadata"]["labels"]["app.kubernetes.io/component"] for name, pod in release.list("pods").items()
    }


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_is_installed_upgraded_and_removed(plane, example):
    release = Release(plane, SECURITY.get(example, "restricted"))
    notes = release.helm("install", example=example)
    assert "curl " in notes and "Bearer $KEY" in notes
    eventually(lambda: set(pods(release).values()) == {"router", "bootstrap", "prefill", "decode"})
    keys = release.secret("llm-keys")
    assert len(set(keys.values())) == 3

    release.helm("upgrade", example=example, values={"images.node": "kvrelay-node:next"})
    eventually(lambda: "kvrelay-node:next" in release.kubectl("get", "pods", "--output=jsonpath={..image}"))
    assert release.secret("llm-keys") == keys

    release.helm("uninstall")
    eventually(lambda: not release.kubectl("get", f"{KINDS},secrets,pods", "--output=name"))


def test_taking_over_the_charts_keys_does_not_delete_them(plane):
    release, values = Release(plane), {"keys.existingSecret": "llm-keys"}
    release.helm("install")
    keys = release.secret("llm-keys")
    with pytest.raises(HelmError, match="Helm would delete"):
        release.helm("upgrade", values=values)
    release.call("PATCH", "secrets/llm-keys", {"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}})
    release.helm("upgrade", values=values)
    assert release.secret("llm-keys") == keys


def test_an_upgrade_turns_every_option_on_and_a_rollback_off(plane):
    pod = {
        "resources": {"limits": {"memory": "1Gi"}},
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        "annotations": {"team": "serving"},
        "nodeSelector": {"pool": "llm"},
        "tolerations": [{"key": "llm", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "priorityClassName": "system-cluster-critical",
    }
    everything = {f"{part}.pod": pod for part in ("router", "bootstrap", "prefill", "decode")} | {
        "router.otlpEndpoint": "http://collector:4318",
        "images.pullSecrets": ["registry"],
        "router.service": {"type": "LoadBalancer", "port": 80, "annotations": {"internal": "true"}},
        "bootstrap.replicas": 2,
        "bootstrap.etcd.urls": ["http://etcd:2379"],
        "decode.surge": False,
        "prefill.autoscaling.enabled": True,
        "disruptionBudgets.maxUnavailable": "25%",
        "networkPolicy.metricsFrom": [{"namespaceSelector": {}}],
        "networkPolicy.trainersFrom": [{"podSelector": {"matchLabels": {"app": "trainer"}}}],
        "ingress": {"enabled": True, "host": "llm.example.com", "className": "nginx"},
        "monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True},
    }
    release = Release(plane)

    def asked_for():
        placed = [each for each in release.list("pods").values() if each["spec"].get("nodeSelector") == {"pool": "llm"}]
        return Counter(each["metadata"]["labels"]["app.kubernetes.io/component"] for each in placed)

    release.helm("install")
    plain = release.kubectl("get", KINDS, "--output=name")
    assert "nothing is served while" in release.helm("upgrade", values=everything)
    eventually(lambda: len(asked_for()) == 4 and asked_for()["bootstrap"] == 2)
    release.helm("rollback")
    assert release.kubectl("get", KINDS, "--output=name") == plain
