"""Translates a Messages request into a `ChatRequest`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, TypeVar

from kvrelay.protocol.errors import PromptTooLong, RequestError
from kvrelay.router.anthropic.request import (
    AssistantTurn,
    Base64Source,
    ChatOptions,
    ContentSource,
    CountTokensRequest,
    DocumentBlock,
    Effort,
    ImageBlock,
    InputBlock,
    MessagesRequest,
    OutputConfig,
    PlainTextSource,
    SearchResultBlock,
    SystemTurn,
    TextBlock,
    ThinkingBlock,
    ToolAdditionBlock,
    ToolByName,
    ToolChoiceConfig,
    ToolDefinition,
    ToolReferenceBlock,
    ToolRemovalBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserTurn,
)
from kvrelay.router.anthropic.response import thinking_in_signature
from kvrelay.router.chat.request import (
    MAX_MESSAGES,
    CalledFunction,
    ChatMessage,
    ChatRequest,
    MessageToolCall,
    ThinkingOptions,
)
from kvrelay.router.chat.service import ChatService
from kvrelay.router.chat.tool_choice import MAX_TOOLS, FunctionDefinition, NamedToolChoice, Tool
from kvrelay.router.grammar.structured_output import ResponseFormat
from kvrelay.router.http.responses import encode
from kvrelay.router.http.shared_fields import CLAUDE_MODEL, served_if_unknown
from kvrelay.router.media.inputs import ContentPart, TranslatedMediaPart

# Claude Code starts its system prompt with this line. It varies between requests, and so would defeat prefix caching.
_BILLING_HEADER = "x-anthropic-billing-header:"
_FEW_BLOCKS = 512  # translating so many takes about a millisecond

_Block = TypeVar("_Block")


class Translator:
    """Translates requests for one model."""

    def __init__(self, service: ChatService) -> None:
        self._processor, self._capabilities = service.processor, service.capabilities

    async def translate(self, body: CountTokensRequest) -> ChatRequest:
        contents = [body.system, *(turn.content for turn in body.messages)]
        lists = [each for each in contents if isinstance(each, list)]
        is_small = len(contents) + sum(map(len, lists)) <= _FEW_BLOCKS and all(
            isinstance(block, TextBlock) for blocks in lists for block in blocks
        )
        chat = (
            self._chat(body) if is_small else await self._processor.run_in_thread(len(encode(body)), self._chat, body)
        )
        chat.model = self._served_name(body.model)
        return chat

    def _served_name(self, model: str | None) -> str | None:
        """Claude Code asks for Claude's models by default, so their names stand for the served one."""
        return served_if_unknown(self._processor, model) if model and CLAUDE_MODEL.match(model) else model

    def _chat(self, body: CountTokensRequest) -> ChatRequest:
        _check_context_management(body)
        conversation = _Conversation(body, self._capabilities.keeps_system_in_place)
        chat = ChatRequest(
            **{name: getattr(body, name) for name in ChatOptions.__struct_fields__},
            messages=conversation.messages,
            continue_final_message=conversation.messages[-1].role == "assistant",
            tools=conversation.tools.loaded(),
            response_format=_response_format(body),
        )
        if isinstance(body, MessagesRequest):
            chat.max_tokens = body.max_tokens or 1  # 0 asks to fill the prefix cache, which takes a step on a node
            chat.stop = body.stop_sequences or None
        if body.tool_choice:
            _set_tool_choice(chat, body.tool_choice)
        self._set_thinking(chat, body, conversation.effort)
        return chat

    def _set_thinking(self, chat: ChatRequest, body: CountTokensRequest, asked_effort: Effort | None) -> None:
        """Thinking is off unless it is asked for. A model without a switch is cut off only if the request says so."""
        switches, thinking = self._capabilities.thinking, body.thinking
        effort = switches.nearest_efforts.get(asked_effort)
        is_on = thinking.type in ("enabled", "adaptive") if thinking else bool(effort)
        if is_on and (self._capabilities.reasoning_start or switches.on or switches.has_effort):
            chat.thinking = ThinkingOptions(type="enabled", budget_tokens=thinking.budget_tokens if thinking else None)
            chat.reasoning_effort = effort
        elif switches.off:
            chat.thinking = ThinkingOptions(type="disabled")
        elif thinking and self._capabilities.reasoning_start:
            chat.thinking = ThinkingOptions(budget_tokens=0)


def _check_context_management(body: CountTokensRequest) -> None:
    """Accepts only the edit that changes nothing, which Claude Code sends."""
    for at, edit in enumerate((body.context_management and body.context_management.edits) or ()):
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise RequestError(f"`context_management.edits[{at}]` is not supported, unless it keeps all thinking")


def _response_format(body: CountTokensRequest) -> ResponseFormat | None:
    given = body.output_config and body.output_config.format
    if given and body.output_format not in (None, given):
        raise RequestError("`output_format` and `output_config.format` are one option, and they differ")
    given = given or body.output_format
    return ResponseFormat(type="json_schema", schema=given.schema) if given else None


def _set_tool_choice(chat: ChatRequest, choice: ToolChoiceConfig) -> None:
    chat.parallel_tool_calls = not choice.disable_parallel_tool_use
    if choice.type != "tool":
        chat.tool_choice = "required" if choice.type == "any" else choice.type
    elif choice.name:
        chat.tool_choice = NamedToolChoice(function=FunctionDefinition(name=choice.name))
    else:
        raise RequestError("`tool_choice` of the type tool needs a `name`")


class _ToolSet:
    """The tools that the model sees. A conversation can load deferred tools, and add and remove others."""

    def __init__(self, tools: list[ToolDefinition]) -> None:
        functions = [_function(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
        self._declared = {function.name: function for function in functions}
        if len(self._declared) < len(tools):
            raise RequestError("two of `tools` have the same name")
        self._loaded = {each.name: each for each, tool in zip(functions, tools, strict=True) if not tool.defer_loading}

    def load(self, name: str, path: str) -> None:
        if name not in self._declared:
            raise RequestError(f"`{path}` names {name!r}, which is not in `tools`")
        self._loaded[name] = self._declared[name]

    def change(self, block: ToolAdditionBlock | ToolRemovalBlock, path: str) -> None:
        if isinstance(block, ToolRemovalBlock):
            self._loaded.pop(block.tool.name, None)
        elif isinstance(block.tool, ToolByName):
            self.load(block.tool.name, path)
        else:
            function = _function(block.tool.definition, f"{path}.tool.definition")
            self._declared[function.name] = self._loaded[function.name] = function

    def loaded(self) -> list[Tool]:
        if len(self._loaded) > MAX_TOOLS:
            raise RequestError(f"`tools` and `messages` define over {MAX_TOOLS} tools")
        return [Tool(function=function) for function in self._loaded.values()]


def _function(tool: ToolDefinition, path: str) -> FunctionDefinition:
    if tool.type not in (None, "custom"):
        cause = "there are no server tools or built-in schemas, so define a tool with its `input_schema`"
        raise RequestError(f"`{path}.type` {tool.type[:200]!r} is not supported: {cause}")
    if tool.name is None or tool.input_schema is None:
        raise RequestError(f"`{path}` needs `name` and `input_schema`")
    if tool.allowed_callers and "direct" not in tool.allowed_callers:
        raise RequestError(f"`{path}.allowed_callers` is not supported, unless it has direct")
    examples = [f"Example input: {encode(example).decode()}" for example in tool.input_examples or ()]
    description = "\n".join(filter(None, [tool.description, *examples])) or None
    return FunctionDefinition(
        name=tool.name, description=description, parameters=tool.input_schema, strict=tool.strict or None
    )


class _Conversation:
    """The chat messages for `system` and `messages`, and the tools and the effort that hold at their end."""

    def __init__(self, body: CountTokensRequest, keeps_system_in_place: bool) -> None:
        self.messages: list[ChatMessage] = []
        self.tools, self.effort = _ToolSet(body.tools), (body.output_config or OutputConfig()).effort
        self._keeps_system_in_place = keeps_system_in_place
        self._calls: dict[str, tuple[int, str]] = {}  # the position and the tool's name of each call so far, by its id
        self._add_system([_without_billing_header(block.text) for block in _blocks(body.system)])
        last_user = max((at for at, turn in enumerate(body.messages) if isinstance(turn, UserTurn)), default=0)
        for _, run in groupby(enumerate(body.messages), lambda each: type(each[1])):  # which counts as one turn
            turns = [*run]
            if users := [(at, turn) for at, turn in turns if isinstance(turn, UserTurn)]:
                self._add_user(users)
            elif replies := [turn for _, turn in turns if isinstance(turn, AssistantTurn)]:
                self._add_assistant(replies)
            for at, turn in turns:
                if isinstance(turn, SystemTurn):
                    self._add_system_turn(turn, f"messages[{at}]", is_past=at < last_user)
        self._check_end()

    def _add_system_turn(self, turn: SystemTurn, path: str, *, is_past: bool) -> None:
        self.effort = (turn.output_config and turn.output_config.effort) or self.effort
        texts = []
        for at, block in enumerate(_blocks(turn.content)):
            if not isinstance(block, TextBlock):
                self.tools.change(block, f"{path}.content[{at}]")
            elif not (is_past and turn.clear_at == "next_user_message"):
                texts.append(block.text)
        self._add_system(texts)

    def _add_system(self, texts: list[str]) -> None:
        """A template that would refuse, drop or move a later system message gets its text in the turn before it."""
        if not (text := "\n\n".join(filter(None, texts))):
            return
        last = self.messages[-1] if self.messages else None
        if last and isinstance(last.content, list) and (last.role == "system" or not self._keeps_system_in_place):
            last.content.append(_text(f"\n{text}"))
        else:  # only the assistant's content is no list
            role: Literal["system", "user"] = "system" if last is None or self._keeps_system_in_place else "user"
            self.messages.append(ChatMessage(role=role, content=[_text(text)]))

    def _add_user(self, turns: list[tuple[int, UserTurn]]) -> None:
        """Results come first, in the order of their calls: many templates render no ids."""
        results, parts = list[tuple[int, ChatMessage]](), list[ContentPart]()
        for index, turn in turns:
            for at, block in enumerate(_blocks(turn.content)):
                path = f"messages[{index}].content[{at}]"
                if isinstance(block, ToolResultBlock):
                    results.append(self._result(block, path))
                else:
                    parts += self._parts(block, path)
        self.messages += (message for _, message in sorted(results, key=lambda each: each[0]))
        if parts or not results:
            self.messages.append(ChatMessage(role="user", content=parts))

    def _result(self, block: ToolResultBlock, path: str) -> tuple[int, ChatMessage]:
        if block.tool_use_id not in self._calls:
            raise RequestError(f"`{path}.tool_use_id` {block.tool_use_id[:200]!r} is the id of no earlier `tool_use`")
        position, name = self._calls[block.tool_use_id]
        parts = [_text("Error:")] if block.is_error or block.status == "failed" else []
        parts += self._parts_of(block.content or [], f"{path}.content")
        return position, ChatMessage(role="tool", content=parts, name=name, tool_call_id=block.tool_use_id)

    def _add_assistant(self, turns: list[AssistantTurn]) -> None:
        texts, thoughts, calls = list[str](), list[str](), list[MessageToolCall]()
        for block in (block for turn in turns for block in _blocks(turn.content)):
            if isinstance(block, TextBlock):
                texts.append(block.text)
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking or thinking_in_signature(block.signature or ""))
            elif isinstance(block, ToolUseBlock):
                self._calls[block.id] = len(calls), block.name
                calls.append(
                    MessageToolCall(function=CalledFunction(name=block.name, arguments=block.input), id=block.id)
                )
        content, reasoning = "\n".join(filter(None, texts)), "\n".join(filter(None, thoughts))
        self.messages.append(
            ChatMessage(role="assistant", content=content, reasoning_content=reasoning, tool_calls=calls or None)
        )

    def _check_end(self) -> None:
        if self.messages and (last := self.messages[-1]).role == "assistant":
            if last.tool_calls:
                raise RequestError("`messages` ends in a `tool_use`, which needs a `tool_result` after it")
            if not last.content:  # an empty prefill
                self.messages.pop()
        if not self.messages:
            raise RequestError("`messages` has no content")
        if len(self.messages) > MAX_MESSAGES:
            raise PromptTooLong(f"`messages` has over {MAX_MESSAGES} turns and tool results")

    def _parts_of(self, content: str | Sequence[InputBlock | ToolReferenceBlock], path: str) -> Iterator[ContentPart]:
        for at, block in enumerate(_blocks(content)):
            yield from self._parts(block, f"{path}[{at}]")

    def _parts(self, block: InputBlock | ToolReferenceBlock, path: str) -> Iterator[ContentPart]:
        match block:
            case TextBlock():
                yield _text(block.text)
            case ImageBlock(source=source):
                url = f"data:;base64,{source.data}" if isinstance(source, Base64Source) else source.url
                yield TranslatedMediaPart(type="image_url", image_url=url, field=f"{path}.source")
            case ToolReferenceBlock():
                self.tools.load(block.tool_name, path)
                yield _text(f"The tool {block.tool_name} is now available.")
            case _ if block.citations and block.citations.enabled:
                raise RequestError(f"`{path}.citations` is not supported")
            case SearchResultBlock():
                content = self._parts_of(block.content, f"{path}.content")
                yield from _enclosed("search_result", {"Title": block.title, "Source": block.source}, content)
            case DocumentBlock(source=PlainTextSource(data=given) | ContentSource(content=given)):
                content = self._parts_of(given, f"{path}.source.content")
                yield from _enclosed("document", {"Title": block.title, "Context": block.context}, content)
            case _:
                raise RequestError(f"Could not process PDF: `{path}.source` is not supported; send text or images")


def _blocks(content: str | Sequence[_Block]) -> Sequence[_Block | TextBlock]:
    return [TextBlock(content)] if isinstance(content, str) else content


def _text(text: str) -> ContentPart:
    return ContentPart(type="text", text=text)


def _enclosed(tag: str, headers: dict[str, str | None], content: Iterator[ContentPart]) -> list[ContentPart]:
    lines = [f"<{tag}>", *(f"{name}: {value}" for name, value in headers.items() if value)]
    return [_text("\n".join(lines)), *content, _text(f"</{tag}>")]


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
