"""The model's tokenizer and chat template."""

from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from kvrelay.checkpoint.config import read_config, read_eos_ids
from kvrelay.checkpoint.files import tokenizer_digest
from kvrelay.protocol.errors import RequestError, StartupError


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        config = read_config(folder)
        self.digest = tokenizer_digest(folder)
        self.vocab_size, self.context_length = config.vocab_size, config.context_length
        try:
            self._pretrained: Any = AutoTokenizer.from_pretrained(folder)
            self._backend: Backend = self._pretrained.backend_tokenizer
        except Exception as error:  # the tokenizers library raises plain exceptions
            raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._backend.no_truncation()  # a tokenizer.json can have these saved in it
        self._backend.no_padding()
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self._max_characters = self.context_length * max(map(len, vocabulary))
        self.known_ids = frozenset(vocabulary.values())
        added = self._backend.get_added_tokens_decoder()
        self.ordinary_ids = self.known_ids - {token_id for token_id, token in added.items() if token.special}
        self.eos_ids = read_eos_ids(folder) | ({self._pretrained.eos_token_id} - {None})

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > self._max_characters:
            raise RequestError(
                f"a prompt of {len(text)} characters cannot fit the limit of {self.context_length} tokens"
            )
        # Unlike `encode`, this releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._pretrained.chat_template:
            raise RequestError("this model has no chat template; use /v1/completions")
        try:
            text = self._pretrained.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise RequestError(f"the model's chat template refuses `messages`: {error}") from error
        return self.encode(text, add_special_tokens=False)  # the template has put them in

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text
