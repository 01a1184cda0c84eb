import json
import logging
import re
import threading
from pathlib import Path

import pytest

from kvrelay.cli.logs import JsonFormatter, TextFormatter
from kvrelay.protocol.messages import Refused, SequenceUpdate, SequenceUpdates
from kvrelay.router.observability import request_log
from tests.support.cluster import eventually
from tests.support.router_harness import BODIES, WORD

ASKED = {"text": "private words", "sampling_params": {"stop": "halt"}}


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "kvrelay")
    return lambda message: [record for record in caplog.records if record.msg == message]


def id_of(router, path, body, header=None):
    router.headers = {"X-Request-Id": header} if header else {}
    with router.open(path, body) as reply:
        reply.read()
        return reply.headers["X-Request-Id"]


def dumped(folder):
    return [json.loads(line) for file in folder.glob("*.jsonl") for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize("path", BODIES)
def test_every_reply_has_an_id_and_a_sane_one_is_kept(router, path):
    for body in (BODIES[path], BODIES[path] | {"stream": True}, {}):
        assert id_of(router, path, body | {"rid": "body"}, "head-1") == "head-1"
        assert id_of(router, path, body | {"rid": "body"}, "a b") == "body"
    minted = {id_of(router, path, BODIES[path] | {"rid": rid}) for rid in (None, "a\r\nb: c", "a\n", "é", "a" * 200)}
    assert [bool(re.fullmatch("[0-9a-f]{32}", each)) for each in minted] == [True] * 5


def test_by_default_only_failed_attempts_are_logged(router, logged):
    router.node.mode, router.headers = "hold", {"X-Request-Id": "mine"}
    with router.sent("/generate", ASKED) as connection:
        router.node.tell(Refused(router.node.rooms(1)[0], "it broke", 502))
        router.node.tell(SequenceUpdates([SequenceUpdate(router.node.rooms(2)[1], [WORD], 0, "stop")]))
        connection.getresponse().read()
    router.settle()
    [line] = logged("an attempt failed")
    expected = {"request_id": "mine", "room": str(router.node.rooms(1)[0]), "decode_node": "d", "failure": "it broke"}
    assert line.fields.items() >= expected.items()
    assert not logged("a request ended")


@pytest.mark.parametrize("level", range(4))
def test_each_level_shows_more(start_router, logged, level):
    router = start_router(log_requests=True, log_requests_level=level)
    router.post("/generate", ASKED | {"text": "private" + " a" * 700 + " middle" + " a" * 700})
    line = str(eventually(lambda: logged("a request ended"))[0].fields)
    assert [word in line for word in ("timings", "halt", "private", "middle")] == [each <= level for each in range(4)]


@pytest.mark.parametrize("level", [1, 3])
def test_bans_are_counted_and_bad_words_are_shown_only_with_the_full_prompt(start_router, logged, level):
    router = start_router(log_requests=True, log_requests_level=level)
    router.post("/generate", {"text": "a", "bad_words": ["private"], "allowed_token_ids": [1, 9, 9]})
    sampling = eventually(lambda: logged("a request ended"))[0].fields["sequences"][0]["sampling"]
    words = router.node.submits[0].options.logits_params.bad_words
    assert (sampling["allowed_tokens"], sampling["bad_words"]) == (2, words if level == 3 else 2)
    assert "allowed_mask" not in sampling


def test_a_clients_text_stays_within_its_line(start_router, logged):
    text = 'a\n12:00:00 router: "forged" %s \x1b[2J \u2028'
    start_router(log_requests=True, log_requests_level=3).post("/generate", {"text": text})
    [record] = eventually(lambda: logged("a request ended"))
    assert all(kind("router").format(record).isprintable() for kind in (TextFormatter, JsonFormatter))
    assert json.loads(JsonFormatter("router").format(record))["sequences"][0]["prompt"] == text


def test_dumps_are_written_at_the_threshold_and_at_the_end(start_router, tmp_path):
    router = start_router(dump_requests_folder=tmp_path, dump_requests_threshold=2)
    ids = [id_of(router, "/generate", ASKED) for _ in range(3)]
    assert [line["request_id"] for line in eventually(lambda: dumped(tmp_path))] == ids[:2]
    router.settle()
    router.observers.close()
    assert [line["sequences"][0]["prompt"] for line in dumped(tmp_path)] == [ASKED["text"]] * 3
    assert [file.stat().st_mode & 0o077 for file in tmp_path.iterdir()] == [0, 0]


def test_only_its_own_oldest_files_make_way(start_router, tmp_path):
    (tmp_path / "requests-old.jsonl").write_text('{"request_id": "old"}')
    router = start_router(dump_requests_folder=tmp_path, dump_requests_threshold=1, dump_requests_gib=0)
    *_, last = [id_of(router, "/generate", ASKED) for _ in range(3)]
    router.settle()
    router.observers.close()
    assert {line["request_id"] for line in dumped(tmp_path)} == {"old", last}


def test_a_stuck_and_then_full_disk_costs_dumps_but_no_request(start_router, tmp_path, monkeypatch, caplog):
    unstuck = threading.Event()

    def open_full_disk(_path, mode):
        unstuck.wait(60)
        return open("/dev/full", mode)

    router = start_router(dump_requests_folder=tmp_path, dump_requests_threshold=1)
    monkeypatch.setattr(request_log, "MAX_WAITING_TOKENS", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_full_disk)
        router.post("/generate", ASKED)
        router.post("/generate", ASKED)
        eventually(lambda: "the disk is too slow" in caplog.text)
        unstuck.set()
        eventually(lambda: "No space left" in caplog.text)
    eventually(lambda: not list(tmp_path.iterdir()))
    eventually(lambda: router.post("/generate", ASKED) and dumped(tmp_path))


def test_logging_is_configured_at_run_time(start_router, logged, tmp_path):
    router = start_router(dump_requests_root=tmp_path)
    change = {"log_requests": True, "log_requests_level": 2, "dump_requests_threshold": 1, "log_level": "debug"}
    change["dump_requests_folder"] = str(tmp_path / "now")
    assert router.call("/configure_logging", change, method="GET") == router.call("/configure_logging") == (200, change)
    router.post("/generate", ASKED)
    eventually(lambda: dumped(tmp_path / "now"))
    router.post("/configure_logging", {"log_requests": False, "dump_requests_folder": "", "crash_dump_folder": None})
    router.post("/generate", ASKED)
    router.settle()
    router.observers.close()
    assert (len(logged("a request ended")), len(dumped(tmp_path / "now"))) == (1, 1)


def test_a_bad_field_is_refused_by_name_and_changes_nothing(start_router, tmp_path):
    router = start_router(dump_requests_root=(root := tmp_path / "root"))
    (root / "link").symlink_to(tmp_path)
    before = router.call("/configure_logging")
    bad = {"crash_dump_folder": "a", "log_requests_level": 4, "dump_requests_threshold": 0, "log_level": "a", "b": 1}
    folders = [("dump_requests_folder", each) for each in ("../out", str(tmp_path / "out"), "link/out", "a\0")]
    for name, value in [*bad.items(), *folders]:
        status, reply = router.call("/configure_logging", {"log_requests": True, name: value})
        assert (status, f"{name}`" in reply["error"]["message"]) == (400, True)
    assert (router.call("/configure_logging"), list(tmp_path.iterdir())) == (before, [root])
    assert router.status("/configure_logging?log_requests=true") == 400
    assert start_router().call("/configure_logging", {"dump_requests_folder": str(root)})[0] == 400
