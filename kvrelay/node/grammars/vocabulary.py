"""The model's vocabulary, in the form in which llguidance computes token masks over it."""

import re
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from kvrelay.node.grammars.orders import GrammarError


class Vocabulary:
    """The model's vocabulary for llguidance: one token for each logit, whether `tokenizer.json` has more or fewer.

    llguidance also needs an EOS token, and gets one beyond those. Which tokens end an answer is up to each sequence.
    """

    bos_token_id = None

    def __init__(self, folder: Path, size: int) -> None:
        self._file = file = LLTokenizer((folder / "tokenizer.json").read_text("utf-8-sig"), slices=[])
        known = range(min(size, file.vocab_size))
        # An id that the tokenizer lacks decodes as `<[id]>`, and is given no text.
        self.tokens = [file.decode_bytes([token]).removeprefix(b"<[%d]>" % token) for token in known]
        self.tokens += [b""] * (size + 1 - len(known))
        self.eos_token_id = self._size = size
        self.special_token_ids = list(filter(file.is_special_token, known))
        self._special = frozenset(self.special_token_ids)
        self._special_by_text = {self.tokens[token]: token for token in self._special if self.tokens[token]}
        self._mask_bytes = -(-size // 32) * 4
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: str | bytes) -> list[int]:
        """Tokenizes text that a grammar forces, into ordinary tokens that spell exactly that text.

        The model's own tokenizer may normalize the text, or find an added token in it, which matches no literal.
        """
        data = text.encode() if isinstance(text, str) else text
        tokens = self._file.tokenize_bytes(data)
        is_ordinary = all(token < self._size and token not in self._special for token in tokens)
        if is_ordinary and b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return self.tokenizer.greedy_tokenize(data.decode())

    def consume_text(self, matcher: LLMatcher, text: str) -> bool:
        """Returns whether the grammar allows the text. An added token in it may stand for itself or for its letters."""
        data = text.encode()
        added = sorted((each for each in self._special_by_text if each in data), key=len, reverse=True)
        for part in re.split(b"(%b)" % b"|".join(map(re.escape, added)), data) if added else [data]:
            token = self._special_by_text.get(part)
            is_token = token is not None and matcher.try_consume_tokens([token])
            if part and not is_token and not matcher.consume_tokens(self.tokenizer.greedy_tokenize(part.decode())):
                return False
        return True

    def with_stop_tokens(self, bitmask: bytes, matcher: LLMatcher, stop_ids: list[int]) -> bytes:
        """Fits the matcher's mask to the model. A stop token needs a complete answer, or a grammar that names it."""
        is_complete = matcher.is_accepting()
        if not is_complete and self._special.issuperset(stop_ids):  # the usual case, with nothing to change
            return bitmask[: self._mask_bytes]
        mask = bytearray(bitmask)
        _set_bit(mask, self.eos_token_id, False)
        for token in stop_ids:
            if 0 <= token < self._size and (is_complete or token not in self._special):
                _set_bit(mask, token, is_complete)
        if mask == bytes(len(mask)):
            if is_complete:
                raise GrammarError("the model has no EOS token to end the answer with; give one in `stop_token_ids`")
            _set_bit(mask, self._shorter_token(matcher, stop_ids), True)
        return bytes(memoryview(mask)[: self._mask_bytes])

    def _shorter_token(self, matcher: LLMatcher, stop_ids: list[int]) -> int:
        """Where the grammar forces the text of a stop token, that text is spelled with other tokens."""
        first = matcher.compute_ff_bytes()[:1]
        others = (token for token, text in enumerate(self.tokens) if text == first and token not in stop_ids)
        if not first or (token := next(others, None)) is None:
            raise GrammarError("it needs a token of `stop_token_ids` before the answer is complete")
        return token


def _set_bit(mask: bytearray, token: int, value: bool) -> None:
    mask[token // 8] = mask[token // 8] & ~(1 << token % 8) | value << token % 8
