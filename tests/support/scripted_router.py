"""A router for tests of the chat route, with a stand-in node that says what it is told to."""

import shutil

import openai
from llguidance import LLMatcher, LLTokenizer

from chaos.live.models import EOS
from kvrelay.protocol.messages import SequenceUpdate, SequenceUpdates, Submit
from kvrelay.protocol.reply_formats import TOOL_CALL_FORMATS
from kvrelay.router.tokenizer import Tokenizer
from tests.support.chat import write_marked_tokenizer
from tests.support.router_harness import RouterHarness

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hi"}]


def marked_tokenizer(model, folder, template=None, special=()):
    """A copy of the model's files, whose tokenizer has the markers of calls and reasoning."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    write_marked_tokenizer(folder, special)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return Tokenizer(folder)


class ScriptedRouter(RouterHarness):
    """Its node says `line`, which is text or token ids, a token at a time."""

    def __init__(self, tokenizer, **flags):
        super().__init__(tokenizer, **flags)
        self.tokenizer, self.line, self.node.mode = tokenizer, "", "hold"
        self.chat = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0).chat.completions
        send = self.node.send

        def send_and_answer(node, message):
            send(node, message)
            if isinstance(message, Submit):
                for room in (message.room, *(sibling.room for sibling in message.siblings)):
                    tokens = tokenizer.encode(self.line, 2048) if isinstance(self.line, str) else self.line
                    steps = [SequenceUpdate(room, [token], 0, None) for token in tokens]
                    self.node.tell(
                        *(SequenceUpdates([step]) for step in [*steps, SequenceUpdate(room, [EOS], 0, "stop")])
                    )

        self.node.send = send_and_answer

    def prompt(self, messages=HELLO, **fields):
        self.post(PATH, {"messages": messages, **fields})
        return self.tokenizer.decode(self.node.submits[-1].prompt)

    def refusal(self, path=PATH, **fields):
        status, reply = self.call(path, {"messages": HELLO} | fields if path == PATH else fields)
        assert status == 400, reply
        return reply.get("message") or reply["error"]["message"]

    def replies(self, line, messages=HELLO, **fields):
        """Whole, and as the client puts a stream together."""
        self.line = line
        whole = self.chat.create(model="tiny", messages=messages, **fields)
        with self.chat.stream(model="tiny", messages=messages, **fields) as stream:
            return whole.choices[0], stream.get_final_completion().choices[0]

    def allowed(self, lines, **fields):
        self.prompt(**fields)
        return self.allowed_by_last(lines)

    def allowed_by_last(self, lines):
        """The lines that the grammar of the last request allows."""
        start = self.last_matcher()
        return [line for line in lines if self._follows(start.deep_copy(), line)]

    def last_matcher(self):
        words = LLTokenizer(str(self.tokenizer.folder / "tokenizer.json"), eos_token=EOS)
        matcher = LLMatcher(words, self.node.submits[-1].options.grammar.text, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def _follows(self, matcher, line):
        """A `~` splits a marker, so that it is spelled out."""
        tokens = [token for part in line.split("~") for token in self.tokenizer.encode(part, 2048)]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in [*tokens, EOS])


def written(parser, *calls):
    return TOOL_CALL_FORMATS[parser][0].render(calls)
