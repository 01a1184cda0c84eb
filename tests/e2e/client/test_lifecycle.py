"""Starting, joining, and leaving nothing behind."""

import inspect
import multiprocessing
import os
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kvrelay import ControlError, Engine, RequestError, StartupError
from kvrelay.cli import app
from kvrelay.cli.flags import with_flags
from kvrelay.cli.serve import up
from kvrelay.client.local_cluster import FLAGS
from tests.e2e.client.helpers import MARK, SMALL, marked, marked_environment, params
from tests.support.cluster import eventually

SCRIPT = f"""
import sys
from kvrelay import Engine

engine = Engine(model=sys.argv[1], prefill=0, **{SMALL})
engine.generate("a", {params(1)})
assert not {{"torch", "transformers"}} & sys.modules.keys()
print("serving", flush=True)
exec(input())
"""


def test_importing_the_package_imports_nothing_more():
    code = "import sys, kvrelay; print([name for name in sys.modules if name.startswith(('kvrelay.', 'aiohttp'))])"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"[]\n"


def test_every_flag_of_up_is_a_keyword():
    assert FLAGS.keys() == inspect.signature(with_flags(up)).parameters.keys() - {"config"}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"prefil": 2}, "`prefil` is not a flag of `kvrelay up`; did you mean `prefill`?"),
        ({"decode": 0}, "`decode` must be at least 1, not 0"),
        ({"page_size": "16"}, "`page_size`: Expected `int`, got `str`"),
        ({"dtype": "int4"}, "`dtype`: Invalid enum value 'int4'"),
        ({"model": "a", "model_path": "b"}, "the same flag"),
        ({"timeout": 0}, "`timeout` must be"),
        ({"api_key": "two\nlines"}, "`api_key` takes one line"),
        ({"admin_key": " "}, "`admin_key` takes one line"),
        ({"url": "", "prefill": 2}, "`prefill` does not apply with `url`"),
        ({"url": "ftp://"}, "`url` takes URLs like"),
    ],
)
def test_bad_keywords_are_refused_by_name(keywords, cause):
    with pytest.raises(StartupError) as caught:
        Engine(**keywords)
    assert cause in str(caught.value)


def test_a_cluster_that_cannot_start_tells_why_and_leaves_nothing(tmp_path, tiny, monkeypatch):
    environment = marked_environment()
    monkeypatch.setenv(MARK, environment[MARK])
    with pytest.raises(StartupError, match=r"config\.json"):
        Engine(model=tmp_path)
    with pytest.raises(StartupError, match="not ready within the `timeout`"):
        Engine(model=tiny, timeout=0.01)
    eventually(lambda: not marked(environment))


def test_a_router_that_does_not_answer_cannot_be_joined():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(StartupError, match=r"cannot join .* no answer"):
            Engine(url=f"127.0.0.1:{ours.getsockname()[1]}")
        ours.listen()
        with pytest.raises(StartupError, match=r"cannot join .* did not answer in time"):
            Engine(url=f"127.0.0.1:{ours.getsockname()[1]}", timeout=0.1)


def test_an_engine_that_joins_uses_its_keys_and_leaves_the_cluster_running(engine, joined, tiny):
    assert joined.get_model_info()["model_path"] == joined.get_server_info()["model_path"] == str(tiny)
    assert joined.flush_cache().startswith("Cache flushed")
    joined.shutdown()
    with pytest.raises(RequestError, match="shut down"):
        joined.generate("a")
    with Engine(url=engine.url) as keyless:
        with pytest.raises(RequestError, match="--api-key"):
            keyless.generate("a")
        with pytest.raises(ControlError, match="--admin-key") as caught:
            keyless.flush_cache()
    assert (caught.value.status, caught.value.nodes) == (401, [])
    assert engine.generate("a", params(2))["meta_info"]["completion_tokens"] == 2


def test_a_key_that_was_read_from_a_file_may_end_in_a_line_break(engine):
    with Engine(url=engine.url, api_key="client\n", admin_key="admin\r\n") as other:
        assert other.get_model_info() == engine.get_model_info()
        assert len(other.get_cluster()["nodes"]) == 2
    shown = CliRunner().invoke(app, ["status", "--url", engine.url, "--admin-key", "admin\n"], catch_exceptions=False)
    assert "decode-0" in shown.output


def test_a_fork_is_told_to_join_and_stops_nothing(engine):
    def forked():
        with pytest.raises(RequestError, match="fork"):
            engine.generate("a")
        engine.shutdown()

    child = multiprocessing.get_context("fork").Process(target=forked)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert engine.generate("a", params(1))["output_ids"]


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (signal.SIGKILL, -signal.SIGKILL),
        pytest.param(signal.SIGINT, -signal.SIGINT, marks=pytest.mark.long),
        pytest.param("pass", 0, marks=pytest.mark.long),
        pytest.param("1 / 0", 1, marks=pytest.mark.long),
        pytest.param("del engine; import psutil; assert not psutil.Process().children()", 0, marks=pytest.mark.long),
    ],
)
def test_no_process_outlives_a_script(tiny, tmp_path, ending, code):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    environment, pipes = marked_environment(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = ["env", "--default-signal=INT", sys.executable, path, tiny]
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as script:
        assert script.stdout.readline() == "serving\n"
        assert len(marked(environment)) >= 5
        if isinstance(ending, str):
            print(ending, file=script.stdin, flush=True)
        else:
            os.killpg(script.pid, ending)  # as a terminal does
        assert script.wait(100) == code
    eventually(lambda: not marked(environment))


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_a_script_that_ends_during_the_start(tiny, ending):
    environment, command = marked_environment(), ["env", "--default-signal=INT", sys.executable, "-c", SCRIPT, tiny]
    with subprocess.Popen(command, env=environment, start_new_session=True) as script:
        eventually(lambda: len(marked(environment)) >= 5)
        os.killpg(script.pid, ending)
        assert script.wait(100) == -ending
    eventually(lambda: not marked(environment))
