"""There is no container runtime, so this runs the router image's build commands by themselves."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.e2e.deploy.control_plane import Release
from tests.e2e.deploy.kubelet import kubelet
from tests.support.paths import ROOT

DOCKER = ROOT / "deploy/docker"


def steps(image):
    """The instructions of the build stage, as (verb, rest)."""
    stage = (DOCKER / f"{image}.Dockerfile").read_text().split("\nFROM ")[1]
    return [line.split(" ", 1) for line in stage.splitlines()[1:] if line]


def test_the_router_needs_all_that_a_plain_install_does_but_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = subprocess.check_output([sys.executable, DOCKER / "without_torch.py", "otel"], cwd=ROOT, text=True)
    left_out = set(project["dependencies"] + project["optional-dependencies"]["otel"]) ^ set(needed.splitlines())
    assert {line.partition(">")[0] for line in left_out} == {"torch", "triton"}


@pytest.mark.parametrize("image", ["router", "node"])
def test_the_build_context_has_what_is_copied(image):
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    copied = {source for verb, rest in steps(image) if verb == "COPY" for source in rest.split()[:-1]}
    assert "kvrelay" in copied
    assert copied <= {path for path in kept if (ROOT / path).exists()}


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_router_and_bootstrap_serve_without_torch(plane, trial, tmp_path):
    venv, work = tmp_path / "venv", tmp_path / "src"
    work.mkdir()
    environment = os.environ | {"PATH": f"{venv}/bin:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    environment.pop("PYTHONPATH", None)
    for verb, rest in steps("router"):
        if verb == "RUN":
            subprocess.run(rest.replace("/opt/kvrelay", str(venv)), shell=True, cwd=work, env=environment, check=True)
        elif verb == "COPY":
            *sources, target = rest.split()
            for source in (ROOT / name for name in sources):
                (shutil.copytree if source.is_dir() else shutil.copy)(source, work / target)
    installed = {path.name for path in venv.glob("lib/*/site-packages/*")}
    assert installed & {"kvrelay", "opentelemetry", "torch", "triton"} == {"kvrelay", "opentelemetry"}

    release = Release(plane, "privileged")
    with kubelet(release, tmp_path, router_image={"PATH": f"{venv}/bin:/usr/bin:/bin"}):
        release.helm("install", "--wait", "--timeout=10m", example="cpu", values=trial)
        release.helm("test")
