"""`--config`."""

import pytest

from kvrelay.protocol.errors import StartupError
from tests.support.command_line import COMMANDS, parsed


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config.yaml").write_text(text)
        return f"--config={tmp_path}/config.yaml"

    return write


def test_a_file_gives_what_its_flags_would(config):
    text = """
        port: 9000
        kv_checksum: true
        draft-lookup: no
        api-key: 0123  # not a number
        lora: [a=x, b=y]
        threads: null
        kv-events-config: {publisher: zmq, hwm: 5}
    """
    flags = ["--port=9000", "--kv-checksum", "--api-key=0123", "--lora=a=x", "--lora=b=y"]
    events = '--kv-events-config={"publisher": "zmq", "hwm": 5}'
    assert parsed("up", config(text)) | {"config": None} == parsed("up", *flags, events)


def test_a_flag_overrides_a_variable_which_overrides_the_file(config, monkeypatch):
    monkeypatch.setenv("KVRELAY_PORT", "2")
    monkeypatch.setenv("KVRELAY_DECODE", "2")
    values = parsed("up", config("port: 1\ndecode: 1\nprefill: 0"), "--port=3")
    assert (values["port"], values["decode"], values["prefill"]) == (3, 2, 0)


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"serve"}))
def test_every_command_reads_one(command, config):
    with pytest.raises(StartupError, match=f"line 2: `kvrelay {command}` has no flag --nothing"):
        parsed(command, config("\nnothing: 1"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("kv-token: 5", r"`kvrelay up` has no flag --kv-token \(did you mean --kv-tokens\?\)"),
        ("port: 70000", "--port: .*65535"),
        ("port: many", "--port: .*integer"),
        ("port: [1, 2]", "--port takes one value"),
        ("dtype: int3", "--dtype: .*'int3' is not one of"),
        ("memory: inf", "--memory must be a finite number"),
        ("kv-checksum: 2", "--kv-checksum is a switch"),
        ("api-key: #sesame", "this flag has no value"),
        ("page-size: 8", "--page-size is given twice"),
        ("config: other.yaml", "one file cannot include another"),
        ("kv-events-config: {day: 2020-01-01}", "this value cannot be written as JSON"),
        ("\tport: 1", "while scanning"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(config, line, cause):
    with pytest.raises(StartupError, match=f"^--config .*config.yaml, line 3: {cause}"):
        parsed("up", config(f"# a comment\npage_size: 16\n{line}\n"))
