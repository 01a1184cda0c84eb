"""What the bodies of OpenAI's generating routes share."""

from msgspec import Struct

from kvrelay.protocol.messages import Priority
from kvrelay.router.api import bodies
from kvrelay.router.options import Options

UNSUPPORTED: bodies.Unsupported = {
    **bodies.UNSUPPORTED_SAMPLING,
    **bodies.UNSUPPORTED_ON_EVERY_ROUTE,
    **dict.fromkeys(["echo", "continue_final_message", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["tools", "functions"], ([],)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["audio", "chat_template", "reasoning_effort", "prompt_logprobs", "web_search_options"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"], ()),
    **dict.fromkeys(["bad_words", "allowed_token_ids"], ([],)),
    **dict.fromkeys(["add_special_tokens", "truncate_prompt_tokens"], ()),
    "use_beam_search": (False,),
    "logprobs": (False,),
    "best_of": (1,),
    "min_tokens": (0,),
    "top_logprobs": (0,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(Options, kw_only=True):
    model: str | None = None
    priority: Priority = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None

    def token_limit(self, default: int | None) -> int | None:
        for name in ("max_completion_tokens", "max_tokens"):
            if getattr(self, name) is not None:
                return bodies.token_limit(getattr(self, name), name)
        return default
