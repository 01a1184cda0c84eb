"""The processes, libraries and memory that media take in a router."""

import gc
import json
import os
import signal
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from kvrelay.router.media import decoders, loading
from kvrelay.router.media.items import Item
from kvrelay.router.media.jobs import Job
from kvrelay.router.media.worker import decode
from tests.media.files import (
    bare,
    data_url,
    fresh_image,
    saved,
)
from tests.media.rig import body_of, door_for, refusal
from tests.support.cluster import eventually

GOOD = bare(fresh_image(seed=1))


def test_a_worker_that_dies_or_runs_out_of_time_fails_only_its_own_request(seeing, monkeypatch):
    stuck = "import signal, time; from kvrelay.router.media import worker as w; w.JOB_SECONDS = 1; real = w.decode\n"
    stuck += "w.decode = lambda job: time.sleep(99) if job.salt else real(job); w.serve(w._answer)"
    monkeypatch.setattr(decoders, "_WORKER_COMMAND", [sys.executable, "-c", stuck])
    with door_for(seeing.folder) as door, ThreadPoolExecutor(1) as threads:
        children = lambda: [each.child for each in door.service.media.decoders.processes if each.child]  # noqa: E731
        bad = body_of("<image>", image_data=GOOD, cache_salt="stuck")
        killed = threads.submit(refusal, door, bad)
        eventually(children)
        os.kill(children()[0].pid, signal.SIGKILL)
        assert killed.result() == "`image_data` has crashed its decoder"
        assert refusal(door, bad) == "`image_data` takes over 30 s to decode"
        door.post("/generate", body_of("<image>", image_data=GOOD))
    assert all(child.poll() is not None for child in children())


def test_a_missing_library_is_named_with_what_to_install(door, monkeypatch):
    job = Job(door.service.media.recipe, "video", "file", [0], [b"a video"], Item(), "")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "kvrelay.router.media.containers", raising=False)
    monkeypatch.delattr("kvrelay.router.media.containers", raising=False)
    assert decode(job).error == "cannot be decoded, as the router lacks av: pip install 'kvrelay[media]'"
    assert not decode(replace(job, fetched=[saved(fresh_image(), "GIF")])).error


@pytest.mark.parametrize(
    ("limit", "status", "words"),
    [
        ("MAX_MEDIA_BYTES", 400, "its prompt"),
        ("MAX_REQUEST_BYTES", 400, "its request"),
        ("MAX_HELD_BYTES", 429, "holds"),
    ],
)
def test_decoded_media_are_limited_in_size(door, monkeypatch, limit, status, words):
    monkeypatch.setattr(loading, limit, 30_000)
    assert words in refusal(door, body_of("<image><image>", image_data=[GOOD] * 2), status=status)
    eventually(lambda: door.service.media.held_bytes == 0)
    door.post("/generate", body_of("<image>", image_data=GOOD))


def test_refused_and_abandoned_requests_are_freed_without_the_garbage_collector(door):
    body = body_of("<image><image>", image_data=[bare(bytes(2**20))] * 2)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(15):
            with door.abandon("/generate", body):
                pass
            with door.sent("/generate", body) as line:  # `urllib` has cycles of its own
                assert line.getresponse().status == 400
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**20)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_logs_and_dumps_have_no_media_and_keep_none(seeing, tmp_path):
    with door_for(seeing.folder, dump_requests_folder=str(tmp_path)) as door:
        door.post("/generate", body_of("<image>", image_data=data_url(fresh_image(300, 300))))
        eventually(lambda: door.service.media.held_bytes == 0)
        [visit] = door.observers.dumps._gathered
        assert [piece.data for piece in visit.choices[0].extras.media] == [b""] * 10
    [dump] = tmp_path.iterdir()
    assert json.loads(dump.read_text())["sequences"][0]["sampling"]["media_tokens"] == 160
    assert dump.stat().st_size < 4000
