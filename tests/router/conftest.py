import json

import pytest

from chaos.live.models import TINY, VOCAB
from kvrelay.bench.shapes import write_tokenizer


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "config.json").write_text(json.dumps(TINY | {"model_type": "llama", "transformers_version": "5.17.0"}))
    write_tokenizer(VOCAB, folder)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    return folder
