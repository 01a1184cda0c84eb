"""The real API server takes each example through its whole life. Its controllers make pods, but nothing runs them."""

from collections import Counter

import pytest

from tests.e2e.deploy.chart import EXAMPLES, HelmError
from tests.e2e.deploy.control_plane import CUSTOM_KINDS, Release
from tests.e2e.deploy.leader_worker_sets import create_pods
from tests.support import last_release
from tests.support.cluster import eventually

KINDS = ",".join(["deploy,sts,svc,sa,hpa,pdb,networkpolicies,ingresses,configmaps", *CUSTOM_KINDS]).lower()
SECURITY = dict.fromkeys(["rdma", "deepseek"], "privileged")  # for the host's network and IPC_LOCK


def pods(release):
    return {
        name: pod["metadata"]["labels"]["app.kubernetes.io/component"] for name, pod in release.list("pods").items()
    }


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_is_installed_upgraded_and_removed(plane, example):
    release = Release(plane, SECURITY.get(example, "restricted"))
    notes = release.helm("install", example=example)
    assert "curl " in notes and "Bearer $KEY" in notes
    create_pods(release)
    pools = {"qwen-prefill", "qwen-decode", "embed-decode"} if example == "platform" else {"prefill", "decode"}
    eventually(lambda: set(pods(release).values()) == {"router", "bootstrap", *pools})
    keys = release.secret("llm-keys")
    assert len(set(keys.values())) == 4

    release.helm("upgrade", example=example, values={"images.node": "kvrelay-node:next"})
    create_pods(release)
    eventually(lambda: "kvrelay-node:next" in release.kubectl("get", "pods", "--output=jsonpath={..image}"))
    assert release.secret("llm-keys") == keys

    release.helm("uninstall")
    eventually(lambda: not release.kubectl("get", f"{KINDS},secrets,pods", "--output=name"))


def test_a_split_is_upgraded_to_nodes_with_automatic_roles_and_rolled_back(plane):
    release = Release(plane)
    release.helm("install")
    release.helm("upgrade", values={"nodes": 3})
    eventually(lambda: "--auto-role" in release.kubectl("get", "pods", "--output=jsonpath={..args}"))
    eventually(lambda: "prefill" not in pods(release).values())
    assert release.kubectl("get", "deployment/llm-decode", "--output=jsonpath={.spec.replicas}") == "3"
    release.helm("rollback", "1")
    eventually(lambda: "prefill" in pods(release).values())


def test_taking_over_the_charts_keys_does_not_delete_them(plane):
    release, values = Release(plane), {"keys.existingSecret": "llm-keys"}
    release.helm("install")
    keys = release.secret("llm-keys")
    with pytest.raises(HelmError, match="Helm would delete"):
        release.helm("upgrade", values=values)
    release.call("PATCH", "secrets/llm-keys", {"metadata": {"annotations": {"helm.sh/resource-policy": "keep"}}})
    release.helm("upgrade", values=values)
    assert release.secret("llm-keys") == keys


@pytest.mark.parametrize("options", [[], pytest.param(["--reuse-values"], marks=pytest.mark.long)], ids=str)
def test_an_upgrade_from_the_last_release_turns_every_option_on_and_a_rollback_off(plane, options, tmp_path):
    pod = {
        "resources": {"limits": {"memory": "1Gi"}},
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        "annotations": {"team": "serving"},
        "nodeSelector": {"pool": "llm"},
        "tolerations": [{"key": "llm", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "priorityClassName": "system-cluster-critical",
        "labels": {"team": "serving"},
        "runtimeClassName": "nvidia",
        "schedulerName": "volcano",
        "volumes": [{"name": "data", "emptyDir": {}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        "initContainers": [{"name": "fetch", "image": "fetch", "volumeMounts": [{"name": "data", "mountPath": "/d"}]}],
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
        "model.name": "org/own",
        "models": [{"name": "org/other", "revision": "v2", "servedName": "Org/Other"}],
        "keys": {"tenantsSecret": "tenants"},
        "serviceAccount": {"create": True, "annotations": {"role": "reader"}},
        "router.tls.secret": "public",
        "bootstrap.tls.secret": "private",
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "a"}], "hostnames": ["a.example"], "caConfigMap": "ca"},
        "keda": {"enabled": True, "prometheusUrl": "http://prometheus", "authentication": "a", "authModes": "bearer"},
    }
    release = Release(plane)

    def asked_for():
        placed = [each for each in release.list("pods").values() if each["spec"].get("nodeSelector") == {"pool": "llm"}]
        return Counter(each["metadata"]["labels"]["app.kubernetes.io/component"] for each in placed)

    release.helm("install", chart=last_release.check_out(tmp_path) / "deploy/k8s")
    eventually(lambda: len(release.list("pods")) >= 4)
    plain, keys = release.kubectl("get", KINDS, "--output=name"), release.secret("llm-keys")
    assert "still take the last release's bearer token" in release.helm("upgrade", *options)
    assert "nothing is served while" in release.helm("upgrade", *options, values=everything)
    eventually(lambda: len(asked_for()) == 6 and asked_for()["bootstrap"] == 2)
    assert release.secret("llm-keys").items() >= keys.items()
    release.helm("rollback", "1")
    assert release.kubectl("get", KINDS, "--output=name") == plain
    release.helm("upgrade", values=everything)
    release.helm("uninstall")
    eventually(lambda: not release.kubectl("get", f"{KINDS},secrets,pods", "--output=name"))
