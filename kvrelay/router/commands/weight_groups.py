"""Puts nodes into torch.distributed groups: with a trainer, with another cluster, or with each other."""

from itertools import accumulate
from urllib.parse import urlsplit

from msgspec.structs import replace

from kvrelay.protocol.commands import Broadcast, FindPort, JoinGroup, LeaveGroup, SendWeights, TakeWeights
from kvrelay.protocol.errors import RequestError
from kvrelay.protocol.wishes import Weights
from kvrelay.router.commands.turns import Member, Turn
from kvrelay.router.commands.updates import Update


async def join(turn: Turn, group: JoinGroup, receivers: list[Member], sender: Member | None = None) -> None:
    """Puts nodes into a torch.distributed group. The receivers get consecutive ranks from `group.rank` on."""
    *firsts, end = accumulate((len(each.node.record.ranks) for each in receivers), initial=group.rank)
    if end > group.world_size:
        raise RequestError(f"the nodes have {end - group.rank} ranks, so `world_size` must be at least {end}")
    ranks = dict(zip(receivers, firsts, strict=True)) | ({sender: 0} if sender else {})
    await turn.commands({participant: replace(group, rank=rank) for participant, rank in ranks.items()})


def holder_of(turn: Turn, weights: Weights | None, name: str | None = None, host: str | None = None) -> Member:
    """Returns the node with this name or, without a name, the first node that has these weights."""
    for participant in turn.present:
        is_meant = participant.node.record.id == name if name else weights and participant.node.computes_as(weights)
        if is_meant and participant.standing.weights and host in (None, host_of(participant)):
            return participant
    which = f" called {name!r}" if name else f" at {host!r}" if host else ""
    raise RequestError(f"no node{which} has the weights")


def host_of(participant: Member) -> str:
    return urlsplit(participant.node.record.address).hostname or ""


async def copy_from(turn: Turn, update: Update, source: Member) -> None:
    """Copies the source's weights to the nodes that have different ones. The source keeps serving."""
    weights = source.standing.weights
    assert weights is not None
    receivers = [participant for participant in turn.present if not participant.node.computes_as(weights)]
    if receivers:
        await update.begin(receivers)
        await copy_weights(turn, source, receivers)
    await (update.abandon() if all(each.error for each in receivers) and receivers else update.adopt(weights))


async def copy_weights(turn: Turn, source: Member, receivers: list[Member]) -> None:
    """Broadcasts the source's weights to quiesced receivers, which adopt them once the desired state names them."""
    weights = source.standing.weights
    if turn.has_failed or not weights or not (port := (await turn.command(FindPort(), [source])).get(source)):
        return
    name, size = turn.ticket, 1 + sum(len(each.node.record.ranks) for each in receivers)
    group = JoinGroup(name, host_of(source), int(port), 1, size, "gloo", turn.seconds_left, is_internal=True)
    await join(turn, group, receivers, source)
    if not turn.has_failed:
        take = TakeWeights(Broadcast(name, None), turn.ticket, weights.digest, None, None, turn.seconds_left)
        await turn.commands({source: SendWeights(name, turn.seconds_left), **dict.fromkeys(receivers, take)})
    await turn.command(LeaveGroup(name), [source, *receivers])
