"""Two real nodes whose every answer is scored by `transformers`, and a storm of requests for them."""

import numpy as np
import torch

from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import Abort, Sibling
from kvrelay.protocol.sampling_params import OutputOptions, SamplingParams, SequenceOptions
from tests.support.in_process_nodes import InProcessNodes
from tests.support.models import fresh_prompt


class CheckedNodes(InProcessNodes):
    """It scores each answer in one pass of the model, which tells a wrong state far sooner than a wrong token would."""

    def __init__(self, model, folder, **settings):
        super().__init__(folder, **settings)
        self.model, self.unchecked = model, []

    def ask(self, prompt, new_tokens, choices=1, prompt_from=None, logprobs=True, **options):
        """With one choice, greedily. Without logprobs, a step samples by itself and the next is planned ahead."""
        wanted = OutputOptions(logprobs=True, prompt_from=prompt_from) if logprobs or choices > 1 else None
        others = [self.room() for _ in range(choices - 1)]
        options |= {
            "options": SequenceOptions(len(prompt), outputs=wanted),
            "siblings": [Sibling(n, n) for n, _ in others],
        }
        answers = [
            self.submit(prompt, SamplingParams(new_tokens, 2.0 * (choices > 1)), **options),
            *(a for _, a in others),
        ]
        self.unchecked += [(prompt, wanted, answer) for answer in answers]
        return answers

    @torch.inference_mode()
    def run(self):
        super().run()
        while self.unchecked:
            prompt, wanted, answer = self.unchecked.pop()
            assert not answer.refusal
            tokens = torch.tensor(prompt + answer.tokens)
            scores = self.model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(1)
            theirs = scores.gather(1, tokens[1:, None])[:, 0]
            if not wanted:
                assert (scores.amax(1) - theirs)[len(prompt) - 1 :].le(5e-4).all()
            elif answer.tokens:
                ours = np.frombuffer(answer.aux_outputs.prompt + answer.aux_outputs.output, wanted.row)["own"]
                np.testing.assert_allclose(ours, theirs[(wanted.prompt_from or len(prompt)) - 1 :], atol=5e-4)

    def hit(self, prompt, new_tokens=3, **options):
        [answer] = self.ask(prompt, new_tokens, **options)
        self.run()
        assert answer.finish == "length"
        return answer.cached_tokens


def storm(harness, rng):
    """Requests that go on from each other's tokens, with forks, aborts and flushes."""
    history, awaited = [([], None)], []
    for _ in range(14):
        earlier, answer = rng.choice(history)
        earlier = earlier + (answer.tokens if answer else [])
        prompt = earlier[: rng.choice([rng.randrange(60), 90])] + fresh_prompt(rng.choice([1, 2, 16, 25]))
        choices = rng.choice([1, 1, 3])
        options = {"handed_off": rng.random() < 0.6, "prompt_from": rng.choice([None, None, len(prompt) // 2 + 1])}
        answers = harness.ask(prompt, rng.randint(1, 20), choices, logprobs=rng.random() < 0.5, **options)
        history.append((prompt, answers[0]))
        for _ in range(rng.choice([0, 3, 40])):
            if min(node.turn() for node in harness.nodes):
                harness.woken.wait(0.002)
                harness.woken.clear()
        if rng.random() < 0.2:
            harness.decode.inbox.append(Received("router", Abort(harness.room()[0] - 1)))
        else:
            awaited += answers
        if rng.random() < 0.05:
            rng.choice(harness.nodes).scheduler.flush()
    harness.run()
    assert all(answer.finish for answer in awaited)
