"""No request gets a 5xx. The fixture checks that no error is logged, and that a node can decode what is accepted."""

import pytest

from kvrelay.protocol.extras import Details
from kvrelay.protocol.messages import Submit, Update, Updates
from tests.router.api.door import WORD, Node
from tests.router.api.fuzz import fuzz


class Obliging(Node):
    """Answers every choice, with zeros for all that is wanted."""

    def send(self, node, message):
        self.mode = "hold"
        super().send(node, message)
        if isinstance(message, Submit):
            tokens = [WORD, 200][: message.sampling.max_new_tokens]
            wanted = message.extras and message.extras.wanted
            details = wanted and zeros(wanted, len(message.prompt), len(tokens))
            self.tell(
                Updates([Update(e.room, tokens, 0, "length", None, details) for e in (message, *message.siblings)])
            )


def zeros(wanted, prompt, new):
    states = 0 if wanted.states_from is None else prompt + max(0, new - 1) - wanted.states_from
    rows = new * wanted.logprobs, prompt - (wanted.prompt_from or prompt)
    return Details(*(bytes(count * wanted.row.itemsize) for count in rows), bytes(states * 64 * 4))


@pytest.fixture
def door(open_door, monkeypatch):
    monkeypatch.setattr("tests.router.api.door.Node", Obliging)
    return open_door()


def test_a_few_thousand_requests(door):
    fuzz(door.port, range(2500))


@pytest.mark.long
@pytest.mark.parametrize("start", range(0, 100_000, 25_000))
def test_many_requests(door, start):
    fuzz(door.port, range(start, start + 25_000))
