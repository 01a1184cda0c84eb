"""The first mistakes that people make, and the help that they then read."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from typer.testing import CliRunner

from kvrelay.cli import app
from kvrelay.launch.placement import find_devices
from kvrelay.launch.validate_args import validate_node_args
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NodeSettings
from tests.support.cluster import Component, assert_fails_with_one_line, eventually, have_ended, run_command
from tests.support.paths import ROOT

MAKEFILE = ROOT / "Makefile"


def said(*words, **variables):
    return " ".join(CliRunner().invoke(app, words, env=variables | {"COLUMNS": "80"}).output.split())


def test_the_list_of_commands_is_not_cut_short():
    assert "decode Run a decode node." in said("-h")
    assert "..." not in said("-h").partition("Commands:")[2]


def test_an_error_names_a_variable_only_if_that_is_set(monkeypatch):
    assert "KVRELAY_DTYPE" not in run_command("up", dtype="bf16").stderr
    monkeypatch.setenv("KVRELAY_DTYPE", "bf16")
    assert "KVRELAY_DTYPE" in run_command("up").stderr


@pytest.mark.parametrize("command, flag", [("up", "weights_root"), ("decode", "profile_root")])
def test_a_root_that_is_a_file_is_refused_at_the_start(command, flag, tmp_path):
    result = run_command(command, port=0, model=tmp_path, **{flag: __file__})
    assert_fails_with_one_line(result, f"--{flag.replace('_', '-')} {__file__} is not a folder")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ({"weights_root": "s33://bucket"}, "--weights-root: .*s33"),
        ({"profile_root": "memory://traces"}, "--profile-root .* is not a folder"),
        ({"model": ""}, "--model is empty"),
    ],
)
def test_other_slips(flags, cause):
    with pytest.raises(StartupError, match=cause):
        validate_node_args(NodeSettings(**flags))


def test_a_root_need_not_exist_yet(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    for root in ("memory://saves", "~", "~/runs"):
        validate_node_args(NodeSettings(weights_root=root, profile_root="~/traces"))
    assert caplog.messages == ["--weights-root ~/runs does not exist yet"]
    assert list(tmp_path.iterdir()) == [tmp_path / "traces"]


def test_a_gpu_on_a_host_that_has_none(monkeypatch):
    monkeypatch.setattr("kvrelay.launch.placement._find_gpus", dict)
    with pytest.raises(StartupError, match=r"--device cuda:0 needs a GPU.*kvrelay doctor"):
        find_devices("cuda:0")


def test_a_router_refuses_an_empty_model():
    assert_fails_with_one_line(run_command("router", port=0, model=""), "--model is empty")


@pytest.mark.parametrize("command", ["router", "bootstrap", "up"])
def test_a_bad_certificate_is_one_line(command):
    assert_fails_with_one_line(run_command(command, port=0, tls_cert=__file__), "cannot load --tls-cert")


def test_status_refuses_what_is_no_url():
    assert_fails_with_one_line(run_command("status", url=""), "--url takes URLs like")


def test_make_leaves_no_environment_of_a_python_that_is_too_old(tmp_path):
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = 3, 10")
    command = ["make", "--file", MAKEFILE, "setup", f"PYTHON={sys.executable}"]
    old = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=old, capture_output=True, text=True, timeout=60)
    assert "needs Python 3.11 or newer" in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_a_plan_that_is_killed_leaves_no_simulation_running(tmp_path):
    lines = ({"timestamp": 300 * n, "input_length": 500, "output_length": 60, "hash_ids": [n]} for n in range(200))
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with Component("plan", trace=trace, gpus=16, seconds=3600, processes=1) as plan:
        [worker] = eventually(psutil.Process(plan.process.pid).children)
        plan.process.kill()
        try:
            eventually(lambda: have_ended([worker]), seconds=20)
        finally:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
