"""Reply formats: how each family of models marks its reasoning and writes its tool calls, as data."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeVar

T = TypeVar("T")

# Where a reply starts, relative to the reasoning. From "before", the model may skip its reasoning.
ReasoningStart = Literal["inside", "before", "after"]


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """The tags around a model's reasoning.

    A format with a `header` divides the whole reply into messages, as Harmony does with its channels. The header of a
    message says whether it is reasoning (the group `reasoning`), a tool call (from the group `call` on), or text.
    """

    opener: str
    closer: str
    start: ReasoningStart = "before"  # unless the prompt ends in one of the tags
    header: str = ""  # a regular expression
    next_message: str = ""  # between a message's closer and the next one's opener
    text_opener: str = ""
    text_closer: str = ""
    text_ends_reply: bool = True  # a stop token follows the text at once, with no `text_closer`

    @property
    def markup(self) -> str:
        """All that the model writes around its reasoning and its text."""
        header = self.header.replace("\\", "")
        return " ".join((self.opener, self.closer, self.next_message, self.text_opener, self.text_closer, header))


THINK = ReasoningFormat("<think>", "</think>")
_ALWAYS_THINK = replace(THINK, start="inside")
_HARMONY_CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    header=r"(?:<\|start\|>assistant)?(?: ?(?P<call>to=functions\.)[^<]{0,300})?<\|channel\|>(?P<reasoning>analysis)?"
    r"[^<]{0,64}?(?:(?P<call>to=functions\.)[^<]{0,300})?(?:<\|constrain\|>[^<]{0,32})?<\|message\|>",
    next_message="<|start|>assistant",
    text_opener="<|channel|>final<|message|>",
    text_closer="<|end|>",
)
_MUSE_MESSAGES = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|>",
    header=r"(?:<\|start\|>assistant)?(?: ?to=(?:(?P<reasoning>self)|[^<]{1,300}))?<\|message\|>",
    next_message="<|start|>assistant",
    text_opener=" to=user<|message|>",
    text_closer="<|eom|>",
)
_INKLING_MESSAGES = ReasoningFormat(
    "<|content_thinking|>",
    "<|end_message|>",
    header=r"(?:<\|message_model\|>)?(?:(?P<reasoning><\|content_thinking\|>)|<\|content_text\|>"
    r"|[^<\s]{0,256}(?=<\|content_invoke_tool_json\|>))",
    next_message="<|message_model|>",
    text_opener="<|content_text|>",
    text_closer="<|end_message|>",
    text_ends_reply=False,
)


def _command_sections(text: str) -> ReasoningFormat:
    return ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        header=rf"(?P<reasoning><\|START_THINKING\|>)|<\|START_{text}\|>",
        text_opener=f"<|START_{text}|>",
        text_closer=f"<|END_{text}|>",
        text_ends_reply=False,
    )


def _by_name(table: dict[str, T]) -> dict[str, T]:
    return {name: value for names, value in table.items() for name in names.split()}


# By the names that vLLM and SGLang give to their parsers. `auto` tries the formats in this order.
REASONING_FORMATS = _by_name(
    {
        "gpt-oss openai_gptoss": _HARMONY_CHANNELS,
        "muse": _MUSE_MESSAGES,
        "inkling": _INKLING_MESSAGES,
        "cohere_command3": _command_sections("RESPONSE"),
        "cohere_command4": _command_sections("TEXT"),
        "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>"),
        "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
        "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
        "qwen3 deepseek-v3 deepseek_v3 deepseek-v4 deepseek_v4 deepseek-v41 glm45 glm47 kimi_k2 mimo nemotron_3 "
        "nemotron_v3 poolside_v1 interns1 nanbeige": THINK,
        "deepseek-r1 deepseek_r1 qwen3-thinking minimax minimax_m2 olmo3 step3 step3p5": _ALWAYS_THINK,
        "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    }
)

if TYPE_CHECKING:
    ReasoningParserName = str
else:
    ReasoningParserName = Literal[tuple(REASONING_FORMATS)]
