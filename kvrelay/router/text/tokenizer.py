"""The model's tokenizer: encodes text and chats to token ids within a length limit, and decodes them."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers.models import BPE
from transformers import AutoTokenizer, TokenizersBackend

from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import NO_TOKENIZER, read_eos_ids, tokenizer_digest
from kvrelay.protocol.errors import PromptTooLong, RequestError, StartupError
from kvrelay.router.media.template import MediaTemplate
from kvrelay.router.text.chat import Chat, Template
from kvrelay.router.text.control_tokens import ControlTokens, unescaped
from kvrelay.router.text.detokenizer import Detokenizer
from kvrelay.router.text.ids import Ids
from kvrelay.router.text.pieces import find_pieces
from kvrelay.router.text.spelling import Spelling

_CHARACTERS_PER_TOKEN = 6  # an overestimate, so that an ordinary prompt is tokenized only once
_CUT_TOKENS = 256  # far more than the extra tokens that cutting a text in mid-word can produce


Prompt = str | Chat | Ids


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None, has_text: bool = True) -> None:
        """With `has_text` False (--skip-tokenizer-init), prompts must be ids, and every id decodes to nothing."""
        self.folder, self.config = folder, (config := read_config(folder))
        self.digest, self.has_text = tokenizer_digest(folder), has_text
        if has_text and self.digest == NO_TOKENIZER:
            raise StartupError(f"{folder} has no tokenizer.json; to serve token ids alone, use --skip-tokenizer-init")
        self.vocab_size, self.context_length = config.vocab_size, config.max_position_embeddings
        try:
            self._pretrained: Any = (
                AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                if has_text
                else TokenizersBackend(tokenizer_object=Backend(BPE()))
            )
            self._backend: Backend = self._pretrained.backend_tokenizer
        except Exception as error:  # the tokenizers library raises plain exceptions
            raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
        given, encoder = (self._pretrained, chat_template), config.media_encoder
        self.template = MediaTemplate(*given, folder, encoder) if encoder else Template(*given)
        self._backend.no_truncation()  # a tokenizer.json can have these saved in it
        self._backend.no_padding()
        self._control_tokens = ControlTokens(self._backend, self.template)
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.vocabulary, self._longest_token = vocabulary, max(map(len, vocabulary), default=0)
        self.known_ids = frozenset(vocabulary.values())
        added = self._backend.get_added_tokens_decoder()
        self.ordinary_ids = self.known_ids - {token_id for token_id, token in added.items() if token.special}
        self.pieces = find_pieces(self._backend, self.ordinary_ids)
        self._token_bytes = Spelling(self._backend, self.pieces)
        self.eos_ids = read_eos_ids(folder) | ({self._pretrained.eos_token_id} - {None})

    def encode(self, prompt: Prompt, limit: int, add_special_tokens: bool = True) -> list[int]:
        """The prompt's token ids. A text far over `limit` tokens is refused without tokenizing all of it."""
        if isinstance(prompt, Ids):
            return prompt.decode(limit)
        self.require_text("a prompt of text" if isinstance(prompt, str) else "`messages`")
        if isinstance(prompt, Chat):
            return self.encode_rendered(self.render(prompt, limit), limit)
        self._check_length(prompt, limit)
        ids: list[int] = self._tokenize(prompt, add_special_tokens=add_special_tokens).ids
        return ids

    def encode_rendered(self, text: str, limit: int) -> list[int]:
        """The token ids of a text from `render`. Adds no special tokens, as the template writes its own."""
        self._check_length(unescaped(text), limit)
        return self._control_tokens.encode(text)

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def decode_all(self, batch: list[list[int]], skip_special_tokens: bool) -> list[str]:
        """Decodes several sequences. Unlike `decode`, releases the GIL."""
        texts: list[str] = self._backend.decode_batch(batch, skip_special_tokens=skip_special_tokens)
        return texts

    def detokenizer(
        self, context: list[int], skip_special_tokens: bool, shown_ids: frozenset[int] | None = None
    ) -> Detokenizer:
        shown_ids = shown_ids or (self.ordinary_ids if skip_special_tokens else self.known_ids)
        return Detokenizer(self.decode, self.pieces, shown_ids, context)

    def token_bytes(self, token: int) -> bytes:
        """The token's bytes as they appear inside a text, with any leading space."""
        return self._token_bytes[token]

    def token_text(self, token: int) -> str:
        return self._token_bytes[token].decode(errors="replace")

    def require_text(self, what: str) -> None:
        if not self.has_text:
            raise RequestError(f"{what} needs a tokenizer, and this router runs with --skip-tokenizer-init")

    def render(self, chat: Chat, limit: int) -> str:
        """Applies the chat template. Control tokens that the client has spelled out stay escaped in the result."""
        self._check_length(chat.surely_shown(), limit)
        try:
            return (chat.renderer or self.template.render)(self._control_tokens.escape(chat))
        except RequestError as error:
            raise RequestError(unescaped(str(error))) from error

    def _check_length(self, text: str, limit: int) -> None:
        """Refuses a text that is far too long, by tokenizing ever longer prefixes of it."""
        too_long = len(text) > limit * self._longest_token
        cut = (limit + _CUT_TOKENS) * _CHARACTERS_PER_TOKEN
        while not too_long and cut < len(text):
            too_long = len(self._tokenize(text[:cut], add_special_tokens=False)) > limit + _CUT_TOKENS
            cut *= 2
        if too_long:
            raise PromptTooLong(f"a prompt of {len(text)} characters cannot fit the limit of {limit} tokens")

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> Any:
        """The text's `Encoding`. Unlike the backend's `encode`, releases the GIL."""
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
