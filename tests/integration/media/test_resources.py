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

from kvrelay.router.media import loader
from kvrelay.router.media.inputs import MediaSource
from kvrelay.router.media.jobs import MediaJob
from kvrelay.router.media.worker import decode
from tests.integration.media.harness import body_of, refusal, router_for
from tests.support.cluster import eventually
from tests.support.media_files import data_url, fresh_image, saved, to_base64

GOOD = to_base64(fresh_image(seed=1))


def test_a_worker_that_dies_or_runs_out_of_time_fails_only_its_own_request(vlm, monkeypatch):
    stuck = "import sys, time; sys.modules['torch'] = None; from kvrelay.router.media import images, worker as w\n"
    stuck += "w.JOB_SECONDS = 1; real = w.decode\n"
    stuck += "w.decode = lambda job: time.sleep(99) if job.salt else real(job); w.serve_parent(w._answer)"
    monkeypatch.setattr(loader, "_WORKER_COMMAND", [sys.executable, "-c", stuck])
    with router_for(vlm.folder) as router, ThreadPoolExecutor(1) as threads:
        children = lambda: [each.child for each in router.processor.media.workers.processes if each.child]  # noqa: E731
        bad = body_of("<image>", image_data=GOOD, cache_salt="stuck")
        killed = threads.submit(refusal, router, bad)
        eventually(children)
        os.kill(children()[0].pid, signal.SIGKILL)
        assert killed.result() == "`image_data` has crashed its decoder"
        assert refusal(router, bad) == "`image_data` takes over 30 s to decode"
        router.post("/generate", body_of("<image>", image_data=GOOD))
    assert all(child.poll() is not None for child in children())


def test_a_missing_library_is_named_with_what_to_install(router, monkeypatch):
    job = MediaJob(router.processor.media.config, "video", "file", [0], [b"a video"], MediaSource(), "")
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "kvrelay.router.media.ffmpeg", raising=False)
    monkeypatch.delattr("kvrelay.router.media.ffmpeg", raising=False)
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
def test_decoded_media_are_limited_in_size(router, monkeypatch, limit, status, words):
    monkeypatch.setattr(loader, limit, 30_000)
    assert words in refusal(router, body_of("<image><image>", image_data=[GOOD] * 2), status=status)
    eventually(lambda: router.processor.media.held_bytes == 0)
    router.post("/generate", body_of("<image>", image_data=GOOD))


def test_refused_and_abandoned_requests_are_freed_without_the_garbage_collector(router):
    body = body_of("<image><image>", image_data=[to_base64(bytes(2**20))] * 2)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(15):
            with router.abandon("/generate", body):
                pass
            with router.sent("/generate", body) as line:  # `urllib` has cycles of its own
                assert line.getresponse().status == 400
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**20)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_logs_and_dumps_have_no_media_and_keep_none(vlm, tmp_path):
    with router_for(vlm.folder, dump_requests_folder=str(tmp_path)) as router:
        router.post("/generate", body_of("<image>", image_data=data_url(fresh_image(300, 300))))
        eventually(lambda: router.processor.media.held_bytes == 0)
        [visit] = router.observers.dumps._gathered
        assert [piece.data for piece in visit.choices[0].sequence_options.media] == [b""] * 10
    [dump] = tmp_path.iterdir()
    assert json.loads(dump.read_text())["sequences"][0]["sampling"]["media_tokens"] == 160
    assert dump.stat().st_size < 4000
