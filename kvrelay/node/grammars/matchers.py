"""A process that runs llguidance for a node.

The library's own limits do not bound everything: a long chain of rules overflows its stack, and some grammars take
minutes. Here such a grammar ends a process that is cheap to start again, and not the node.
"""

import signal
import sys
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import Struct

from kvrelay.checkpoint.files import read_eos_ids
from kvrelay.net.confined import confine, serve

ORDER_SECONDS = 3  # of a core: to compile a grammar, to go through 1,024 tokens, or to find a mask
MEMORY_GIB = 4
_KEPT_GRAMMARS = 64


class Order(Struct, array_like=True):
    key: int
    grammar: str | None  # for a new matcher
    tokens: list[int]


class Orders(Struct, array_like=True):
    orders: list[Order]
    forget: list[int]  # keys


class Answer(Struct, array_like=True):
    mask: bytes | None
    error: str = ""


class _Matchers:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer  # a node itself has no use for it

        eos_ids = sorted(read_eos_ids(folder)) or None
        tokenizer = LLTokenizer((folder / "tokenizer.json").read_text("utf-8-sig"), vocab_size, eos_ids)
        limits = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)  # a state takes up to 2 KB
        self._compile = lru_cache(_KEPT_GRAMMARS)(lambda text: LLMatcher(tokenizer, text, log_level=0, limits=limits))
        self._by_key: dict[int, LLMatcher] = {}
        self._mask_bytes = -(-vocab_size // 32) * 4

    def answers(self, given: Orders) -> list[Answer]:
        for key in given.forget:
            self._by_key.pop(key, None)
        return [self._answer(order) for order in given.orders]

    def _answer(self, order: Order) -> Answer:
        if order.grammar is not None:
            _allow_time()
            self._by_key[order.key] = self._compile(order.grammar).deep_copy()
        matcher = self._by_key[order.key]
        for start in range(0, len(order.tokens), 1024):
            _allow_time()
            matcher.consume_tokens(order.tokens[start : start + 1024])
        _allow_time()
        mask = matcher.compute_bitmask()[: self._mask_bytes]  # it has room for one token more
        return Answer(None, matcher.get_error()) if matcher.is_error() else Answer(mask)


def _allow_time() -> None:
    signal.setitimer(signal.ITIMER_PROF, ORDER_SECONDS)  # with no handler, its signal ends the process


def _serve(folder: Path, vocab_size: int) -> None:
    try:
        answers = _Matchers(folder, vocab_size).answers
    except (OSError, ValueError) as error:
        refusal = Answer(None, f"llguidance cannot use the model's tokenizer.json: {getattr(error, 'strerror', error)}")
        answers = lambda given: [refusal] * len(given.orders)  # noqa: E731
    serve(lambda message: msgspec.msgpack.encode(answers(msgspec.msgpack.decode(message, type=Orders))))


if __name__ == "__main__":
    confine(MEMORY_GIB)
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
