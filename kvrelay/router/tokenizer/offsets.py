"""The character offset of each token in a text, for `text_offset` and `echo` in completions."""

from typing import NamedTuple

from kvrelay.router.tokenizer.tokenizer import Tokenizer


class EchoedPrompt(NamedTuple):
    """A prompt as it is echoed before its completion, with the offset of each token."""

    text: str
    offsets: list[int]


def echo_prompt(ids: list[int], text: str | None, tokenizer: Tokenizer, skip_special_tokens: bool) -> EchoedPrompt:
    """The echo of a prompt. One that came as `text` is echoed verbatim, without tokens that the tokenizer added."""
    detokenizer = tokenizer.detokenizer([], skip_special_tokens and text is None)
    pieces = [detokenizer.push(token) for token in ids]
    shown = "".join(pieces) + detokenizer.flush() if text is None else text
    offsets, at = [], 0
    for token, piece in zip(ids, pieces, strict=True):
        offsets.append(min(at, len(shown)))
        if shown.startswith(piece, at):
            at += len(piece)
        elif token in tokenizer.ordinary_ids:  # it has the space that SentencePiece adds, or the text was normalized
            at += len(piece.removeprefix(" "))
    return EchoedPrompt(shown, offsets)


class TextOffsets:
    """The offsets of a completion's tokens, computed incrementally. All tokens of one character share its offset."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, prompt: list[int], start: int) -> None:
        self.count = 0  # of the tokens so far
        self._detokenizer = tokenizer.detokenizer(prompt, skip_special_tokens)
        self._start, self._characters = start, 0

    def advance(self, tokens: list[int], length: int | None) -> list[int]:
        """The offsets of the next tokens. `length` is that of the final text, once known: a stop may have cut it."""
        offsets = []
        for token in tokens:
            offsets.append(self._start + (self._characters if length is None else min(self._characters, length)))
            self._characters += len(self._detokenizer.push(token))
        self.count += len(tokens)
        return offsets
