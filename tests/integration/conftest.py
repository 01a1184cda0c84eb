import logging
from contextlib import ExitStack

import pytest

from kvrelay.router.tokenizer import Tokenizer
from tests.support.router_harness import RouterHarness


@pytest.fixture(scope="session")
def chat_tokenizer(chat_model):
    return Tokenizer(chat_model)


@pytest.fixture
def start_router(chat_tokenizer, caplog):
    """Every test must leave the router idle, and with no error in its log."""
    with ExitStack() as stack:

        def start(router=None, **options):
            router = stack.enter_context((router or RouterHarness(chat_tokenizer, **options)).running())
            stack.callback(router.assert_idle)
            return router

        yield start
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def router(start_router):
    return start_router()
