"""The chart, its examples, and the real Helm."""

import json
import shutil
import subprocess
from contextlib import suppress

import pytest
import yaml

from tests.support.paths import ROOT

CHART = ROOT / "deploy/k8s"
EXAMPLES = sorted(path.stem for path in CHART.glob("examples/*.yaml"))
WORKLOADS = "Deployment", "StatefulSet", "LeaderWorkerSet"


class HelmError(Exception):
    pass


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs the program {program} (see docs/guides/deploying.md)")


def helm(*arguments, example=None, values=None, is_hopeless=lambda: False):
    """`values` are by dotted path, and go on top of the example's."""
    need("helm")
    command = ["helm", *arguments, *([f"--values={CHART}/examples/{example}.yaml"] if example else [])]
    command += [f"--set-json={path}={json.dumps(value)}" for path, value in (values or {}).items()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not is_hopeless():
                with suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(timeout=1)
                    if process.returncode:
                        raise HelmError(errors)
                    return output
        finally:
            process.kill()
    pytest.fail("a pod has crashed")


def render(values=None, example=None, release="llm"):
    """The objects by kind and name, as in `Deployment/llm-decode`."""
    objects = yaml.safe_load_all(helm("template", release, CHART, example=example, values=values))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects if each}


def pod_of(objects, part):
    """The first pod, of a node that has several."""
    (spec,) = (objects[name]["spec"] for kind in WORKLOADS if (name := f"{kind}/llm-{part}") in objects)
    return spec.get("template") or spec["leaderWorkerTemplate"]["leaderTemplate"]


def container_of(objects, part):
    return pod_of(objects, part)["spec"]["containers"][0]


def selects(selector, labels):
    """Whether a Kubernetes label selector matches."""
    listed = [
        {"key": key, "operator": "In", "values": [value]} for key, value in selector.get("matchLabels", {}).items()
    ]
    return all(
        (labels.get(each["key"]) in each["values"]) == {"In": True, "NotIn": False}[each["operator"]]
        for each in listed + selector.get("matchExpressions", [])
    )
