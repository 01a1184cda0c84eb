"""The grammar worker: the child process that runs llguidance for a node.

The library's own limits do not bound everything: a long chain of rules overflows its stack, and some grammars take
minutes. Here such a grammar ends a process that is cheap to start again, and not the node.
"""

import gc
import re
import signal
import sys
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvrelay.checkpoint.kimi_tokenizer import read_kimi_tokenizer
from kvrelay.net.confined import confine, serve_forks
from kvrelay.node.grammar import variants
from kvrelay.node.grammar.messages import MEMORY_GIB, GrammarError, MaskBatch, MaskReply, MaskRequest, MatcherSpec
from kvrelay.protocol.errors import CheckpointError

_SLICE_SECONDS = 0.005  # after which the node chooses again whose masks come next
_CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)  # a state takes up to 2 KB


class GrammarVocabulary:
    """The model's vocabulary for llguidance: one token for each logit, whether `tokenizer.json` has more or fewer.

    llguidance also needs an EOS token, and gets one beyond those. Which tokens end an answer is up to each sequence.
    """

    bos_token_id = None

    def __init__(self, folder: Path, size: int) -> None:
        converted = read_kimi_tokenizer(folder)
        text = converted.to_str() if converted else (folder / "tokenizer.json").read_text("utf-8-sig")
        self._file = file = LLTokenizer(text, slices=[])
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


class GrammarWorker:
    """The llguidance matchers of one worker process, by key."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._by_key: dict[int, tuple[LLMatcher, list[int]]] = {}  # with the sequence's stop ids

    def compute_masks(self, batch: MaskBatch) -> list[MaskReply]:
        """Replies to as many of the leading requests as fit in a time slice, and at least to one."""
        for key in batch.forget:
            self._by_key.pop(key, None)
        replies, began = [], (now := time.process_time())
        for request in batch.requests:
            replies.append(reply := self._compute_mask(request, batch))
            before, now = now, time.process_time()
            reply.seconds = now - before
            if now - began > _SLICE_SECONDS:
                break
        _limit_cpu_time(0)
        return replies

    def _compute_mask(self, request: MaskRequest, batch: MaskBatch) -> MaskReply:
        try:
            if request.spec:
                _limit_cpu_time(batch.compile_seconds)
                self._by_key[request.key] = self._new_matcher(request.spec), request.spec.stop_ids
            matcher, stop_ids = self._by_key[request.key]
            mask = self._mask_after(request.tokens, matcher, stop_ids, batch)
        except GrammarError as error:
            return MaskReply(None, str(error).removesuffix("<non-verbose/>"))
        masks, ahead = [mask], matcher.deep_copy() if request.draft else matcher
        with suppress(GrammarError):  # it counts only once the answer really gets there
            for token in request.draft:
                if token in stop_ids or not masks[-1][token // 8] >> token % 8 & 1:
                    break
                masks.append(self._mask_after([token], ahead, stop_ids, batch))
        return MaskReply(mask, draft_masks=tuple(masks[1:]))

    def _mask_after(self, tokens: list[int], matcher: LLMatcher, stop_ids: list[int], batch: MaskBatch) -> bytes:
        _limit_cpu_time(batch.mask_seconds)
        matcher.consume_tokens(tokens)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            self._compiled.cache_clear()  # matchers of one grammar share a lexer, whose errors persist
            raise GrammarError(matcher.get_error())
        return self._vocabulary.with_stop_tokens(mask, matcher, stop_ids)

    def _new_matcher(self, spec: MatcherSpec) -> LLMatcher:
        """A matcher that has consumed the answer's prefix, which the client gave with `continue_final_message`."""
        grammar, prefix = spec.grammar.text, spec.grammar.begun
        if spec.drops_lenient_schemas:
            grammar = variants.drop_lenient_schemas(grammar)
        for text in variants.for_answer_prefix(grammar, prefix):
            matcher = self._compiled(text, spec.grammar.salt).deep_copy()
            if matcher.is_error():
                raise GrammarError(matcher.get_error())
            if self._vocabulary.consume_text(matcher, prefix):
                return matcher
        raise GrammarError("no valid answer starts with the message that `continue_final_message` continues")

    def _compile(self, grammar: str, _salt: str) -> LLMatcher:
        """The salt is part of the cache's key, so that a quick start tells no tenant what another has sent."""
        tokenizer = self._vocabulary.tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error() and variants.has_lenient_schema(grammar):
            repaired = variants.repair_lenient_schemas(grammar, lambda part: not LLMatcher.validate_grammar(part))
            return LLMatcher(tokenizer, repaired, log_level=0, limits=_LIMITS)
        return matcher


def _limit_cpu_time(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, its signal ends the process


def _serve(folder: Path, vocab_size: int) -> None:
    try:
        compute = GrammarWorker(GrammarVocabulary(folder, vocab_size)).compute_masks
    except (OSError, ValueError, CheckpointError) as error:
        cause = getattr(error, "strerror", error)
        refusal = MaskReply(None, f"llguidance cannot use the model's tokenizer.json: {cause}")
        compute = lambda batch: [refusal] * len(batch.requests)  # noqa: E731
    gc.freeze()  # a collection in a worker would copy the pages that it shares
    serve_forks(lambda message: msgspec.msgpack.encode(compute(msgspec.msgpack.decode(message, type=MaskBatch))))


if __name__ == "__main__":
    confine(MEMORY_GIB)
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
