"""SGLang's rules for a session's history, seen in the prompts that reach the node."""

import shutil

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.processors import TemplateProcessing

from kvrelay.decode_node import shelf
from kvrelay.protocol.messages import Update, Updates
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
