"""A real router and two real nodes in the test's process. What the router would submit is handed to the nodes."""

from contextlib import contextmanager

from kvrelay.router.tokenizer import Tokenizer
from tests.support.cluster import eventually, generate_body
from tests.support.in_process_nodes import InProcessNodes
from tests.support.router_harness import RouterHarness

NEW_TOKENS = 10


class MediaHarness:
    def __init__(self, reference, router, **settings):
        self.reference, self.router, self.nodes = reference, router, InProcessNodes(reference.folder, **settings)
        self.encoded = dict.fromkeys(["prefill", "decode"], 0)  # pieces
        for name in self.encoded:
            encoding = getattr(self.nodes, name).rank.models.media_encoder
            encoding.tower = self._counting(name, encoding.tower)

    def _counting(self, name, tower):
        def count(data, grid):
            self.encoded[name] += len(data)
            return tower(data, grid)

        return count

    def submits(self, body, path="/generate"):
        self.router.node.submits.clear()
        self.router.post(path, body)
        return [*self.router.node.submits]

    def start(self, submit, **options):
        return self.nodes.submit(submit.prompt, submit.sampling, options=submit.options, **options)

    def answers(self, body, path="/generate", **options):
        answers = [self.start(submit, **options) for submit in self.submits(body, path)]
        self.nodes.run()
        assert not any(answer.refusal for answer in answers), answers
        return answers

    def tokens(self, prompt, **fields):
        [answer] = self.answers(body_of(prompt, **fields))
        return answer.tokens

    def expected(self, text, **media):
        return self.reference.greedy(self.reference.inputs(text, **media), NEW_TOKENS)


def body_of(prompt, **fields):
    return generate_body(prompt, NEW_TOKENS) | fields


@contextmanager
def router_for(folder, has_text=True, **flags):
    tokenizer = Tokenizer(folder, flags.get("chat_template"), has_text)
    with RouterHarness(tokenizer, max_tokens=tokenizer.context_length, **flags).running() as router:
        yield router
        router.assert_idle()
        eventually(lambda: router.processor.media.held_bytes == 0)


def refusal(router, body, path="/generate", status=400):
    before = len(router.node.submits)
    found, reply = router.call(path, body)
    assert (found, len(router.node.submits)) == (status, before), reply
    return reply["error"] if isinstance(reply["error"], str) else reply["error"]["message"]
