"""These tests run on the simulator's virtual time, so they can hold the real logic to its deadlines."""

import pytest

from chaos.sim.node import Spec
from chaos.sim.world import World
from kvrelay.protocol.sampling_params import SamplingParams


class Scene(World):
    def __init__(self):
        super().__init__(seed=0)
        self.router = self.start_router()

    def add(self, role, **spec):
        node = self.start(Spec(role, **spec))
        self.clock.run(1)
        return node

    def ask(self, new_tokens=4, length=10, priority=0):
        return self.router.ask(self.rng.choices(range(50), k=length), SamplingParams(new_tokens), priority)

    def ask_batch(self, prompts, new_tokens, length=10, priority=0, choices=1):
        """One API call. Returns all its sequences."""
        key, sampling = self.rng.getrandbits(60), SamplingParams(new_tokens)
        asked = [self.rng.choices(range(50), k=length) for _ in range(prompts)]
        leads = [self.router.ask(prompt, sampling, priority, None, choices, key) for prompt in asked]
        return [each for lead in leads for each in (lead, *lead.siblings)]

    def finish(self, within=60):
        """Every request gets its whole answer in that many seconds, and nothing is left behind."""
        assert self.run_until(lambda: not self.router.waiting, within)
        assert [request.refusal for request in self.router.requests if request.refusal] == []
        self.settle(60)

    @property
    def counts(self):
        return self.router.dispatcher.counts


@pytest.fixture
def scene():
    return Scene()
