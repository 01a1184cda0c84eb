"""A client's text reaches no log unless the operator has asked for it."""

import asyncio
import logging

import pytest

from kvrelay.cli.logs import JsonFormatter, TextFormatter
from kvrelay.net.redaction import redact_exception
from kvrelay.protocol.messages import Refused
from tests.support.router_harness import BODIES, reply_on, scrape

SECRET = "hush" + "word"  # not in one piece, as a traceback shows source lines


@pytest.fixture
def log_text(caplog):
    """All that was logged, in both formats."""
    caplog.set_level(logging.INFO, "kvrelay")
    return lambda: "\n".join(
        kind("router").format(each) for each in caplog.records for kind in (JsonFormatter, TextFormatter)
    )


@pytest.mark.parametrize("level", [None, 0, 1, 2])
def test_a_nodes_refusal_is_quoted_only_at_the_levels_that_show_prompts(start_router, log_text, level):
    router = start_router(log_requests=level is not None, log_requests_level=level or 0)
    router.node.mode = "hold"
    with router.sent("/generate", {"text": ["a", "b"], "sampling_params": {"regex": f"({SECRET}"}}) as connection:
        router.node.tell(*(Refused(room, f"{room}: cannot parse ({SECRET}", 400) for room in router.node.rooms(2)))
        assert SECRET in connection.getresponse().read().decode()
    router.settle()
    assert "an attempt failed" in log_text()
    assert (SECRET in log_text()) == (level == 2)


def test_errors_that_quote_a_request_are_logged_by_their_status(start_router, log_text):
    router = start_router(log_requests=True)
    for path, body in [
        ("/v1/completions", {"model": SECRET}),
        ("/v1/chat/completions", {"messages": [{"role": SECRET, "content": "a"}]}),
        ("/generate", {"lora_path": SECRET}),
        ("/generate", {"sampling_params": {SECRET: 1}}),
    ]:
        assert SECRET in str(router.call(path, BODIES[path] | body))
    for line in (f"GET /{SECRET} HTTP/1.1", f"{SECRET} / HTTP/1.1", f"GET / HTTP/1.1\r\n{SECRET}\0: a"):
        with router.raw(f"{line}\r\nHost: a\r\n\r\n".encode()) as connection:
            assert reply_on(connection).status in (400, 404)
    router.settle()
    assert "Not Found" in log_text()
    assert SECRET not in log_text() + str(scrape(router))


@pytest.mark.parametrize(("path", "body"), [("/generate", {"text": SECRET}), ("/tokenize", {"prompt": SECRET})])
@pytest.mark.parametrize("level", [logging.INFO, logging.DEBUG])
def test_a_traceback_has_its_messages_only_at_debug(router, log_text, caplog, monkeypatch, path, body, level):
    def broken(text, *_, **__):
        try:
            return int(text)
        except ValueError as error:
            raise LookupError(text) from error

    caplog.set_level(level, "kvrelay")
    monkeypatch.setattr(router.processor.tokenizer, "_encode_bare", broken)
    with router.open(path, body) as reply:
        assert reply.status == 500
    assert all(word in log_text() for word in ("in broken", "ValueError", "LookupError"))
    assert (SECRET in log_text()) == (level == logging.DEBUG)
    caplog.clear()


def test_the_event_loops_own_reports_are_redacted(log_text, monkeypatch):
    async def leave_failures_behind():
        loop = asyncio.get_running_loop()
        loop.call_soon(int, SECRET)
        loop.create_future().set_exception(KeyError(SECRET))
        await asyncio.sleep(0)

    monkeypatch.setattr(logging.getLogger("asyncio"), "filters", [redact_exception])
    asyncio.run(leave_failures_behind())
    assert ("ValueError" in log_text(), "KeyError" in log_text(), SECRET in log_text()) == (True, True, False)
