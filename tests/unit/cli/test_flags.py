"""A flag that is given twice."""

import pytest
from typer.main import get_command

from kvrelay.cli import app
from kvrelay.protocol.errors import StartupError

COMMANDS = get_command(app).commands


def parsed(command, *words):
    return COMMANDS[command].make_context(command, list(words)).params


@pytest.mark.parametrize("command", COMMANDS)
def test_a_second_value_is_refused_by_the_flags_name_alone(command):
    flags = [option.opts[0] for option in COMMANDS[command].params if not (option.is_flag or option.multiple)]
    assert flags
    for flag in flags:
        with pytest.raises(StartupError, match=f"^{flag} is given 2 times, but takes one value$"):
            parsed(command, flag, "first", f"{flag}=second")


def test_what_loses_no_value_may_be_repeated(monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", "from the environment")
    flags = parsed("up", "--lora=a=x", "--lora=b=y", "--kv-checksum", "--kv-checksum", "--api-key", "--api-key")
    assert (list(flags["lora"]), flags["kv_checksum"], flags["api_key"]) == (["a=x", "b=y"], True, "--api-key")
