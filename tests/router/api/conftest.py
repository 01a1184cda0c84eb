import json
import logging
from contextlib import ExitStack

import pytest

from chaos.live.models import TINY, VOCAB
from kvrelay.bench.shapes import write_tokenizer
from kvrelay.router.text.tokenizer import Tokenizer
from tests.router.api.door import Door


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "config.json").write_text(json.dumps(TINY | {"model_type": "llama", "transformers_version": "5.17.0"}))
    write_tokenizer(VOCAB, folder)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    return folder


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
