"""Stands in for the LeaderWorkerSet controller, with the names and the variables that it documents."""

import json
from copy import deepcopy
from itertools import product


def create_pods(release):
    """Gives each set a headless Service and its pods, in place of any earlier ones. It restarts nothing."""
    for each in json.loads(release.kubectl("get", "leaderworkersets", "--output=json"))["items"]:
        name, group = each["metadata"]["name"], each["spec"]["leaderWorkerTemplate"]
        owner = {key: each[key] for key in ("apiVersion", "kind")} | {"name": name, "uid": each["metadata"]["uid"]}
        labels = group["workerTemplate"]["metadata"]["labels"]
        if name not in release.list("services"):
            service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
            release.call("POST", "services", {"metadata": {"name": name, "ownerReferences": [owner]}, "spec": service})
        for node, worker in product(range(each["spec"].get("replicas", 1)), range(group["size"])):
            pod, leader = deepcopy(group["workerTemplate" if worker else "leaderTemplate"]), f"{name}-{node}"
            pod_name = f"{leader}-{worker}" if worker else leader
            pod["metadata"] |= {"name": pod_name, "ownerReferences": [owner]}
            pod["spec"] |= {"hostname": pod_name, "subdomain": name}
            pod["spec"]["containers"][0]["env"][:0] = [
                {"name": "LWS_LEADER_ADDRESS", "value": f"{leader}.{name}.{release.namespace}"},
                {"name": "LWS_WORKER_INDEX", "value": str(worker)},
            ]
            if pod_name in release.list("pods"):
                release.call("DELETE", f"pods/{pod_name}")
            release.call("POST", "pods", pod)
