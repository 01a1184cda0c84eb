"""A node registry and a pairing without connections, for tests of routing."""

from itertools import count
from types import SimpleNamespace

from kvrelay.protocol.messages import NodeReport
from kvrelay.protocol.sampling_params import SamplingParams
from kvrelay.protocol.stats import Counters, PageCounts
from kvrelay.router.routing.pairing import Pairing
from kvrelay.router.routing.roster import NodeRegistry
from kvrelay.router.routing.routed_sequence import RoutedSequence
from tests.support.fakes import record

FRESH = count()


def report(sequences=0, queued_tokens=0, draining=False):
    return NodeReport(draining, sequences, queued_tokens, PageCounts(10**6, 10**6, 0, 0, 0), Counters())


def pairing_of(**nodes):
    """Names that start with d are decode nodes."""
    records = [record(name, "decode" if name[0] == "d" else "prefill", **options) for name, options in nodes.items()]
    registry = NodeRegistry(SimpleNamespace(dial=id, hang_up=id, send=lambda *_: None))
    registry.follow({each.id: each for each in records})
    for node in registry.nodes.values():
        node.note(report())
    pairing = Pairing(registry, "t")
    pairing.registry, pairing.nodes = registry, registry.nodes
    return pairing


def new_sequence(prompt_tokens, new_tokens, **history):
    return RoutedSequence([next(FRESH)] * prompt_tokens, SamplingParams(new_tokens), **history)


def names(pair):
    return pair.decode.record.id, pair.prefill and pair.prefill.record.id
