import logging
from contextlib import ExitStack

import pytest

from kvrelay.router.text.tokenizer import Tokenizer
from tests.router.api.door import Door


@pytest.fixture(scope="session")
def chat_tokenizer(chat_model):
    return Tokenizer(chat_model)


@pytest.fixture
def open_door(chat_tokenizer, caplog):
    """Every test must leave the router idle, and with no error in its log."""
    with ExitStack() as stack:

        def start(door=None, **options):
            door = stack.enter_context((door or Door(chat_tokenizer, **options)).running())
            stack.callback(door.assert_idle)
            return door

        yield start
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


@pytest.fixture
def door(open_door):
    return open_door()
