"""The processes that run llguidance for a node.

The library's own limits do not bound everything: a long chain of rules overflows its stack, and some grammars take
minutes. Here such a grammar ends a process that is cheap to start again, and not the node.
"""

import gc
import signal
import sys
import time
from functools import lru_cache
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLParserLimits

from kvrelay.net.confined import confine
from kvrelay.net.fork_server import serve_forks
from kvrelay.node.grammars import variants
from kvrelay.node.grammars.orders import MEMORY_GIB, Answer, GrammarError, Order, Orders, Start
from kvrelay.node.grammars.vocabulary import Vocabulary

_SLICE_SECONDS = 0.005  # after which the node chooses again whose masks come next
_CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)  # a state takes up to 2 KB


class Matchers:
    """The llguidance matchers of one worker process, by key."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._by_key: dict[int, tuple[LLMatcher, list[int]]] = {}  # with the sequence's stop ids

    def answers(self, batch: Orders) -> list[Answer]:
        """Replies to as many of the leading requests as fit in a time slice, and at least to one."""
        for key in batch.forget:
            self._by_key.pop(key, None)
        replies, began = [], (now := time.process_time())
        for request in batch.orders:
            replies.append(reply := self._compute_mask(request, batch))
            before, now = now, time.process_time()
            reply.seconds = now - before
            if now - began > _SLICE_SECONDS:
                break
        _limit_cpu_time(0)
        return replies

    def _compute_mask(self, request: Order, batch: Orders) -> Answer:
        try:
            if request.start:
                _limit_cpu_time(batch.start_seconds)
                self._by_key[request.key] = self._new_matcher(request.start), request.start.stop_ids
            matcher, stop_ids = self._by_key[request.key]
            _limit_cpu_time(batch.mask_seconds)
            matcher.consume_tokens(request.tokens)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                self._compiled.cache_clear()  # matchers of one grammar share a lexer, whose errors persist
                raise GrammarError(matcher.get_error())
            return Answer(self._vocabulary.with_stop_tokens(mask, matcher, stop_ids))
        except GrammarError as error:
            return Answer(None, str(error).removesuffix("<non-verbose/>"))

    def _new_matcher(self, spec: Start) -> LLMatcher:
        """A matcher that has consumed the answer's prefix, which the client gave with `continue_final_message`."""
        grammar, prefix = spec.grammar.text, spec.grammar.begun
        for text in variants.for_begun_text(
            variants.without_lax(grammar) if spec.drops_lax_schemas else grammar, prefix
        ):
            matcher = self._compiled(text).deep_copy()
            if matcher.is_error():
                raise GrammarError(matcher.get_error())
            if self._vocabulary.consume_text(matcher, prefix):
                return matcher
        raise GrammarError("no valid answer starts with the message that `continue_final_message` continues")

    def _compile(self, grammar: str) -> LLMatcher:
        tokenizer = self._vocabulary.tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error() and variants.has_lax(grammar):
            repaired = variants.with_lax_repaired(grammar, lambda part: not LLMatcher.validate_grammar(part))
            return LLMatcher(tokenizer, repaired, log_level=0, limits=_LIMITS)
        return matcher


def _limit_cpu_time(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, its signal ends the process


def _serve(folder: Path, vocab_size: int) -> None:
    try:
        answers = Matchers(Vocabulary(folder, vocab_size)).answers
    except (OSError, ValueError) as error:
        refusal = Answer(None, f"llguidance cannot use the model's tokenizer.json: {getattr(error, 'strerror', error)}")
        answers = lambda batch: [refusal] * len(batch.orders)  # noqa: E731
    gc.freeze()  # a collection in a worker would copy the pages that it shares
    serve_forks(lambda message: msgspec.msgpack.encode(answers(msgspec.msgpack.decode(message, type=Orders))))


if __name__ == "__main__":
    confine(MEMORY_GIB)
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
