"""How tenants divide a node's prefill: whose prompt a step computes first, and how long a flood's steps may be.

A tenant's *usage* is the prompt tokens that the node has computed for it lately, divided by its weight. The tenant with
the least goes first, so tenants that always have prompts waiting get tokens in proportion to their weights.

A new prompt still has to wait for the steps in flight. So while one tenant floods the node and another may send a
prompt, the flood's steps are no longer than that tenant's prompts, and run one at a time. The wait is then no longer
than the prompt's own prefill. Tenants that all flood the node get whole steps.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from kvrelay.scheduler.sequence import Sequence

HALF_LIFE_SECONDS = 10.0
ACTIVE_SECONDS = 600.0  # since its last prompt, for which a tenant is expected to send another
# A tenant floods the node if it has this many unfinished prompts there, or the tokens for more than this many steps.
FLOOD_PROMPTS, FLOOD_STEPS = 3, 4
FLOOD_SECONDS = 1.0  # for which it then counts as flooding, as the rest of its queue may be on the decode nodes
MIN_STEP_SHARE = 1 / 32  # of a step's token budget; a GPU computes fewer tokens hardly any sooner


def tenant_of(sequence: Sequence) -> str:
    return sequence.options.tenant if sequence.options else ""


def weight_of(sequence: Sequence) -> float:
    return sequence.options.weight if sequence.options else 1.0


@dataclass(slots=True)
class _ActiveTenant:
    usage: float = 0.0
    priority: int = 0  # of its last prompt
    prompt_tokens: float = inf  # uncached, of its recent prompts; it follows a shorter one at once
    used_at: float = 0.0
    flooded_at: float = -inf


class PrefillShare:
    def __init__(self, step_tokens: int) -> None:
        self._step_tokens, self._now = step_tokens, 0.0
        self._tenants = defaultdict[str, _ActiveTenant](_ActiveTenant)

    def find_floods(self, prompts: Iterable[Sequence]) -> None:
        """Call it before a step is planned, with the unfinished prompts.

        A flood begins with no less usage than the other tenants have, or it would go first until it had caught up.
        """
        backlogs = defaultdict[str, list[int]](list)
        for sequence in prompts:
            backlogs[tenant_of(sequence)].append(len(sequence.tokens) - sequence.num_computed)
        for name, backlog in backlogs.items():
            if len(backlog) >= FLOOD_PROMPTS or sum(backlog) > FLOOD_STEPS * self._step_tokens:
                if not self._floods(tenant := self._tenants[name]):
                    tenant.usage = max(each.usage for each in self._light_tenants())
                tenant.flooded_at = self._now

    def turn(self, sequence: Sequence) -> tuple[int, float]:
        """The sort key for a step's token budget."""
        tenant = self._tenants.get(tenant_of(sequence))
        return -sequence.priority, tenant.usage if tenant else 0.0

    def flood_limit(self, sequence: Sequence) -> int | None:
        """The most prompt tokens of a step with this sequence. None unless it is in a flood that could delay others."""
        if not ((tenant := self._tenants.get(tenant_of(sequence))) and self._floods(tenant)):
            return None
        lengths = [each.prompt_tokens for each in self._light_tenants() if each.priority >= sequence.priority]
        if not lengths:
            return None
        return int(min(max(min(lengths), self._step_tokens * MIN_STEP_SHARE), self._step_tokens))

    def count(self, sequence: Sequence, tokens: int) -> None:
        """Counts a chunk that is about to be scheduled."""
        tenant = self._tenants[tenant_of(sequence)]
        tenant.usage += tokens / weight_of(sequence)
        tenant.priority, tenant.used_at = sequence.priority, self._now
        if sequence.num_scheduled == sequence.cached_tokens:  # its first chunk
            tenant.prompt_tokens = min(len(sequence.tokens) - sequence.cached_tokens, 2 * tenant.prompt_tokens)

    def decay(self, now: float) -> None:
        factor, self._now = 0.5 ** ((now - self._now) / HALF_LIFE_SECONDS), now
        for name, tenant in list(self._tenants.items()):
            tenant.usage *= factor
            if now >= tenant.used_at + ACTIVE_SECONDS and not self._floods(tenant):
                del self._tenants[name]

    def _floods(self, tenant: _ActiveTenant) -> bool:
        return self._now < tenant.flooded_at + FLOOD_SECONDS

    def _light_tenants(self) -> list[_ActiveTenant]:
        return [tenant for tenant in self._tenants.values() if not self._floods(tenant)]
