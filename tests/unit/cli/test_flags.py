"""A flag that is given twice."""

import pytest

from kvrelay.protocol.errors import StartupError
from tests.support.command_line import COMMANDS, parsed


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"serve"}))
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
