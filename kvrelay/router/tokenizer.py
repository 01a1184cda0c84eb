"""The model's tokenizer, and the forms that a prompt can take: text, a chat, token ids or input embeddings."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers.models import BPE
from transformers import AutoTokenizer, TokenizersBackend

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import NO_TOKENIZER, read_eos_ids, tokenizer_digest
from kvrelay.protocol.errors import MalformedRequest, PromptTooLong, RequestError, StartupError
from kvrelay.protocol.sampling_params import MAX_MAGNITUDE
from kvrelay.router.chat.template import ChatPrompt, ChatTemplate, ControlTokenEscaper, MultimodalChatTemplate, unescape
from kvrelay.router.detokenizer import IncrementalDetokenizer, TokenBytes, build_token_texts

_CHARACTERS_PER_TOKEN = 6  # an overestimate, so that an ordinary prompt is tokenized only once
_CUT_TOKENS = 256  # far more than the extra tokens that cutting a text in mid-word can produce


@dataclass(frozen=True, slots=True)
class TokenIdsPrompt:
    """A prompt of token ids, still as undecoded JSON: decoding a large batch all at once would stall every stream."""

    json: msgspec.Raw
    field: str  # its name in the request body, for errors

    def __len__(self) -> int:
        """The size of the JSON in characters."""
        return len(self.json)

    def decode(self, limit: int) -> list[int]:
        text = bytes(self.json)
        if (count := text.count(b",") + 1) > limit:
            raise PromptTooLong(f"a prompt of {count} ids cannot fit the limit of {limit} tokens")
        try:
            return msgspec.json.decode(text, type=list[int], strict=b'"' in text)  # takes 2.0, but not "2"
        except ValueError as error:
            raise MalformedRequest(f"`{self.field}`: {error}") from None


@dataclass(frozen=True, slots=True)
class EmbedsPrompt:
    """A prompt of input embeddings (`input_embeds`), still as undecoded JSON."""

    json: msgspec.Raw
    field: str  # its name in the request body, for errors

    def __len__(self) -> int:
        """The size of the JSON in characters."""
        return len(self.json)

    def decode(self, limit: int, config: ModelConfig) -> tuple[list[int], bytes]:
        """Pseudo token ids beyond the vocabulary, and the float32 rows that they stand for.

        The ids key the prefix cache, so each is a hash of all rows up to and including its own.
        """
        width, spare_ids = config.hidden_size, 2**31 - config.vocab_size
        value = Annotated[float, msgspec.Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
        decoder = msgspec.json.Decoder(Annotated[list[value], msgspec.Meta(min_length=width, max_length=width)])
        ids: list[int] = []
        rows, so_far = bytearray(), hashlib.sha256()
        try:
            texts = msgspec.json.decode(self.json, type=list[msgspec.Raw])
            if len(texts) > limit:
                raise PromptTooLong(f"`{self.field}` has {len(texts)} rows, over the limit of {limit} tokens")
            for text in texts:  # one at a time, as the parser holds the GIL
                rows += (row := np.array(decoder.decode(text), "<f4").tobytes())
                so_far.update(row)
                ids.append(config.vocab_size + int.from_bytes(so_far.digest()[:8]) % spare_ids)
        except ValueError as error:
            raise MalformedRequest(f"row {len(ids)} of `{self.field}` needs {width} numbers: {error}") from None
        return ids, bytes(rows)


Prompt = str | ChatPrompt | TokenIdsPrompt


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
        self.template = MultimodalChatTemplate(*given, folder, encoder) if encoder else ChatTemplate(*given)
        self._backend.no_truncation()  # a tokenizer.json can have these saved in it
        self._backend.no_padding()
        self._control_tokens = ControlTokenEscaper(self._backend, self.template)
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.vocabulary, self._longest_token = vocabulary, max(map(len, vocabulary), default=0)
        self.known_ids = frozenset(vocabulary.values())
        added = self._backend.get_added_tokens_decoder()
        self.ordinary_ids = self.known_ids - {token_id for token_id, token in added.items() if token.special}
        self.token_texts = build_token_texts(self._backend, self.ordinary_ids)
        self._token_bytes = TokenBytes(self._backend, self.token_texts)
        self.eos_ids = read_eos_ids(folder) | ({self._pretrained.eos_token_id} - {None})

    def encode(self, prompt: Prompt, limit: int, add_special_tokens: bool = True) -> list[int]:
        """The prompt's token ids. A text far over `limit` tokens is refused without tokenizing all of it."""
        if isinstance(prompt, TokenIdsPrompt):
            return prompt.decode(limit)
        self.require_text("a prompt of text" if isinstance(prompt, str) else "`messages`")
        if isinstance(prompt, ChatPrompt):
            return self.encode_rendered(self.render(prompt, limit), limit)
        self._check_length(prompt, limit)
        ids: list[int] = self._tokenize(prompt, add_special_tokens=add_special_tokens).ids
        return ids

    def encode_rendered(self, text: str, limit: int) -> list[int]:
        """The token ids of a text from `render`. Adds no special tokens, as the template writes its own."""
        self._check_length(unescape(text), limit)
        return self._control_tokens.encode(text)

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def decode_batch(self, batch: list[list[int]], skip_special_tokens: bool) -> list[str]:
        """Decodes several sequences. Unlike `decode`, releases the GIL."""
        texts: list[str] = self._backend.decode_batch(batch, skip_special_tokens=skip_special_tokens)
        return texts

    def detokenizer(
        self, context: list[int], skip_special_tokens: bool, visible_ids: frozenset[int] | None = None
    ) -> IncrementalDetokenizer:
        visible_ids = visible_ids or (self.ordinary_ids if skip_special_tokens else self.known_ids)
        return IncrementalDetokenizer(self.decode, self.token_texts, visible_ids, context)

    def token_bytes(self, token: int) -> bytes:
        """The token's bytes as they appear inside a text, with any leading space."""
        return self._token_bytes[token]

    def token_text(self, token: int) -> str:
        return self._token_bytes[token].decode(errors="replace")

    def require_text(self, what: str) -> None:
        if not self.has_text:
            raise RequestError(f"{what} needs a tokenizer, and this router runs with --skip-tokenizer-init")

    def render(self, chat: ChatPrompt, limit: int) -> str:
        """Applies the chat template. Control tokens that the client has spelled out stay escaped in the result."""
        self._check_length(chat.guaranteed_text(), limit)
        try:
            return (chat.renderer or self.template.render)(self._control_tokens.escape(chat))
        except RequestError as error:
            raise RequestError(unescape(str(error))) from error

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
        """The text's `MediaEncoderRunner`. Unlike the backend's `encode`, releases the GIL."""
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
