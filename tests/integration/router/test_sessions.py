"""SGLang's rules for a session's history, seen in the prompts that reach the node."""

import shutil
import time

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from kvrelay.decode_node import session_store
from kvrelay.protocol.messages import SequenceUpdate, SequenceUpdates
from kvrelay.protocol.sessions import Session, SyncSession
from kvrelay.router.generation import sessions
from kvrelay.router.tokenizer import Tokenizer
from tests.support.router_harness import WORD, RouterHarness

OUT = [WORD, 200]


def turn(router, name, prompt, **params):
    """The whole prompt, or the status of the refusal."""
    body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "rid": name}
    status, _ = router.call("/generate", body | {"session_params": {"id": "s", **params}})
    return router.node.submits[-1].prompt if status == 200 else status


@pytest.fixture
def router(router):
    assert router.post("/open_session", {"capacity_of_str_len": 10, "session_id": "s"}) == "s"
    assert turn(router, "a", [1, 2]) == [1, 2]
    return router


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
def test_a_turn_continues_the_one_that_it_names(router, params, history):
    assert turn(router, "b", [3], **params) == [*history, 3]
    assert turn(router, "c", [], rid="b") == [*history, 3, *OUT]
    assert turn(router, "d", [4], rid="a") == [1, 2, *OUT, 4]


def test_replace_removes_the_other_branches_but_not_if_it_is_refused(router):
    for name, parent in ("ba", "cb"):
        turn(router, name, [3], rid=parent)
    assert turn(router, "x", [-1], rid="a", replace=True) == 400
    assert turn(router, "d", [4], rid="c") != 400
    assert turn(router, "e", [5], rid="a", replace=True) == [1, 2, *OUT, 5]
    assert [turn(router, f"on-{name}", [6], rid=name) == 400 for name in "abcde"] == [False, True, True, True, False]
    assert turn(router, "f", [7], replace=True) == [7]
    assert turn(router, "g", [8], rid="a") == 400


def test_what_is_not_there_is_refused(router):
    for name, params in [("a", {}), ("b", {"rid": "b"}), ("b", {"id": "other"}), ("b", {"share_history": True})]:
        assert turn(router, name, [3], **params) == 400
    for body in ({"session_id": "s"}, {"streaming": True}, {"timeout": 0}):
        assert router.call("/open_session", body)[0] == 400
    assert len(router.node.submits) == 1


def test_a_session_that_is_opened_again_is_empty(router):
    for _ in range(2):
        router.post("/close_session", {"session_id": "s"})
    assert turn(router, "b", [3]) == 400
    router.post("/open_session", {"session_id": "s"})
    assert (turn(router, "b", [3], rid="a"), turn(router, "a", [3])) == (400, [3])


def test_a_turn_that_outlasts_its_session_is_answered_but_joins_no_later_one(router):
    router.node.mode = "hold"
    with router.sent("/generate", {"input_ids": [3], "rid": "b", "session_params": {"id": "s"}}) as connection:
        room = router.node.rooms(2)[1]
        for path in ("/close_session", "/open_session"):
            router.post(path, {"session_id": "s"})
        router.node.tell(SequenceUpdates([SequenceUpdate(room, [WORD], 0, "length")]))
        assert connection.getresponse().status == 200
    assert turn(router, "c", [4], rid="b") == 400


@pytest.mark.parametrize(("module", "status"), [(sessions, 400), (session_store, 429)])
@pytest.mark.parametrize("limit", [("MAX_TURNS", 1), ("MAX_TOKENS", 6)])
def test_a_session_is_bounded_by_the_router_and_by_the_node(router, monkeypatch, module, status, limit):
    monkeypatch.setattr(module, *limit)
    assert turn(router, "b", [3], rid="a") == status


def test_a_full_node_opens_no_more_until_one_is_closed(router, monkeypatch):
    monkeypatch.setattr(session_store, "MAX_SESSIONS", 1)
    assert router.call("/open_session", {})[0] == 429
    router.post("/close_session", {"session_id": "s"})
    assert len(router.post("/open_session", {})) == 32


def test_only_the_first_turn_has_the_opening_token(start_router, chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 7)])
    backend.save(str(folder / "tokenizer.json"))
    router = start_router(RouterHarness(Tokenizer(folder)))
    router.post("/open_session", {"session_id": "s"})
    opening, letter = turn(router, "a", "x")
    assert turn(router, "b", "x", rid="a") == turn(router, "c", [7, letter], rid="a") == [opening, letter, *OUT, letter]


def listed(router, query=""):
    return [session["session_id"] for session in router.call(f"/list_sessions{query}")[1]["sessions"]]


def test_the_operator_lists_sessions_by_pages(router):
    for name in "tqr":
        router.post("/open_session", {"session_id": name, "timeout": 86400})
    first, second = (router.call(f"/list_sessions?limit=2{after}")[1] for after in ("", "&after=r"))
    assert [(page["total"], page["next"], page["complete"]) for page in (first, second)] == [
        (4, "r", True),
        (4, None, True),
    ]
    assert [session["session_id"] for session in first["sessions"] + second["sessions"]] == list("qrst")
    expected = {"session_id": "s", "timeout": 3600, "turns": 1, "tokens": 4, "nodes": ["d"]}
    assert expected.items() < second["sessions"][0].items()


def test_the_operator_purges_sessions_by_id_or_by_idle_time(router):
    for name in "tu":
        router.post("/open_session", {"session_id": name})
    router.node._rpc_handler._store._open["s"].expires -= 2000
    assert listed(router, "?idle_seconds=1000") == ["s"]
    assert (router.post("/purge_sessions", {"idle_seconds": 1000}), listed(router)) == ({"purged": 1}, ["t", "u"])
    assert (router.post("/purge_sessions", {"session_ids": ["u", "v"]}), listed(router)) == ({"purged": 1}, ["t"])
    assert turn(router, "b", [3], rid="a") == 400


def test_a_node_that_is_full_of_sessions_opens_more_after_a_purge(router):
    session = Session(1, 86400)
    for number in range(session_store.MAX_SESSIONS - 1):
        router.node._rpc_handler._store.put(SyncSession(0, str(number), seconds=86400), session, time.monotonic())
    assert (router.call("/open_session", {})[0], len(listed(router)), len(listed(router, "?limit=1000"))) == (
        429,
        100,
        1000,
    )
    assert (router.post("/purge_sessions", {"all": True}), listed(router)) == ({"purged": 8192}, [])
    router.post("/open_session", {})
    router.post("/open_session", {"session_id": "s"})
    assert turn(router, "a", [3]) == [3]


def test_a_bad_listing_or_purge_is_refused(router):
    for query in (
        "limit=0",
        "limit=1001",
        "limit=a",
        "idle_seconds=-1",
        "idle_seconds=nan",
        "id=s",
        "after=" + "a" * 300,
    ):
        assert router.call(f"/list_sessions?{query}")[0] == 400
    bodies = [{}, {"all": False}, {"all": True, "idle_seconds": 0}, {"idle_seconds": -1}, {"session_id": "s"}]
    for body in [*bodies, {"session_ids": "s"}, {"session_ids": ["s"] * 10_001}]:
        assert router.call("/purge_sessions", body)[0] == 400
    assert listed(router) == ["s"]


def test_a_clients_key_neither_lists_nor_purges(start_router):
    router = start_router(api_key="client", admin_key="operator")
    for key, status in [("client", 401), ("operator", 200)]:
        router.headers = {"Authorization": f"Bearer {key}"}
        assert (router.call("/list_sessions")[0], router.call("/purge_sessions", {"all": True})[0]) == (status, status)
