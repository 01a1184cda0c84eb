"""The reasoning parser (--reasoning-parser): separates a model's reasoning from its answer, and bounds its length."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate, groupby

from kvrelay.protocol.reply_formats import ReasoningFormat, ReasoningStart, ToolCallFormat
from kvrelay.router.chat.stream_cursor import Parsing, StreamCursor, WhitespaceTrimmer
from kvrelay.router.chat.template import ChatPrompt
from kvrelay.router.grammar import lark
from kvrelay.router.tokenizer import Tokenizer


def find_reasoning_start(chat: ChatPrompt, prompt_end: str, tags: ReasoningFormat) -> ReasoningStart:
    """Where this reply starts. The template, or a continued message, may have opened or closed the reasoning."""
    opener = tags.opener.strip()
    if chat.continue_final_message and (prefix := chat.messages[-1]["content"]).strip():
        return "inside" if prefix.lstrip().startswith(opener) and tags.closer not in prefix else "after"
    end = prompt_end.rstrip()
    return "inside" if end.endswith(opener) else "after" if end.endswith(tags.closer) else tags.start


class ReasoningParser:
    """Streaming reasoning parser. Drops whitespace around the reasoning, and at the start of the answer after it."""

    def __init__(
        self,
        tags: ReasoningFormat,
        start: ReasoningStart,
        streams: bool = True,
        calls: ToolCallFormat | None = None,
        is_verbatim: bool = False,
    ) -> None:
        """With `streams` False, the reasoning is returned in one piece, once it has ended.

        Models sometimes forget to close their reasoning before a call. With `calls`, reasoning that is never closed and
        ends in a block of calls is taken to end before its first block. A call in closed reasoning is only a draft.

        With `is_verbatim`, nothing is dropped: the tags count as reasoning. That needs `streams`.
        """
        self._calls = calls if calls and calls.closer and not tags.header else None
        self.has_reasoning = False
        self._tags, self._streams, self._is_verbatim = tags, streams, is_verbatim
        self._cursor, self._trimmer = StreamCursor(), WhitespaceTrimmer()
        self._pieces: list[tuple[bool, str]] = []
        self._parser = self._parse_messages(start) if tags.header else self._parse_reply(start)

    def feed(self, text: str, is_last: bool) -> list[tuple[bool, str]]:
        """Adds text. Returns the pieces that are now certain, in order, each after whether it is reasoning."""
        self._cursor.feed(self._parser, text, is_last)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _parse_reply(self, start: ReasoningStart) -> Parsing[None]:
        cursor = self._cursor
        yield from cursor.whitespace()
        if (yield from cursor.accept(self._tags.opener.strip())) or start == "inside":
            yield from self._parse_reasoning()
        elif (yield from cursor.accept(self._tags.closer)):  # how MiniMax M3 and DeepSeek skip their reasoning
            yield from self._drop_markup()
        yield from cursor.stream_to(self._emit_answer, cursor.rest())

    def _parse_messages(self, start: ReasoningStart) -> Parsing[None]:
        cursor, tags = self._cursor, self._tags
        if start == "inside":
            yield from self._parse_reasoning()
        while (yield from cursor.peek()):
            header = yield from cursor.match(tags.header)
            if not header and "<|" in (cursor.cut_match(tags.header) or ""):  # the reply was cut in a header
                return
            cursor.take()
            groups = header.groupdict() if header else {}
            if header and groups.get("call"):  # it is the last message, so its arguments may hold any markup
                self._emit_answer(header[0][header.start("call") - header.start() :])
                yield from cursor.stream_to(self._emit_answer, cursor.rest())
            elif groups.get("reasoning"):
                yield from self._parse_reasoning()
            else:
                yield from self._parse_text()

    def _parse_text(self) -> Parsing[None]:
        """A closer ends the text only before more markup or the end of the reply. Elsewhere the model has quoted it."""
        cursor, closer = self._cursor, self._tags.text_closer
        while True:
            yield from cursor.stream_to(self._emit_answer, cursor.until(closer))
            if not (yield from cursor.accept(closer)) or (yield from cursor.comes_next(r"\s{0,8}<")):
                return
            if (yield from cursor.match(self._tags.header, consumes=False)):
                return

    def _parse_reasoning(self) -> Parsing[None]:
        cursor, closer = self._cursor, self._tags.closer
        self.has_reasoning, self._trimmer = True, WhitespaceTrimmer()
        yield from self._drop_markup()
        ends = (closer, self._calls.opener) if self._calls else (closer,)
        if self._streams:
            yield from cursor.stream_to(self._emit_reasoning, cursor.until(*ends))
        certain, rest = (
            (yield from cursor.capture(cursor.until(*ends))),
            (yield from cursor.capture(cursor.until(closer))),
        )
        is_closed = yield from cursor.accept(closer)
        are_calls = not is_closed and self._calls and rest.rstrip().endswith(self._calls.closer)
        written = cursor.take()
        self._emit_reasoning(certain if are_calls else written if self._is_verbatim else certain + rest)
        self._emit_answer(rest if are_calls else "")
        if not self._tags.header:
            yield from self._drop_markup()

    def _drop_markup(self) -> Parsing[None]:
        """Drops the tag that was just read, and the whitespace after it."""
        if not self._is_verbatim:
            yield from self._cursor.whitespace()
            self._cursor.take()

    def _emit_reasoning(self, text: str) -> None:
        if text := text if self._is_verbatim else self._trimmer.push(text):
            self._pieces.append((True, text))

    def _emit_answer(self, text: str) -> None:
        if text:
            self._pieces.append((False, text))


def count_reasoning_tokens(tokens: list[int], tags: ReasoningFormat, token_bytes: Callable[[int], bytes]) -> int:
    """The tokens between the tags of a reply that starts with its reasoning."""
    pieces = [*map(token_bytes, tokens)]
    text, opener = b"".join(pieces), tags.opener.strip().encode()
    start = text.find(opener) + len(opener) if text.lstrip().startswith(opener) else 0
    start += tags.opener.endswith("\n") and text.startswith(opener + b"\n")
    end = found if (found := text.find(tags.closer.encode(), start)) >= 0 else len(text)
    ends = [0, *accumulate(map(len, pieces))]
    return max(0, bisect_right(ends, end) - 1 - bisect_left(ends, start))


class ReasoningGrammar:
    """Builds the grammar of a whole reply: its reasoning, which may have a budget of tokens, and then its answer."""

    def __init__(self, tags: ReasoningFormat, tokenizer: Tokenizer, stop_ids: frozenset[int]) -> None:
        self._tags, self._tokenizer, self._stop_ids = tags, tokenizer, stop_ids
        self._markers = {text: at for text, at in tokenizer.template.markers.items() if at < tokenizer.vocab_size}

    def before(self, answer: str, start: ReasoningStart, budget: int | None, is_optional: bool = False) -> str:
        """Extends the grammar of an answer, so that unconstrained reasoning may come first.

        If the answer `is_optional`, the reply may end within its reasoning. Otherwise a model that forgets to close its
        reasoning cannot stop, and may run on to its token limit.
        """
        if start == "after":
            return answer
        opening = self._opening(start)
        thought = f"{opening} thought" if start == "inside" else f"({opening} thought)?"
        rules = [*self._thought_rules(budget), lark.TEXT, lark.nested("answer", answer)]
        unclosed = f" | {opening} TEXT" if is_optional and budget is None else ""
        return "\n".join([f"start: {thought} answer{unclosed}", *rules])

    def as_text_message(self, answer: str) -> str:
        """Extends the grammar of a text by the markup around it, in a format that has some."""
        tags = self._tags
        if not tags.header:
            return answer
        opener = lark.literal(tags.text_opener, self._markers)
        closer = "" if tags.text_ends_reply else lark.literal(tags.text_closer, self._markers)
        return f"start: {opener} text {closer}\n{lark.nested('text', answer)}"

    def budget_alone(self, start: ReasoningStart, budget: int, call_starts: list[str]) -> str:
        """The grammar of a reply whose answer is free. `call_starts` has the ways in which a tool call may start."""
        tags, markers = self._tags, self._markers
        rules = [*self._thought_rules(budget), lark.TEXT, f"free: TEXT {_then_any(markers.values(), '(%s TEXT)*')}"]
        thought = f"{self._opening(start)} thought"
        if tags.header:  # the next message must not be reasoning again
            starts = " | ".join(lark.literal(each, markers) for each in dict.fromkeys([tags.text_opener, *call_starts]))
            return "\n".join([f"start: {thought} ({starts}) free", *rules])
        if start == "inside":
            return "\n".join([f"start: {thought} free", *rules])
        others = (token for text, token in markers.items() if not tags.opener.startswith(text))
        rules += [rf"DIRECT: TEXT & ~(/\s*/ {lark.quoted(tags.opener.strip())} TEXT)"]
        return "\n".join([f"start: {thought} free | DIRECT? {_then_any(others, '(%s free)?')}", *rules])

    def _opening(self, start: ReasoningStart) -> str:
        tags = self._tags
        opener = lark.literal(tags.opener, self._markers)
        if start == "inside":  # free text excludes marker tokens, but the model may write the opening one itself
            return f"{opener}?" if tags.opener in self._markers else ""
        if tags.header:
            return opener
        if opener.startswith('"'):  # one lexeme, as the lexer does not go back to where the line break ended
            return f"(({opener}) | {lark.literal(chr(10) + tags.opener, self._markers)})"
        return rf'"\n"? {opener}'  # GLM starts with a line break

    def _thought_rules(self, budget: int | None) -> list[str]:
        tags = self._tags
        gap = lark.literal(tags.next_message, self._markers) if tags.header else r"/\n\n?/?"
        if budget is None:
            return [f"thought: text {gap}", lark.text_until("text", tags.closer, self._markers)]
        token, closer = self._token_rules
        return [f"thought: {f'token{{0,{budget}}}' if budget else ''} {closer} {gap}", f"token: {token}"]

    @cached_property
    def _token_rules(self) -> tuple[str, str]:
        """The Lark for any one token of the reasoning, and for the closing tag.

        A budget repeats a set of token ids, which is exact, also for a matcher that replays the output on another node.
        llguidance's `max_tokens` is not used: it fails within a character, and confuses alternative JSON schemas.

        A closing tag that has several tokens is recognized by its rarest one, which the reasoning then cannot have.
        """
        tokenizer, closer = self._tokenizer, self._tags.closer
        known = {token for token in tokenizer.known_ids if token < tokenizer.vocab_size} - self._stop_ids
        if closer in self._markers:
            return _token_set(known - {self._markers[closer]}), lark.literal(closer, self._markers)
        pieces = tokenizer.encode(closer, len(closer.encode()), add_special_tokens=False)
        rarest = max(range(1, len(pieces)), key=pieces.__getitem__)
        ending = tokenizer.token_text(pieces[0]).lstrip()
        firsts = {token for token in known if tokenizer.token_texts.get(token, "").endswith(ending)} | {pieces[0]}
        first, middle = _token_set(firsts), (_token_set([token]) for token in pieces[1 : rarest + 1])
        rest = lark.literal(b"".join(map(tokenizer.token_bytes, pieces[rarest + 1 :])).decode(errors="ignore"), {})
        if not closer.isascii():  # its tokens may be parts of characters
            middle, rest = (_token_set([token]) for token in pieces[1:]), ""
        return f"{first} | {_token_set(known - firsts - set(pieces[rarest:][:1]))}", " ".join([first, *middle, rest])


def _then_any(tokens: Iterable[int], rule: str) -> str:
    """The rule, with any of these tokens in place of `%s`. It is empty if there are none."""
    return rule % _token_set(listed) if (listed := list(tokens)) else ""


def _token_set(tokens: Iterable[int]) -> str:
    runs = ([token for _, token in run] for _, run in groupby(enumerate(sorted(tokens)), lambda at: at[1] - at[0]))
    return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>"
