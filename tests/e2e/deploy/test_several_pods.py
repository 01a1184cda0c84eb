"""Nodes of two pods each, run as local processes."""

import pytest

from tests.e2e.deploy.control_plane import Release
from tests.e2e.deploy.kubelet import kubelet
from tests.e2e.deploy.leader_worker_sets import create_pods
from tests.support.cluster import Client, eventually
from tests.support.models import fresh_prompt, greedy


@pytest.mark.long
def test_nodes_of_two_pods_serve_and_a_deleted_pod_ends_its_whole_node(plane, weights, trial, tmp_path):
    release, prompt = Release(plane, "privileged"), fresh_prompt(90)
    layout = {"prefill.pp": 2, "prefill.hosts": 2, "decode.tp": 2, "decode.hosts": 2}
    sizes = {"router.replicas": 1, "prefill.flags.step-tokens": 32, "decode.flags.local-prefill-below": 0}
    with kubelet(release, tmp_path) as node:
        release.helm("install", example="cpu", values=trial | layout | sizes)
        create_pods(release)
        eventually(lambda: release.has_crashed or sum(pod.ready for pod in node.running()) == 6, seconds=600)
        client = Client(8000, node.machine.ipv4, release.secret("llm-keys")["api-key"])
        with node.machine.enter():
            eventually(lambda: client.status("/ready") == 200)
            assert client.generate(prompt, 8)["output_ids"] == greedy(weights["old"], prompt, 8)
        release.helm("test")

        release.call("DELETE", "pods/llm-prefill-0-1")
        prefill = [pod for pod in node.pods.values() if pod.part == "prefill"]
        eventually(lambda: [pod.exit_code for pod in prefill] == [0, 0])
