"""A process that runs llguidance for a node.

The library's own limits do not bound everything: a long chain of rules overflows its stack, and some grammars take
minutes. Here such a grammar ends a process that is cheap to start again, and not the node.
"""

import os
import signal
import sys
from functools import lru_cache
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLParserLimits

from kvrelay.net.confined import confine, serve
from kvrelay.node.grammars import variants
from kvrelay.node.grammars.orders import Answer, GrammarError, Order, Orders
from kvrelay.node.grammars.vocabulary import Vocabulary

ORDER_SECONDS = 3  # of a core: to compile a grammar, to go through 1,024 tokens, or to find a mask
MEMORY_GIB = 4
_KEPT_GRAMMARS = 64
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)  # a state takes up to 2 KB


class Matchers:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)
        self._by_key: dict[int, tuple[LLMatcher, list[int]]] = {}  # with the sequence's stop ids

    def answers(self, given: Orders) -> list[Answer]:
        for key in given.forget:
            self._by_key.pop(key, None)
        return [self._answer(order) for order in given.orders]

    def _answer(self, order: Order) -> Answer:
        try:
            if start := order.start:
                _allow_time()
                self._by_key[order.key] = self._begun(start.grammar.text, start.grammar.begun), start.stop_ids
            matcher, stop_ids = self._by_key[order.key]
            for at in range(0, len(order.tokens), 1024):
                _allow_time()
                matcher.consume_tokens(order.tokens[at : at + 1024])
            _allow_time()
            return Answer(self._vocabulary.mask(matcher, stop_ids))
        except GrammarError as error:
            return Answer(None, str(error).removesuffix("<non-verbose/>"))

    def _begun(self, grammar: str, begun: str) -> LLMatcher:
        """A new matcher that has consumed the text with which the client began the answer."""
        for text in variants.for_begun_text(grammar, begun):
            matcher = self._compiled(text).deep_copy()
            if matcher.is_error():
                raise GrammarError(matcher.get_error())
            if self._vocabulary.consume_text(matcher, begun):
                return matcher
        raise GrammarError("no valid answer starts with the message that `continue_final_message` continues")

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._vocabulary.tokenizer, grammar, log_level=0, limits=_LIMITS)


def _allow_time() -> None:
    signal.setitimer(signal.ITIMER_PROF, ORDER_SECONDS)  # with no handler, its signal ends the process


def _serve(folder: Path, vocab_size: int) -> None:
    try:
        answers = Matchers(Vocabulary(folder, vocab_size)).answers
    except (OSError, ValueError) as error:
        refusal = Answer(None, f"llguidance cannot use the model's tokenizer.json: {getattr(error, 'strerror', error)}")
        answers = lambda given: [refusal] * len(given.orders)  # noqa: E731
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic's message could quote a grammar or an answer
    serve(lambda message: msgspec.msgpack.encode(answers(msgspec.msgpack.decode(message, type=Orders))))


if __name__ == "__main__":
    confine(MEMORY_GIB)
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
