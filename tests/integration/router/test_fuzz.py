"""No request gets a 5xx. The fixture checks that no error is logged, and that a node can decode what is accepted."""

import pytest

from kvrelay.protocol.messages import SequenceUpdate, SequenceUpdates, Submit
from kvrelay.protocol.sampling_params import AuxOutputs
from tests.support.fuzz import fuzz
from tests.support.router_harness import WORD, FakeDecodeNode


class Obliging(FakeDecodeNode):
    """Answers every choice, with zeros for all that is wanted."""

    def send(self, node, message):
        self.mode = "hold"
        super().send(node, message)
        if isinstance(message, Submit):
            tokens = [WORD, 200][: message.sampling.max_new_tokens]
            wanted = message.options and message.options.outputs
            aux_outputs = wanted and zeros(wanted, len(message.prompt), len(tokens))
            self.tell(
                SequenceUpdates(
                    [
                        SequenceUpdate(e.room, tokens, 0, "length", None, aux_outputs)
                        for e in (message, *message.siblings)
                    ]
                )
            )


def zeros(wanted, prompt, new):
    states = 0 if wanted.states_from is None else prompt + max(0, new - 1) - wanted.states_from
    scored = (prompt - (wanted.prompt_from or prompt)) * wanted.prompt_row.itemsize
    return AuxOutputs(bytes(new * wanted.logprobs * wanted.row.itemsize), bytes(scored), bytes(states * 64 * 4))


@pytest.fixture
def router(start_router, monkeypatch):
    monkeypatch.setattr("tests.support.router_harness.FakeDecodeNode", Obliging)
    return start_router()


def test_a_few_thousand_requests(router):
    fuzz(router.port, range(2500))


@pytest.mark.long
@pytest.mark.parametrize("start", range(0, 100_000, 25_000))
def test_many_requests(router, start):
    fuzz(router.port, range(start, start + 25_000))
