"""The tokenizer and the incremental detokenizer, and the forms of a prompt: text, a chat, token ids or embeddings."""

import hashlib
import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers.models import BPE
from transformers import AutoTokenizer, TokenizersBackend

from kvrelay.checkpoint.config import ModelConfig
from kvrelay.checkpoint.families import read_config
from kvrelay.checkpoint.files import NO_TOKENIZER, read_eos_ids, tokenizer_digest
from kvrelay.checkpoint.kimi_tokenizer import read_kimi_tokenizer
from kvrelay.protocol.errors import MalformedRequest, PromptTooLong, RequestError, StartupError
from kvrelay.protocol.sampling_params import MAX_MAGNITUDE
from kvrelay.router.chat.template import ChatPrompt, ChatTemplate, ControlTokenEscaper, MultimodalChatTemplate, unescape
from kvrelay.router.token_boundaries import find_word_ends
from kvrelay.router.token_cache import TokenCache, encode_batch

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what the bytes of an incomplete character decode to
_CHARACTER_BYTES = 4
_MAX_WINDOW = 32

_SENTENCEPIECE = [
    {"type": "Replace", "pattern": {"String": "\N{LOWER ONE EIGHTH BLOCK}"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}


_CHARACTERS_PER_TOKEN = 6  # an overestimate, so that an ordinary prompt is tokenized only once
_CUT_TOKENS = 256  # far more than the extra tokens that cutting a text in mid-word can produce
NO_LIMIT = 2**24  # tokens; no request's body can hold more


_Decode = Callable[[list[int]], str]
_BYTE_OF = {0x100 + index: byte for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


class IncrementalDetokenizer:
    """Turns a stream of tokens into a stream of text, at a constant cost per token.

    A token's text depends on its neighbours: a leading space on the previous token, a multi-byte character on the next
    ones. So a window of recent tokens is decoded, and whatever its text gains with a token is new. Most tokens need no
    window: after a complete character they always add the same text, which is looked up in `token_texts`.
    """

    def __init__(
        self, decode: _Decode, token_texts: Mapping[int, str], visible_ids: Container[int], context: list[int]
    ) -> None:
        """`context` has the tokens that the text continues. Tokens outside `visible_ids` decode to nothing."""
        self._decode, self._token_texts, self._visible_ids = decode, token_texts, visible_ids
        self._window: list[int] = []  # empty unless a character is incomplete
        self._context_length = 0  # the leading tokens of the window that are only context
        self._emitted = 0  # the characters of the window's text that have been returned
        # The context for the next window; empty while one is open.
        self._settled = self._last_character(context) if context else []

    def push(self, token: int) -> str:
        if self._settled and (known := self._token_texts.get(token)):
            self._settled = [token]
            return known
        if token not in self._visible_ids:
            return ""
        if not self._window:
            self._open_window(self._settled)
        self._window.append(token)
        text = self._decode(self._window)
        settled = len(text.rstrip(_REPLACEMENT))
        if settled == len(text):
            delta = text[self._emitted :]
            self._settled, self._window = self._window[self._context_length :], []
        elif len(self._window) > _MAX_WINDOW:  # a run of invalid bytes: only the last can still become a character
            delta = text[self._emitted : -1]
            self._open_window(self._window[-_CHARACTER_BYTES:])
            self._emitted -= 1
        else:
            delta, self._emitted = text[self._emitted : settled], max(settled, self._emitted)
        return delta

    def flush(self) -> str:
        """The text that was held back for an incomplete character."""
        return self._decode(self._window)[self._emitted :] if self._window else ""

    def _last_character(self, context: list[int]) -> list[int]:
        """The fewest tokens at the end that decode to whole characters."""
        if context[-1] in self._token_texts:
            return context[-1:]
        tail = [token for token in context[-2 * _CHARACTER_BYTES :] if token in self._visible_ids]
        ends = (tail[start:] for start in reversed(range(len(tail))))
        earlier = ([token] for token in reversed(tail))  # a fallback: any text preserves the next leading space
        return next((tokens for tokens in chain(ends, earlier) if _REPLACEMENT not in self._decode(tokens)), [])

    def _open_window(self, context: list[int]) -> None:
        self._window, self._context_length, self._emitted = context, len(context), len(self._decode(context))
        self._settled = []


def build_token_texts(tokenizer: Backend, ids: Iterable[int]) -> dict[int, str]:
    """The text that each token adds after a complete character, for the tokens that are whole characters themselves.

    Empty if the tokenizer's decoder is not known to treat tokens independently.
    """
    if not _decodes_independently(tokenizer) or (anchor := tokenizer.token_to_id("a")) is None:
        return {}
    texts = ((token, tokenizer.decode([anchor, token], skip_special_tokens=False)[1:]) for token in ids)
    return {token: text for token, text in texts if _REPLACEMENT not in text}


def _decodes_independently(tokenizer: Backend) -> bool:
    """Whether a token can change its neighbour's text only by sharing a character with it."""
    if tokenizer.decoder is None:
        return False
    decoder = msgspec.json.decode(tokenizer.decoder.__getstate__())
    steps = decoder.get("decoders")
    return decoder["type"] in ("ByteLevel", "Metaspace") or steps in (_SENTENCEPIECE, [*_SENTENCEPIECE, _FIRST_SPACE])


def _is_byte_level(tokenizer: Backend) -> bool:
    return bool(tokenizer.decoder) and b'"ByteLevel"' in tokenizer.decoder.__getstate__()


class TokenBytes(dict[int, bytes]):
    """The bytes of each token, which need not be whole characters. Filled on lookup; an unknown id has no bytes."""

    def __init__(self, tokenizer: Backend, token_texts: Mapping[int, str]) -> None:
        self._tokenizer, self._token_texts = tokenizer, token_texts
        self._added = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items()}
        self._is_byte_level = _is_byte_level(tokenizer)

    def __missing__(self, token: int) -> bytes:
        if (name := self._tokenizer.id_to_token(token)) is None:
            return b""
        if text := self._token_texts.get(token) or self._added.get(token):
            self[token] = text.encode()
        elif self._is_byte_level:
            self[token] = name.translate(_BYTE_OF).encode("latin-1", "replace")
        elif byte := _BYTE_FALLBACK.fullmatch(name):
            self[token] = bytes.fromhex(byte[1])
        else:
            self[token] = name.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
        return self[token]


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
            raise PromptTooLong(f"`{self.field}` has {count} ids", limit=limit)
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
                raise PromptTooLong(f"`{self.field}` has {len(texts)} rows", limit=limit)
            for text in texts:  # one at a time, as the parser holds the GIL
                rows += (row := np.array(decoder.decode(text), "<f4").tobytes())
                so_far.update(row)
                ids.append(config.vocab_size + int.from_bytes(so_far.digest()[:8]) % spare_ids)
        except ValueError as error:
            raise MalformedRequest(f"row {len(ids)} of `{self.field}` needs {width} numbers: {error}") from None
        return ids, bytes(rows)


@dataclass(frozen=True, slots=True)
class TextPair:
    """A query and a document, which a cross-encoder reads together."""

    first: str
    second: str

    def __len__(self) -> int:
        return len(self.first) + len(self.second)


Prompt = str | ChatPrompt | TokenIdsPrompt
Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenizeOptions:
    """How a request wants its prompts tokenized: `add_special_tokens` and truncation."""

    add_special_tokens: bool | None = None  # by default a text gets them, and a chat has only its template's
    truncate_to: int | None = None  # tokens; `InputProcessor` replaces -1 with as many as fit
    side: Side = "left"  # the end that is cut off
    ending: tuple[int, ...] = ()  # a template's last tokens, which a prompt keeps though its right end is cut off


def _load(folder: Path) -> Any:
    if not (converted := read_kimi_tokenizer(folder)):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with NamedTemporaryFile() as file:  # given only an object, `transformers` would use its own conversion
        converted.save(file.name)
        return TokenizersBackend.from_pretrained(folder, tokenizer_file=file.name)


class Tokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None, has_text: bool = True) -> None:
        """With `has_text` False (--skip-tokenizer-init), prompts must be ids, and every id decodes to nothing."""
        self.folder, self.config = folder, (config := read_config(folder))
        self.digest, self.has_text = tokenizer_digest(folder), has_text
        if has_text and self.digest == NO_TOKENIZER:
            raise StartupError(f"{folder} has no tokenizer.json; to serve token ids alone, use --skip-tokenizer-init")
        self.vocab_size, self.context_length = config.vocab_size, config.max_position_embeddings
        try:
            self._pretrained = _load(folder) if has_text else TokenizersBackend(tokenizer_object=Backend(BPE()))
            self._backend: Backend = self._pretrained.backend_tokenizer
        except Exception as error:  # the tokenizers library raises plain exceptions
            raise StartupError(f"cannot load the tokenizer in {folder}: {error}") from error
        self.template = (
            MultimodalChatTemplate(self._pretrained, chat_template, folder, config.media_encoder)
            if config.media_encoder
            else ChatTemplate(self._pretrained, chat_template)
        )
        self._backend.no_truncation()  # a tokenizer.json can have these saved in it
        self._backend.no_padding()
        word_ends = find_word_ends(self._backend)
        self._control_tokens = ControlTokenEscaper(self._backend, self.template, word_ends)
        self._text_cache = TokenCache(self._encode_batch, word_ends)
        self._layouts = {(texts, adds): self._layout(texts, adds) for texts in (1, 2) for adds in (False, True)}
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.vocabulary, self._longest_token = vocabulary, max(map(len, vocabulary), default=0)
        self.known_ids = frozenset(vocabulary.values())
        self.has_ids_beyond_the_model = max(self.known_ids, default=0) >= self.vocab_size
        added = self._backend.get_added_tokens_decoder()
        self.ordinary_ids = self.known_ids - {token_id for token_id, token in added.items() if token.special}
        self.token_texts = build_token_texts(self._backend, self.ordinary_ids)
        self._token_bytes = TokenBytes(self._backend, self.token_texts)
        # A byte-level token has the same text at the start as after another, so it can be looked up there too.
        self._no_context = [vocabulary["a"]] if self.token_texts and _is_byte_level(self._backend) else []
        self.eos_ids = read_eos_ids(folder) | ({self._pretrained.eos_token_id} - {None})

    def encode(self, prompt: Prompt, limit: int, add_special_tokens: bool = True, salt: str | None = None) -> list[int]:
        """The prompt's token ids. A text far over `limit` tokens is refused without tokenizing all of it.

        A text is cached only if it is given a cache `salt`. A chat has its own.
        """
        if isinstance(prompt, TokenIdsPrompt):
            return prompt.decode(limit)
        self.require_text("a prompt of text" if isinstance(prompt, str) else "`messages`")
        if isinstance(prompt, ChatPrompt):
            return self.encode_rendered(self.render(prompt, limit), limit, prompt.salt)
        self._check_length(prompt, limit, salt)
        return _laid_out(self._layouts[1, add_special_tokens], [self._encode_bare(prompt, salt)])

    def encode_continuation(self, prompt: Prompt, limit: int) -> list[int]:
        """The token ids of a session's next turn: without a BOS token, as its history already has one."""
        ids = self.encode(prompt, limit, add_special_tokens=False)
        if self.has_text:
            marked, bare = (self.encode("a", limit, add_special_tokens=adds)[:1] for adds in (True, False))
            if ids[:1] == marked != bare:
                del ids[0]
        return ids

    def encode_with(
        self, prompt: Prompt | TextPair, limit: int, options: TokenizeOptions, salt: str | None = None
    ) -> list[int]:
        """Like `encode`, with a request's options. Truncation keeps the special tokens that the tokenizer adds.

        A pair loses tokens from its longer text first, as in `transformers`.
        """
        keep = options.truncate_to
        if isinstance(prompt, TokenIdsPrompt):
            return _truncated(prompt.decode(limit if keep is None else NO_LIMIT), keep, options.side)
        self.require_text("`messages`" if isinstance(prompt, ChatPrompt) else "a prompt of text")
        encode: Callable[[str], list[int]] = partial(self._encode_bare, salt=salt)
        if isinstance(prompt, ChatPrompt):
            texts = [self.render(prompt, limit if keep is None else NO_LIMIT)]
            encode = partial(self._control_tokens.encode, salt=prompt.salt)
        else:
            texts = [prompt] if isinstance(prompt, str) else [prompt.first, prompt.second]
        adds = not isinstance(prompt, ChatPrompt) if options.add_special_tokens is None else options.add_special_tokens
        layout = self._layouts[len(texts), adds]
        if keep is None or keep > limit:
            for text in texts:
                self._check_length(text, limit, salt)
        if keep is None:
            parts = [*map(encode, texts)]
        else:
            parts = [_encode_one_end(encode, text, keep, options.side) for text in texts]
            room = max(0, keep - sum(len(each) for each in layout if isinstance(each, list)))
            if options.ending and len(parts[0]) > room:
                parts[0][max(0, room - len(options.ending)) :] = options.ending
            parts = [*map(partial(_truncated, side=options.side), parts, _longest_first([*map(len, parts)], room))]
        return _truncated(_laid_out(layout, parts), keep, options.side)

    def truncate_text(self, text: str, tokens: int) -> str:
        """The start of a text that has at most this many tokens. A character that they would split is left out."""
        self.require_text("a prompt of text")

        def starts(part: str) -> list[int]:
            return [start for start, _ in self._backend.encode_batch([part], add_special_tokens=False)[0].offsets]

        found = _encode_one_end(starts, text, tokens, "right")
        return text[: found[tokens]] if len(found) > tokens else text

    def _encode_bare(self, text: str, salt: str | None) -> list[int]:
        return self._encode_batch([text])[0] if salt is None else self._text_cache.encode(text, salt)

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        return encode_batch(self._backend, texts)

    def _layout(self, texts: int, add_special_tokens: bool) -> list[int | list[int]]:
        """The parts of a prompt of one or two texts, in order: a text by its index, or a run of special tokens."""
        probe = self._backend.encode("a", "a" if texts == 2 else None, add_special_tokens=add_special_tokens)
        runs = groupby(zip(probe.sequence_ids, probe.ids, strict=True), lambda each: each[0])
        return [[token for _, token in run] if text is None else text for text, run in runs]

    def encode_rendered(self, text: str, limit: int, salt: str) -> list[int]:
        """The token ids of a text from `render`. Adds no special tokens, as the template writes its own."""
        self._check_length(text, limit, salt)
        return self._control_tokens.encode(text, salt)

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
        return IncrementalDetokenizer(self.decode, self.token_texts, visible_ids, context or self._no_context)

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
        if chat.rendered is None:  # a chat may be needed twice
            self._check_length(chat.guaranteed_text(), limit, chat.salt)
            try:
                chat.rendered = (chat.renderer or self.template.render)(self._control_tokens.escape(chat))
            except RequestError as error:
                raise RequestError(unescape(str(error))) from error
        return chat.rendered

    def _check_length(self, text: str, limit: int, salt: str | None) -> None:
        """Refuses a text that is far too long, by tokenizing ever longer prefixes of it."""
        most, cut = limit * self._longest_token, (limit + _CUT_TOKENS) * _CHARACTERS_PER_TOKEN
        if len(text) <= min(most, cut):
            return
        too_long = len(text := unescape(text)) > most
        while not too_long and cut < len(text):
            too_long = len(self._encode_bare(text[:cut], salt)) > limit + _CUT_TOKENS
            cut *= 2
        if too_long:
            raise PromptTooLong(f"its {len(text)} characters cannot fit", limit=limit)


def _laid_out(layout: list[int | list[int]], texts: list[list[int]]) -> list[int]:
    """The ids of a prompt's texts, among the special tokens of its layout."""
    ids: list[int] = []
    for part in layout:
        ids += part if isinstance(part, list) else texts[part]
    return ids


def _truncated(ids: list[int], keep: int | None, side: Side) -> list[int]:
    if keep is None:
        return ids
    return ids[max(0, len(ids) - keep) :] if side == "left" else ids[:keep]


def _encode_one_end(encode: Callable[[str], list[int]], text: str, keep: int, side: Side) -> list[int]:
    """Encodes as much of a text as it takes to know the `keep` tokens that remain once `side` is cut off."""
    cut = (keep + _CUT_TOKENS) * _CHARACTERS_PER_TOKEN
    while True:
        ids = encode(text[-cut:] if side == "left" else text[:cut])
        if cut >= len(text) or len(ids) > keep + _CUT_TOKENS:
            return ids
        cut *= 2


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """The most tokens that each of one or two texts may keep. The shorter one gets up to half of the room."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
