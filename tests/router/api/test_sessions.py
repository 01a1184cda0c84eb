"""SGLang's rules for a session's history, seen in the prompts that reach the node."""

import shutil
import time

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from kvrelay.decode_node import shelf
from kvrelay.protocol.errands import Share
from kvrelay.protocol.messages import Update, Updates
from kvrelay.protocol.sessions import Session
from kvrelay.router.requests import sessions
from kvrelay.router.text.tokenizer import Tokenizer
from tests.router.api.door import WORD, Door

OUT = [WORD, 200]


def turn(door, name, prompt, **params):
    """The whole prompt, or the status of the refusal."""
    body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "rid": name}
    status, _ = door.call("/generate", body | {"session_params": {"id": "s", **params}})
    return door.node.submits[-1].prompt if status == 200 else status


@pytest.fixture
def door(door):
    assert door.post("/open_session", {"capacity_of_str_len": 10, "session_id": "s"}) == "s"
    assert turn(door, "a", [1, 2]) == [1, 2]
    return door


@pytest.mark.parametrize(
    ("params", "history"),
    [
        ({"rid": None}, []),
        ({"rid": "a", "offset": 0, "replace": None}, [1, 2, *OUT]),
        ({"rid": "a", "offset": 1.0}, [1]),
        ({"rid": "a", "offset": 99}, [1, 2, *OUT]),
        ({"rid": "a", "offset": -1}, [1, 2, WORD]),
        ({"rid": "a", "drop_previous_output": True}, [1, 2]),
        ({"rid": "a", "drop_previous_output": True, "offset": -1}, [1]),
    ],
)
def test_a_turn_continues_the_one_that_it_names(door, params, history):
    assert turn(door, "b", [3], **params) == [*history, 3]
    assert turn(door, "c", [], rid="b") == [*history, 3, *OUT]
    assert turn(door, "d", [4], rid="a") == [1, 2, *OUT, 4]


def test_replace_removes_the_other_branches_but_not_if_it_is_refused(door):
    for name, parent in ("ba", "cb"):
        turn(door, name, [3], rid=parent)
    assert turn(door, "x", [-1], rid="a", replace=True) == 400
    assert turn(door, "d", [4], rid="c") != 400
    assert turn(door, "e", [5], rid="a", replace=True) == [1, 2, *OUT, 5]
    assert [turn(door, f"on-{name}", [6], rid=name) == 400 for name in "abcde"] == [False, True, True, True, False]
    assert turn(door, "f", [7], replace=True) == [7]
    assert turn(door, "g", [8], rid="a") == 400


def test_what_is_not_there_is_refused(door):
    for name, params in [("a", {}), ("b", {"rid": "b"}), ("b", {"id": "other"}), ("b", {"share_history": True})]:
        assert turn(door, name, [3], **params) == 400
    for body in ({"session_id": "s"}, {"streaming": True}, {"timeout": 0}):
        assert door.call("/open_session", body)[0] == 400
    assert len(door.node.submits) == 1


def test_a_session_that_is_opened_again_is_empty(door):
    for _ in range(2):
        door.post("/close_session", {"session_id": "s"})
    assert turn(door, "b", [3]) == 400
    door.post("/open_session", {"session_id": "s"})
    assert (turn(door, "b", [3], rid="a"), turn(door, "a", [3])) == (400, [3])


def test_a_turn_that_outlasts_its_session_is_answered_but_joins_no_later_one(door):
    door.node.mode = "hold"
    with door.sent("/generate", {"input_ids": [3], "rid": "b", "session_params": {"id": "s"}}) as connection:
        room = door.node.rooms(2)[1]
        for path in ("/close_session", "/open_session"):
            door.post(path, {"session_id": "s"})
        door.node.tell(Updates([Update(room, [WORD], 0, "length")]))
        assert connection.getresponse().status == 200
    assert turn(door, "c", [4], rid="b") == 400


@pytest.mark.parametrize(("module", "status"), [(sessions, 400), (shelf, 429)])
@pytest.mark.parametrize("limit", [("MAX_TURNS", 1), ("MAX_TOKENS", 6)])
def test_a_session_is_bounded_by_the_router_and_by_the_node(door, monkeypatch, module, status, limit):
    monkeypatch.setattr(module, *limit)
    assert turn(door, "b", [3], rid="a") == status


def test_a_full_node_opens_no_more_until_one_is_closed(door, monkeypatch):
    monkeypatch.setattr(shelf, "MAX_SESSIONS", 1)
    assert door.call("/open_session", {})[0] == 429
    door.post("/close_session", {"session_id": "s"})
    assert len(door.post("/open_session", {})) == 32


def test_only_the_first_turn_has_the_opening_token(open_door, chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 7)])
    backend.save(str(folder / "tokenizer.json"))
    door = open_door(Door(Tokenizer(folder)))
    door.post("/open_session", {"session_id": "s"})
    opening, letter = turn(door, "a", "x")
    assert turn(door, "b", "x", rid="a") == turn(door, "c", [7, letter], rid="a") == [opening, letter, *OUT, letter]


def listed(door, query=""):
    return [session["session_id"] for session in door.call(f"/list_sessions{query}")[1]["sessions"]]


def test_the_operator_lists_sessions_by_pages(door):
    for name in "tqr":
        door.post("/open_session", {"session_id": name, "timeout": 86400})
    first, second = (door.call(f"/list_sessions?limit=2{after}")[1] for after in ("", "&after=r"))
    assert [(page["total"], page["next"], page["complete"]) for page in (first, second)] == [
        (4, "r", True),
        (4, None, True),
    ]
    assert [session["session_id"] for session in first["sessions"] + second["sessions"]] == list("qrst")
    expected = {"session_id": "s", "timeout": 3600, "turns": 1, "tokens": 4, "nodes": ["d"]}
    assert expected.items() < second["sessions"][0].items()


def test_the_operator_purges_sessions_by_id_or_by_idle_time(door):
    for name in "tu":
        door.post("/open_session", {"session_id": name})
    door.node._desk._shelf._open["s"].expires -= 2000
    assert listed(door, "?idle_seconds=1000") == ["s"]
    assert (door.post("/purge_sessions", {"idle_seconds": 1000}), listed(door)) == ({"purged": 1}, ["t", "u"])
    assert (door.post("/purge_sessions", {"session_ids": ["u", "v"]}), listed(door)) == ({"purged": 1}, ["t"])
    assert turn(door, "b", [3], rid="a") == 400


def test_a_node_that_is_full_of_sessions_opens_more_after_a_purge(door):
    session = Session(1, 86400)
    for number in range(shelf.MAX_SESSIONS - 1):
        door.node._desk._shelf.put(Share(0, str(number), seconds=86400), session, time.monotonic())
    assert (door.call("/open_session", {})[0], len(listed(door)), len(listed(door, "?limit=1000"))) == (429, 100, 1000)
    assert (door.post("/purge_sessions", {"all": True}), listed(door)) == ({"purged": 8192}, [])
    door.post("/open_session", {})
    door.post("/open_session", {"session_id": "s"})
    assert turn(door, "a", [3]) == [3]


def test_a_bad_listing_or_purge_is_refused(door):
    for query in (
        "limit=0",
        "limit=1001",
        "limit=a",
        "idle_seconds=-1",
        "idle_seconds=nan",
        "id=s",
        "after=" + "a" * 300,
    ):
        assert door.call(f"/list_sessions?{query}")[0] == 400
    bodies = [{}, {"all": False}, {"all": True, "idle_seconds": 0}, {"idle_seconds": -1}, {"session_id": "s"}]
    for body in [*bodies, {"session_ids": "s"}, {"session_ids": ["s"] * 10_001}]:
        assert door.call("/purge_sessions", body)[0] == 400
    assert listed(door) == ["s"]


def test_a_clients_key_neither_lists_nor_purges(open_door):
    door = open_door(api_key="client", admin_key="operator")
    for key, status in [("client", 401), ("operator", 200)]:
        door.headers = {"Authorization": f"Bearer {key}"}
        assert (door.call("/list_sessions")[0], door.call("/purge_sessions", {"all": True})[0]) == (status, status)
