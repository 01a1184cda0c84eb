"""Revisions and ModelScope, with each hub's own client against a stand-in for its server on loopback."""

import hashlib
import json
import socket
import sys
from contextlib import contextmanager

import pytest
from aiohttp import web

from kvrelay.checkpoint.files import find_model
from kvrelay.checkpoint.hubs import plain_name, with_revision
from kvrelay.net.http import serving
from kvrelay.protocol.errors import CheckpointError, StartupError
from tests.support import models
from tests.support.background import in_background
from tests.support.cluster import Client, Component, eventually, free_port

FILES = "config.json", "model.safetensors", "pytorch_model.bin"


def stand_in(revisions):
    """Both hubs' routes for the repository org/tiny, given each revision's files."""
    commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in revisions}

    def files_of(revision):
        if (name := commits.get(revision, revision)) not in revisions:
            raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
        return revisions[name]

    async def modelscope_list(request):
        files = files_of(request.query["Revision"]).items()
        listed = [{"Path": path, "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()} for path, data in files]
        return web.json_response({"Code": 200, "Success": True, "Data": {"Files": listed}})

    async def modelscope_file(request):
        return web.Response(body=files_of(request.query["Revision"])[request.query["FilePath"]])

    async def hugging_face_info(request):
        revision = request.match_info["revision"]
        siblings = [{"rfilename": path} for path in files_of(revision)]
        commit = hashlib.sha1(revision.encode()).hexdigest()
        return web.json_response({"id": "org/tiny", "sha": commit, "siblings": siblings})

    async def hugging_face_tree(request):
        files = files_of(request.match_info["revision"]).items()
        listed = [{"path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()} for path, data in files]
        return web.json_response([each | {"type": "file"} for each in listed])

    async def hugging_face_file(request):
        data = files_of(commit := request.match_info["revision"])[request.match_info["path"]]
        return web.Response(body=data, headers={"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()})

    app = web.Application()
    app.router.add_get("/api/v1/models/org/tiny/repo/files", modelscope_list)
    app.router.add_get("/api/v1/models/org/tiny/repo", modelscope_file)
    app.router.add_get("/api/models/org/tiny/revision/{revision}", hugging_face_info)
    app.router.add_get("/api/models/org/tiny/tree/{revision}", hugging_face_tree)
    app.router.add_get("/org/tiny/resolve/{revision}/{path:.+}", hugging_face_file)
    return app


@pytest.fixture
def hubs(monkeypatch, tmp_path):
    """Points this process's children, and its client of ModelScope, at a stand-in."""

    @contextmanager
    def serve(revisions):
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        for name in ("MODELSCOPE_ENDPOINT", "HF_ENDPOINT"):
            monkeypatch.setenv(name, url)
        for name in ("MODELSCOPE_CACHE", "MODELSCOPE_HOME", "HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with in_background(serving(stand_in(revisions), listener)):
            yield

    return serve


def test_modelscope_supplies_a_revisions_files_and_then_its_cache_does(hubs, monkeypatch):
    pytest.importorskip("modelscope_hub")
    with hubs({name: dict.fromkeys(FILES, name.encode()) for name in ("master", "v2")}):
        folder = find_model("modelscope:org/tiny", weights=False)
        assert {file.name: file.read_text() for file in folder.glob("[!.]*")} == {"config.json": "master"}
        folder = find_model("modelscope:org/tiny@v2", weights=True)
        assert {file.name: file.read_text() for file in folder.glob("[!.]*")} == dict.fromkeys(FILES[:2], "v2")
        with pytest.raises(CheckpointError, match="'modelscope:org/tiny@v3' is not a folder, and the hub did not"):
            find_model("modelscope:org/tiny@v3", weights=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert find_model("modelscope:org/tiny@v2", weights=True) == folder


def test_modelscope_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(CheckpointError, match=r"kvrelay\[modelscope\]"):
        find_model("modelscope:org/tiny", weights=False)


def test_a_revision_goes_only_with_a_name_on_a_hub(tmp_path):
    assert with_revision("org/m", "refs/pr/1") == "org/m@refs/pr/1"
    assert [plain_name(each) for each in ("modelscope:org/m@v2", "/a@b")] == ["org/m", "/a@b"]
    for model, revision, cause in [
        (str(tmp_path), "v2", "needs a name on a hub"),
        ("org/m@v1", "v2", "has a revision already"),
        ("org/m", "../up", "takes a branch, a tag or a commit"),
    ]:
        with pytest.raises(StartupError, match=cause):
            with_revision(model, revision)


@pytest.mark.long
@pytest.mark.parametrize("hub", ["", "modelscope:"])
def test_serve_answers_with_the_revision_of_a_config_file(hubs, hub, tmp_path, monkeypatch):
    pytest.importorskip("modelscope_hub" if hub else "huggingface_hub")
    weights = {"main": models.random_model(seed=0), "v2": models.random_model(seed=1)}
    folders = {name: models.save(model, tmp_path / name) for name, model in weights.items()}
    client, prompt = Client(free_port()), models.fresh_prompt(20)
    config = {"model": f"{hub}org/tiny", "tensor-parallel-size": 2, "max-total-tokens": "1K", "dtype": "float"}
    (tmp_path / "config.yaml").write_text(json.dumps(config | {"threads": 1, "gpu-memory-utilization": 0.5}))
    monkeypatch.setenv("KVRELAY_REVISION", "v2")  # which the children, who are given a folder, must not inherit
    with (
        hubs({name: {file.name: file.read_bytes() for file in folder.iterdir()} for name, folder in folders.items()}),
        Component("serve", config=tmp_path / "config.yaml", port=client.port) as server,
    ):
        eventually(lambda: server.process.poll() is not None or client.status("/ready") == 200, seconds=300)
        assert client.generate(prompt, 8)["output_ids"] == models.greedy(weights["v2"], prompt, 8)
        assert client.call("/v1/models")[1]["data"][0]["id"] == "org/tiny"
        assert [(node["role"], len(node["pids"])) for node in client.nodes().values()] == [("decode", 2)]
