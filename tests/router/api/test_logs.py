import json
import logging
import re
import threading
from pathlib import Path

import pytest

from kvrelay.cli.logs import JsonLines, TextLines
from kvrelay.protocol.messages import Refused, Update, Updates
from kvrelay.router.observe import dumps
from tests.router.api.door import BODIES, WORD
from tests.support.cluster import eventually

ASKED = {"text": "private words", "sampling_params": {"stop": "halt"}}


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "kvrelay")
    return lambda message: [record for record in caplog.records if record.msg == message]


def id_of(door, path, body, header=None):
    door.headers = {"X-Request-Id": header} if header else {}
    with door.open(path, body) as reply:
        reply.read()
        return reply.headers["X-Request-Id"]


def dumped(folder):
    return [json.loads(line) for file in folder.glob("*.jsonl") for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize("path", BODIES)
def test_every_reply_has_an_id_and_a_sane_one_is_kept(door, path):
    for body in (BODIES[path], BODIES[path] | {"stream": True}, {}):
        assert id_of(door, path, body | {"rid": "body"}, "head-1") == "head-1"
        assert id_of(door, path, body | {"rid": "body"}, "a b") == "body"
    minted = {id_of(door, path, BODIES[path] | {"rid": rid}) for rid in (None, "a\r\nb: c", "a\n", "é", "a" * 200)}
    assert [bool(re.fullmatch("[0-9a-f]{32}", each)) for each in minted] == [True] * 5


def test_by_default_only_failed_attempts_are_logged(door, logged):
    door.node.mode, door.headers = "hold", {"X-Request-Id": "mine"}
    with door.sent("/generate", ASKED) as connection:
        door.node.tell(Refused(door.node.rooms(1)[0], "it broke", 502))
        door.node.tell(Updates([Update(door.node.rooms(2)[1], [WORD], 0, "stop")]))
        connection.getresponse().read()
    door.settle()
    [line] = logged("an attempt failed")
    assert line.fields.items() >= {"request_id": "mine", "room": "1", "decode_node": "d", "failure": "it broke"}.items()
    assert not logged("a request ended")


@pytest.mark.parametrize("level", range(4))
def test_each_level_shows_more(open_door, logged, level):
    door = open_door(log_requests=True, log_requests_level=level)
    door.post("/generate", ASKED | {"text": "private" + " a" * 700 + " middle" + " a" * 700})
    line = str(eventually(lambda: logged("a request ended"))[0].fields)
    assert [word in line for word in ("timings", "halt", "private", "middle")] == [each <= level for each in range(4)]


def test_a_clients_text_stays_within_its_line(open_door, logged):
    text = 'a\n12:00:00 router: "forged" %s \x1b[2J \u2028'
    open_door(log_requests=True, log_requests_level=3).post("/generate", {"text": text})
    [record] = eventually(lambda: logged("a request ended"))
    assert all(kind("router").format(record).isprintable() for kind in (TextLines, JsonLines))
    assert json.loads(JsonLines("router").format(record))["sequences"][0]["prompt"] == text


def test_dumps_are_written_at_the_threshold_and_at_the_end(open_door, tmp_path):
    door = open_door(dump_requests_folder=tmp_path, dump_requests_threshold=2)
    ids = [id_of(door, "/generate", ASKED) for _ in range(3)]
    assert [line["request_id"] for line in eventually(lambda: dumped(tmp_path))] == ids[:2]
    door.settle()
    door.observers.close()
    assert [line["sequences"][0]["prompt"] for line in dumped(tmp_path)] == [ASKED["text"]] * 3
    assert [file.stat().st_mode & 0o077 for file in tmp_path.iterdir()] == [0, 0]


def test_only_its_own_oldest_files_make_way(open_door, tmp_path):
    (tmp_path / "requests-old.jsonl").write_text('{"request_id": "old"}')
    door = open_door(dump_requests_folder=tmp_path, dump_requests_threshold=1, dump_requests_gib=0)
    *_, last = [id_of(door, "/generate", ASKED) for _ in range(3)]
    door.settle()
    door.observers.close()
    assert {line["request_id"] for line in dumped(tmp_path)} == {"old", last}


def test_a_stuck_and_then_full_disk_costs_dumps_but_no_request(open_door, tmp_path, monkeypatch, caplog):
    unstuck = threading.Event()

    def open_full_disk(_path, mode):
        unstuck.wait(60)
        return open("/dev/full", mode)

    door = open_door(dump_requests_folder=tmp_path, dump_requests_threshold=1)
    monkeypatch.setattr(dumps, "MAX_WAITING_TOKENS", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_full_disk)
        door.post("/generate", ASKED)
        door.post("/generate", ASKED)
        eventually(lambda: "the disk is too slow" in caplog.text)
        unstuck.set()
        eventually(lambda: "No space left" in caplog.text)
    eventually(lambda: not list(tmp_path.iterdir()))
    eventually(lambda: door.post("/generate", ASKED) and dumped(tmp_path))


def test_logging_is_configured_at_run_time(open_door, logged, tmp_path):
    door = open_door(dump_requests_root=tmp_path)
    change = {"log_requests": True, "log_requests_level": 2, "dump_requests_threshold": 1, "log_level": "debug"}
    change["dump_requests_folder"] = str(tmp_path / "now")
    assert door.call("/configure_logging", change, method="GET") == door.call("/configure_logging") == (200, change)
    door.post("/generate", ASKED)
    eventually(lambda: dumped(tmp_path / "now"))
    door.post("/configure_logging", {"log_requests": False, "dump_requests_folder": "", "crash_dump_folder": None})
    door.post("/generate", ASKED)
    door.settle()
    door.observers.close()
    assert (len(logged("a request ended")), len(dumped(tmp_path / "now"))) == (1, 1)


def test_a_bad_field_is_refused_by_name_and_changes_nothing(open_door, tmp_path):
    door = open_door(dump_requests_root=(root := tmp_path / "root"))
    (root / "link").symlink_to(tmp_path)
    before = door.call("/configure_logging")
    bad = {"crash_dump_folder": "a", "log_requests_level": 4, "dump_requests_threshold": 0, "log_level": "a", "b": 1}
    folders = [("dump_requests_folder", each) for each in ("../out", str(tmp_path / "out"), "link/out", "a\0")]
    for name, value in [*bad.items(), *folders]:
        status, reply = door.call("/configure_logging", {"log_requests": True, name: value})
        assert (status, f"{name}`" in reply["error"]["message"]) == (400, True)
    assert (door.call("/configure_logging"), list(tmp_path.iterdir())) == (before, [root])
    assert door.status("/configure_logging?log_requests=true") == 400
    assert open_door().call("/configure_logging", {"dump_requests_folder": str(root)})[0] == 400
