"""The chat template: renders a conversation into a prompt, with the client's control tokens escaped."""

import inspect
import re
import secrets
from bisect import bisect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, groupby, islice
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import regex
from msgspec import Struct
from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from kvrelay.checkpoint.files import read_json
from kvrelay.checkpoint.media_encoders import AudioEncoderConfig, ImageEncoderConfig, MediaEncoderConfig
from kvrelay.protocol.errors import RequestError, StartupError
from kvrelay.protocol.reply_formats import ALL_TOOL_CALL_FORMATS, REASONING_FORMATS
from kvrelay.router.media.inputs import IMAGE_TOKENS, MEDIA_TAGS, SENTINELS, Modality, media_tags, sentinel_for
from kvrelay.router.token_boundaries import WordEnds, boundary_tokens
from kvrelay.router.token_cache import TokenCache, encode_batch

_Json = dict[str, Any]

# What `apply_chat_template` calls, once it has copied a whole chat to convert message objects, of which ours has none.
_render_chats: Callable[..., Any] = render_jinja_template

MAX_ESCAPES = 2**17  # in one chat

_PROBE = "Is this shown?"
# A header's tags are left out, as with them a client's text could start another turn.
_REASONING_TAGS = {(each.opener.strip(), each.closer) for each in REASONING_FORMATS.values() if not each.next_message}
# How a media item is written if the template does not render it.
_MEDIA_AS_TEXT = MEDIA_TAGS | {"audio": f"<|audio_bos|>{MEDIA_TAGS['audio']}<|audio_eos|>\n"}

# Digits pass unchanged through whatever a template does to a string, such as `tojson` or `upper`.
_SEPARATOR = str(10**19 + secrets.randbelow(10**19))
_ALIAS = f"<{secrets.token_hex(12)}:{{}}>"
_REPLY_MARKERS = {
    *(tag.removesuffix("thought") for tags in _REASONING_TAGS for tag in tags),
    *(marker for each in ALL_TOOL_CALL_FORMATS for marker in (each.opener, each.closer)),
} - {"", "```", "Action:"}
_CALL_MARKUP = " ".join(each.markup for each in ALL_TOOL_CALL_FORMATS)
_WIDE_CAPITAL = "\N{FULLWIDTH LATIN CAPITAL LETTER A}"
_BETWEEN_BARS = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_WORD_AND_PUNCTUATION = re.compile(r"(?s)(?=.*\w)(?=.*[^\w\s])")
# A template can complete these parts of a token, as when it writes a schema's key between angle brackets.
_TOKEN_END = re.compile(r"[^\s<>\[\]]*+[>\]]")
_TOKEN_START = re.compile(r"(?:[<\[]|\A[|/\uff5c])[^\s<>\[\]]*+\Z")


@dataclass(slots=True)
class ChatPrompt:
    """A conversation and the arguments for rendering it with the chat template."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # `chat_template_kwargs`
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    keep_trailing_space: bool = False  # of the continued message, even if the template trims it
    renderer: Callable[["ChatPrompt"], str] | None = None  # replaces `ChatTemplate.render`
    salt: str = ""  # only chats with the same share entries of the `TokenCache`
    rendered: str | None = field(default=None, init=False, compare=False)  # by `Tokenizer.render`; not in a copy

    def __len__(self) -> int:
        """The approximate size in characters."""
        return len(msgspec.json.encode((self.messages, self.tools, self.variables)))

    def guaranteed_text(self) -> str:
        """The text that any template renders. Templates trim messages, and drop reasoning from the assistant's."""
        return "\n".join(message["content"].strip() for message in self.messages if message["role"] != "assistant")


class ChatTemplate:
    """The model's Jinja chat template, rendered by `transformers`."""

    media_tags: tuple[str, ...] = ()  # the strings that stand for a media item in the rendered text

    def __init__(self, pretrained: Any, custom: str | None = None) -> None:
        """`pretrained` is a `transformers` tokenizer. `custom` is the path given by --chat-template, if any."""
        self._pretrained, self._takes_strings = pretrained, True
        if custom:
            pretrained.chat_template = _read_custom(Path(custom))
        elif isinstance(pretrained.chat_template, str):  # `transformers` would copy a BOM into every prompt
            pretrained.chat_template = pretrained.chat_template.removeprefix("\N{BYTE ORDER MARK}")
        own = pretrained.chat_template or ""
        self.source: str = "\n".join(own.values()) if isinstance(own, dict) else own  # there may be one just for tools
        self._variables = {name: token for name, token in pretrained.special_tokens_map.items() if name in self.source}
        if custom:
            self._check_syntax(custom)
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"} - {"documents"}
        added = pretrained.added_tokens_decoder.items()
        self.markers: dict[str, int] = {  # see `lark.Markers`
            token.content: at for at, token in added if token.special or re.fullmatch("(?s)<.*>", token.content)
        }
        if not self.shows(_PROBE, _PROBE):  # the template may expect content as a list of parts
            self._takes_strings = False
            self._takes_strings = not self.shows(_PROBE, _PROBE)

    def shows(self, content: str, expected: str) -> bool:
        """Whether a user message with this content renders to a prompt that contains `expected`."""
        return expected in self.try_render(ChatPrompt([{"role": "user", "content": content}]))

    def try_render(self, chat: ChatPrompt) -> str:
        """The prompt, or an empty string if the template refuses the chat."""
        try:
            return self.render(chat)
        except RequestError:
            return ""

    def render(self, chat: ChatPrompt) -> str:
        if not self.source:
            raise RequestError("this model has no chat template; use /v1/completions, or start with --chat-template")
        if reserved := self._reserved.intersection(chat.variables):
            raise RequestError(f"`chat_template_kwargs` may not set {min(reserved)!r}")
        try:
            return self._apply(chat)
        except Exception as error:  # a template can raise whatever Python can
            given = {"`messages`": True, "`tools`": chat.tools, "`chat_template_kwargs`": chat.variables}
            given |= {f"`{name}`": name in chat.variables for name in ("reasoning_effort", "documents")}
            names = [
                name
                for name, value in (given | {"`continue_final_message`": chat.continue_final_message}).items()
                if value
            ]
            raise RequestError(f"the chat template refuses {' or '.join(names)}: {str(error)[:400]}") from error

    def _apply(self, chat: ChatPrompt) -> str:
        prefix = chat.messages[-1]["content"] if chat.continue_final_message else ""
        # A template would rewrite or drop the prefix's reasoning, as it does in a finished turn.
        for opener, closer in sorted(_REASONING_TAGS) if prefix else ():
            if opener in prefix or closer in prefix:
                opened = self._apply(
                    replace(chat, messages=chat.messages[:-1], add_generation_prompt=True, continue_final_message=False)
                )
                empty = rf"{re.escape(opener)}\s*+(?:{re.escape(closer)}\s*+)?\Z"
                return (re.sub(empty, "", opened) if opener in prefix else opened) + prefix
        texts, _ = _render_chats(
            [self._format_messages(chat.messages)],
            tools=chat.tools,
            chat_template=self._pretrained.get_chat_template(tools=chat.tools),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            **self._variables | chat.variables,
        )
        text: str = texts[0]
        return text.rstrip() + prefix[len(prefix.rstrip()) :] if chat.keep_trailing_space and prefix.strip() else text

    def _format_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages, with their content in the form that the template expects: a string or a list of parts."""
        if self._takes_strings:
            return messages
        return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]

    def _check_syntax(self, path: str) -> None:
        """Only a trial render checks a template's syntax, as `transformers` adds Jinja tags."""
        try:
            self._apply(ChatPrompt([{"role": "user", "content": "Hello"}]))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template {path}, line {error.lineno}: {error.message}") from error
        except Exception:  # the template may need other messages, or variables
            return


def _read_custom(path: Path) -> str:
    try:
        source = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --chat-template {path}: {error}") from error
    if "messages" not in source:
        raise StartupError(f"--chat-template {path} never uses `messages`")
    return source


class _ChatTemplateFile(Struct):
    chat_template: str


class MultimodalChatTemplate(ChatTemplate):
    """The chat template of a model that takes images, video or audio.

    Some templates take only strings, some only lists of parts, and few know video. A trial render finds out which.
    """

    def __init__(self, pretrained: Any, custom: str | None, folder: Path, encoder: MediaEncoderConfig) -> None:
        # the processor's template, which a tokenizer does not read
        if (path := folder / "chat_template.json").exists():
            pretrained.chat_template = read_json(path, _ChatTemplateFile).chat_template
        self._modality: Modality = "audio" if isinstance(encoder, AudioEncoderConfig) else "image"
        tags, self._as_text, self._takes_parts = media_tags(encoder), _MEDIA_AS_TEXT, True
        self.media_tags = tuple(tags.values())
        if isinstance(encoder, ImageEncoderConfig):
            self._as_text = _MEDIA_AS_TEXT | {"image": tags["image"].join(IMAGE_TOKENS[encoder.tower].around_tag)}
        super().__init__(pretrained, custom)
        self._takes_parts = self.shows(sentinel_for(self._modality), tags[self._modality])

    def _format_messages(self, messages: list[_Json]) -> list[_Json]:
        return [message | {"content": self._content(message["role"], message["content"])} for message in messages]

    def _content(self, role: str, text: str) -> str | list[_Json]:
        """A template that takes a user's content in either form may still print a tool's list of parts as it is."""
        texts_and_modalities = SENTINELS.split(text)
        if self._takes_strings and (not self._takes_parts or role == "tool" or len(texts_and_modalities) == 1):
            return SENTINELS.sub(lambda sentinel: self._as_text[sentinel[1]], text)
        parts = [
            self._media_part(each) if at % 2 else _text_part(each)
            for at, each in enumerate(texts_and_modalities)
            if each
        ]
        return parts or [_text_part("")]

    def _media_part(self, modality: str) -> _Json:
        if modality == self._modality and self._takes_parts:
            return {"type": modality, modality: ""}
        return _text_part(self._as_text[modality])


class ControlTokenEscaper:
    """Keeps a client's text in a chat from being tokenized as control tokens (prompt injection).

    Before the template is rendered, a separator is inserted into each control token that the client has spelled out.
    Any control token that is intact in the rendered prompt therefore comes from the template.

    Control tokens are the special tokens, and added tokens that are markup. Gemma's `<table>` is plain text.
    """

    def __init__(self, backend: Tokenizer, template: ChatTemplate, word_ends: WordEnds) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        turns, tool_turns = _sample_turns(template), _sample_tool_turns(template)
        written = template.source + turns + tool_turns
        special = {token.content for token in self._added.values() if token.special and token.content.strip()}
        self._ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.content in special or _is_markup(token.content, written)
        }
        names = {*self._ids, *template.media_tags}
        # An earlier reply keeps the markup that the model wrote in it, but must not be able to start another turn.
        framing = {name for name in self._ids if name in turns or (name in tool_turns and name not in _CALL_MARKUP)}
        in_replies = _REPLY_MARKERS | (self._ids.keys() - special - framing)
        self._in_text = _starts_of(names)
        self._in_reply = _starts_of(names - in_replies.difference(template.media_tags))
        self._whole = _any_of(self._ids)
        self._all_names, self._longest = "\0".join(names), max(map(len, names), default=0)
        # A normalizer that folds case or width could turn other text into a control token.
        folds = backend.normalizer and _WIDE_CAPITAL not in backend.normalizer.normalize_str(_WIDE_CAPITAL)
        self._folds = folds and any(self._added[token_id].normalized for token_id in self._ids.values())
        self._cache = TokenCache(
            self._encode_batch,
            word_ends._replace(pattern=f"(?<!{_SEPARATOR}){word_ends.pattern}"),  # its digits are not tokenized
            _any_of(boundary_tokens(self._added.values()) & self._ids.keys()).pattern,
        )

    def escape(self, chat: ChatPrompt) -> ChatPrompt:
        """The chat with its control tokens escaped. Returns the same object if there are none, as is usual."""
        in_messages, in_rest = [*map(_strings_in, chat.messages)], _strings_in([chat.tools, chat.variables])
        texts = [*chain(*in_messages, in_rest)]
        found = [each.start() for each in islice(self._in_text.finditer("\0".join(texts)), MAX_ESCAPES + 1)]
        if len(found) > MAX_ESCAPES:
            raise RequestError(f"`messages` and `tools` spell over {MAX_ESCAPES} of the model's control tokens")
        affected = {text for text in set(texts) if not text.isidentifier() and self._with_ends_escaped(text) != text}
        if found:
            ends = [*accumulate(len(text) + 1 for text in texts)]
            affected |= {texts[bisect(ends, start)] for start in found}
        if not affected:
            return chat
        messages = [
            message if affected.isdisjoint(strings) else self._escaped_message(message, affected)
            for message, strings in zip(chat.messages, in_messages, strict=True)
        ]
        tools, variables = chat.tools, chat.variables
        if not affected.isdisjoint(in_rest):
            tools, variables = self._escaped([tools, variables], self._in_text, affected)
        return replace(chat, messages=messages, tools=tools, variables=variables)

    def encode(self, rendered: str, salt: str) -> list[int]:
        """Tokenizes a prompt that was rendered from an escaped chat. Releases the GIL."""
        return self._cache.encode(rendered, salt)

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Calls each tokenizer once, as the GIL can take milliseconds to get back."""
        plain = [text for text in texts if _SEPARATOR not in text and not self._folds]
        if len(plain) == len(texts):
            return encode_batch(self._backend, texts)
        ids, (aliased, real_ids) = dict(zip(plain, encode_batch(self._backend, plain), strict=True)), self._aliased
        escaped = [text for text in texts if text not in ids]
        for text, found in zip(escaped, encode_batch(aliased, [*map(self._with_aliases, escaped)]), strict=True):
            ids[text] = [real for token in found for real in real_ids.get(token, (token,))]
        return [ids[text] for text in texts]

    def _with_aliases(self, rendered: str) -> str:
        def alias_of(token: re.Match[str]) -> str:
            is_escaped = len(token[0]) == 1 and rendered.startswith(_SEPARATOR, token.end())
            return token[0] if is_escaped else _ALIAS.format(self._ids[token[0]])

        return unescape(self._whole.sub(alias_of, rendered))

    def _escaped_message(self, message: _Json, affected: set[str]) -> _Json:
        in_content = self._in_reply if message["role"] == "assistant" else self._in_text
        return {
            key: self._escaped(value, in_content if "content" in key else self._in_text, affected)
            for key, value in message.items()
        } | {"role": message["role"]}

    def _escaped(self, value: Any, starts: regex.Pattern[str], affected: set[str]) -> Any:
        """`affected` has every string that may need a change."""
        if isinstance(value, str):
            if value not in affected:
                return value
            return self._with_ends_escaped(starts.sub(lambda start: start[0] + _SEPARATOR, value))
        if isinstance(value, dict):
            return {
                self._escaped(key, starts, affected): self._escaped(item, starts, affected)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._escaped(item, starts, affected) for item in value]
        return value

    def _with_ends_escaped(self, text: str) -> str:
        body = text.lstrip()
        if (found := _TOKEN_END.match(body, 0, self._longest)) and found[0] in self._all_names:
            text = text[: len(text) - len(body)] + _SEPARATOR + body
        body = text.rstrip()
        if (found := _TOKEN_START.search(body, max(0, len(body) - self._longest))) and found[0] in self._all_names:
            text = body + _SEPARATOR + text[len(body) :]
        return text

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int | None, list[int]]]:
        """A tokenizer that knows control tokens only by secret aliases, and a map from its ids to the real ones.

        It shares the real model and tokenizes the whole prompt at once, so all other text gets its usual ids.
        """
        model = self._backend.model
        aliased = Tokenizer(model)
        aliased.normalizer, aliased.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        tokens = self._added | {
            token_id: AddedToken(_ALIAS.format(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for token_id, token in self._added.items()
            if token.content in self._ids
        }
        aliased.add_tokens([*tokens.values()])
        real_ids = {aliased.token_to_id(token.content): [token_id] for token_id, token in tokens.items()}
        # Some models find a control token in plain text by themselves. It is then spelled character by character.
        for name, token_id in self._ids.items():
            if model.token_to_id(name) == token_id and name != getattr(model, "unk_token", None):
                real_ids[token_id] = [piece.id for character in name for piece in model.tokenize(character)]
        return aliased, real_ids


def unescape(text: str) -> str:
    return text.replace(_SEPARATOR, "")


def _text_part(text: str) -> _Json:
    return {"type": "text", "text": text}


def _strings_in(json: Any) -> list[str]:
    """All strings within a JSON value, keys included."""
    strings, values = [], [json]
    while values:
        if isinstance(value := values.pop(), str):
            strings.append(value)
        elif isinstance(value, dict):
            strings += value
            values += value.values()
        elif isinstance(value, list):
            values += value
    return strings


def _is_markup(name: str, written: str) -> bool:
    if name in _REPLY_MARKERS or _BETWEEN_BARS.fullmatch(name):
        return True
    return bool(_WORD_AND_PUNCTUATION.match(name)) and name in written


def _sample_turns(template: ChatTemplate) -> str:
    """Sample prompts, which show the markup that the template writes around the messages of each role."""
    system, user, assistant = ({"role": role, "content": "a"} for role in ("system", "user", "assistant"))
    result = {"role": "tool", "content": "a", "tool_call_id": "a" * 9, "name": "a"}
    samples = [system, user], [user, assistant, user], [user, assistant, result]
    return "".join(template.try_render(ChatPrompt(messages, add_generation_prompt=False)) for messages in samples)


def _sample_tool_turns(template: ChatTemplate) -> str:
    """Sample prompts with a tool, its call and its result. Some templates show a result only after its call."""
    user, call_id = {"role": "user", "content": "a"}, "a" * 9
    function = {"name": "a", "description": "a", "parameters": {"type": "object", "properties": {}, "required": []}}
    call = {"id": call_id, "type": "function", "function": {"name": "a", "arguments": {}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "a", "tool_call_id": call_id, "name": "a"}
    samples: list[list[_Json]] = [[user], [user, reply, result]]
    tools = [{"type": "function", "function": function}]
    return "".join(template.try_render(ChatPrompt(messages, tools)) for messages in samples)


def _any_of(names: Collection[str]) -> re.Pattern[str]:
    return re.compile(_trie(names) if names else "(?!)")


def _starts_of(names: Iterable[str]) -> regex.Pattern[str]:
    """A pattern for the first character of each occurrence of a name, also where occurrences overlap."""
    groups = groupby(sorted(names), lambda name: name[0])
    starts = [f"{re.escape(first)}(?={_trie(name[1:] for name in group)})" for first, group in groups]
    return regex.compile("|".join(starts) or "(?!)")  # unlike `re`, it releases the GIL while it scans a long text


def _trie(names: Iterable[str]) -> str:
    """A pattern for the longest of the names. A plain alternation would try thousands of them at each bracket."""
    groups = groupby(sorted(names, reverse=True), lambda name: name[:1])
    branches = [first and re.escape(first) + _trie(name[1:] for name in group) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
