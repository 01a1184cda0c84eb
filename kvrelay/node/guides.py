"""Compiles grammars and finds their masks with llguidance, on threads, so that no step waits for one."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvrelay import host
from kvrelay.checkpoint.config import read_eos_ids
from kvrelay.protocol.events import FindMask, MaskFound

# The library's other limits stand. They hold a compilation to about a second, and a mask to some tens of milliseconds.
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)  # a state takes up to 2 KB
_KEPT_GRAMMARS = 64
_REASON_CHARACTERS = 500


class _GrammarError(Exception):
    pass


class Guides:
    def __init__(self, folder: Path, vocab_size: int, post: Callable[[MaskFound], None]) -> None:
        self._post, threads = post, min(4, host.cores())
        # Apart, so that new grammars hold up no answer that is under way.
        self._compilers, self._maskers = ThreadPoolExecutor(threads, "compile"), ThreadPoolExecutor(threads, "mask")
        self._tokenizer = self._compilers.submit(_tokenizer, folder, vocab_size)
        self._tokenizer.exception()  # waits, as it keeps the GIL for up to a second
        self._compiled, self._copying = lru_cache(_KEPT_GRAMMARS)(self._compile), threading.Lock()

    def find(self, order: FindMask) -> None:
        (self._maskers if order.guide.matcher else self._compilers).submit(self._find, order)

    def _find(self, order: FindMask) -> None:
        guide = order.guide
        if guide.dropped:
            return
        try:
            if guide.matcher is None:
                compiled = self._compiled(guide.grammar.text)
                with self._copying:
                    guide.matcher = compiled.deep_copy()
            for token in order.tokens:  # one by one, as the library keeps the GIL
                guide.matcher.consume_token(token)
            mask = guide.matcher.compute_bitmask()
            _check(guide.matcher)
            self._post(MaskFound(order.room, guide, mask))
        except BaseException as error:  # a panic in Rust is no `Exception`, and the sequence must hear of it too
            reason = f"`{guide.grammar.field}` cannot be enforced: {str(error).strip()[:_REASON_CHARACTERS]}"
            self._post(MaskFound(order.room, guide, None, reason))

    def _compile(self, text: str) -> LLMatcher:
        return _check(LLMatcher(self._tokenizer.result(), text, log_level=0, limits=_LIMITS))


def _tokenizer(folder: Path, vocab_size: int) -> LLTokenizer:
    if not (folder / "tokenizer.json").is_file():
        raise _GrammarError("the node's model has no tokenizer.json")
    return LLTokenizer(
        (folder / "tokenizer.json").read_text("utf-8-sig"), vocab_size, sorted(read_eos_ids(folder)) or None
    )


def _check(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        raise _GrammarError(matcher.get_error())
    return matcher
