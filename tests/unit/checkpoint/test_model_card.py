import pytest

from kvrelay.checkpoint.model_card import new_card, router_settings
from kvrelay.protocol.errors import StartupError
from kvrelay.settings import NamedModelSettings, RouterSettings

ROUTER = RouterSettings(served_model_name="own", chat_template="own.jinja", max_attempts=7)


def test_a_named_model_has_its_own_options_and_none_of_those_for_the_routers_model():
    card = new_card(NamedModelSettings("b", '{"model": "/there", "tool_call_parser": "hermes"}'), "org/b")
    assert card.source == "/there"
    assert router_settings(card, ROUTER) == RouterSettings(
        served_model_name="b", tool_call_parser="hermes", max_attempts=7
    )
    assert router_settings(new_card(NamedModelSettings("own"), "org/own"), ROUTER) == ROUTER


def test_a_folder_is_announced_by_a_path_that_holds_in_any_working_folder(tmp_path, monkeypatch):
    (tmp_path / "b").mkdir()
    monkeypatch.chdir(tmp_path)
    assert [new_card(NamedModelSettings("b"), model).source for model in ("b", "org/b")] == [f"{tmp_path}/b", "org/b"]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        (None, "{}", "needs --model-name"),
        *((name, None, "--model-name must have") for name in ("", "a:b", "a/../b", "a\n", "a" * 129)),
        ("b", "hermes", "JSON is malformed"),
        ("b", '{"api_key": "k"}', "'api_key' is not one of model, chat_template"),
        ("b", '{"tool_call_parser": "hermit"}', "'hermit' .*tool_call_parser"),
        ("b", '{"model": 1}', "Expected `str`"),
    ],
)
def test_bad_flags_are_refused_by_name(name, options, cause):
    with pytest.raises(StartupError, match=cause):
        new_card(NamedModelSettings(name, options), "org/b")
