"""Makes a prompt that asks a code model for what goes between a prefix and a suffix."""

from collections.abc import Container, Sequence

from kvrelay.protocol.errors import RequestError
from kvrelay.router.text.ids import Ids

MAX_CHARACTERS = 2**24  # of all copies of the suffix in a batch

# The tokens before the prefix, before the suffix, and before the middle.
_FIM_TOKENS = {
    "qwen_coder": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    "star_coder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "deepseek_coder": tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),
}


class Infill:
    """Fill-in-the-middle (FIM) prompts, which ask a code model for the text between a prefix and a `suffix`."""

    def __init__(self, template: str, vocabulary: Container[str]) -> None:
        candidates = (markers for name, markers in _FIM_TOKENS.items() if template in (name, "auto"))
        self._template = template
        self._markers = next((each for each in candidates if all(token in vocabulary for token in each)), None)

    def around(self, prefixes: Sequence[str | Ids], suffix: str) -> list[str]:
        if not self._markers:
            raise RequestError(
                f"`suffix` needs the tokens of --completion-template {self._template}, which this model lacks"
            )
        texts = [prefix for prefix in prefixes if isinstance(prefix, str)]
        if len(texts) < len(prefixes):
            raise RequestError("`suffix` needs a `prompt` of text, not of ids")
        if len(texts) * len(suffix) > MAX_CHARACTERS:
            raise RequestError(f"a copy of `suffix` for each prompt makes over {MAX_CHARACTERS} characters")
        for marker in self._markers:
            if any(marker in text for text in (*texts, suffix)):
                raise RequestError(f"`prompt` and `suffix` may not hold {marker}: the model would fill another gap")
        before, between, after = self._markers
        return [f"{before}{text}{between}{suffix}{after}" for text in texts]
