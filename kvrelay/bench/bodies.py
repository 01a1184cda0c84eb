"""Turns a request's lengths into the JSON that an OpenAI-compatible server takes."""

from typing import Any

import msgspec
import numpy as np

from kvrelay.bench.settings import PromptFormat
from kvrelay.sim.trace import BLOCK_TOKENS, Request

GREEDY_STREAM = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
# A token that is part of a character is streamed with the next one. Without counts, the two would look like a stall.
COUNTED = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}

# Short and common, so that each is one token after a space, whatever the tokenizer.
_WORDS = np.array(
    "the and for are but not you all any can had her was one our out day get has him his how man new now old see two "  # noqa: SIM905
    "way who boy did its let put say she too use air big car cut end eye far few job key law lot low map may off own "
    "pay red run sea set sun top try".split(),
    dtype=object,
)


class Bodies:
    """Builds the JSON body of an OpenAI-compatible request from its lengths."""

    def __init__(
        self, prompt_format: PromptFormat, vocab_size: int, fields: dict[str, Any], seed: tuple[int, ...]
    ) -> None:
        """Prompts of different seeds share no prefix. `fields` are added to each body, and a None removes a field."""
        self.route = "chat/completions" if prompt_format == "chat" else "completions"
        self._form, self._fields, self._seed = prompt_format, fields, seed
        self._choices = vocab_size if prompt_format == "ids" else len(_WORDS)
        self._fresh = np.random.default_rng([*seed, 1])

    def __call__(self, request: Request) -> bytes:
        prompt = request.text or self._made_up(request)
        body = {"messages": [{"role": "user", "content": prompt}]} if self._form == "chat" else {"prompt": prompt}
        fields = body | {"max_tokens": request.output_tokens} | GREEDY_STREAM | self._fields
        return msgspec.json.encode({name: value for name, value in fields.items() if value is not None})

    def _made_up(self, request: Request) -> Any:
        sources = [np.random.default_rng([*self._seed, 2, block % 2**64]) for block in request.blocks]
        shared = [source.integers(self._choices, size=BLOCK_TOKENS) for source in sources]
        own = self._fresh.integers(self._choices, size=max(0, request.prompt_tokens - BLOCK_TOKENS * len(shared)))
        tokens = np.concatenate([*shared, own])[: request.prompt_tokens]
        return tokens.tolist() if self._form == "ids" else " ".join(_WORDS[tokens].tolist())
