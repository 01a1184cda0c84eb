"""All of a node's hand-offs, in both directions, and the peers that they are with. Each role has one `Handoffs`."""

from kvrelay.handoff.config import HandoffConfig
from kvrelay.handoff.prefix_fetch import PrefixServer
from kvrelay.handoff.quarantine import Quarantine
from kvrelay.handoff.receiving import IncomingHandoffs
from kvrelay.handoff.sending import OutgoingHandoffs
from kvrelay.protocol.directory import NodeRecord
from kvrelay.protocol.events import (
    Disconnected,
    NodeEvent,
    PeerJoined,
    PeerLeft,
    PushPages,
    Received,
    RoleAction,
    TaskOutcome,
    VerifyTransfer,
    WriteMetadata,
)
from kvrelay.protocol.messages import Cancel, Fetch, NodeReport, PromptOutputs, RefusalStatus, RoomClosed, RoomFailed
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.scheduler.sequence import AdmissionState, Sequence
from kvrelay.transfer.layout import MetadataSlots


class Handoffs:
    """Passes each event to the side that it is for. Only a writer gets `Cancel`, and only a receiver `RoomClosed`."""

    def __init__(
        self,
        scheduler: Scheduler,
        slots: MetadataSlots,
        record: NodeRecord,
        config: HandoffConfig,
        reconciler: AdmissionState,
        outbox: list[RoleAction],
    ) -> None:
        self.peers: dict[str, NodeRecord] = {}  # by incarnation
        self.incoming = IncomingHandoffs(scheduler, reconciler, slots, record, config, outbox)
        self.outgoing = OutgoingHandoffs(scheduler, config, outbox)
        self.quarantine = Quarantine(scheduler, self.incoming, config)
        self.record, self.config, self.outbox = record, config, outbox
        self._prefixes = PrefixServer(scheduler.pool, reconciler, self.incoming, self.outgoing, outbox)

    def writes_to(self, peer: NodeRecord) -> bool:
        """Whether the ranks connect to this peer's pool. Only a fetch writes to a prefill node."""
        return peer.role == "decode" or self.config.fetches

    def request_prompt(self, sequence: Sequence, writer: str, now: float) -> bool:
        """Has a peer compute a sequence's tokens. Returns False, and does nothing, if the pool is too full."""
        offers_prefix = self.config.fetches and self.outgoing.backoff.allows(writer)
        return self.incoming.open_prompt(sequence, writer, now, offers_prefix)

    def handle(self, event: NodeEvent, now: float) -> None:
        incoming, outgoing = self.incoming, self.outgoing
        if isinstance(event, Received):
            outgoing.heard(event.sender)
        match event:
            case Received(peer, Fetch() as fetch):
                self._prefixes.open(peer, fetch, now)
            case Received(peer, Cancel(room)):
                outgoing.cancel(peer, room, now)
            case TaskOutcome(PushPages() | WriteMetadata() as task):
                outgoing.finish_task(task, event, now)
            case Received(writer, RoomFailed() as failed):
                incoming.fail(writer, failed.room, failed.reason, _refusal_status(failed))
            case Received(writer, PromptOutputs() as read):
                incoming.read(writer, read)
            case Received(writer, RoomClosed() as closed):
                incoming.close(writer, closed)
            case Received(writer, NodeReport()):
                incoming.heard(writer)
            case TaskOutcome(VerifyTransfer(room), error, over=True):
                incoming.checked(room, error)
            case PeerJoined(record):
                self.peers[record.incarnation] = record
                incoming.expect_link_test(record)
                if self.writes_to(record):
                    outgoing.receivers[record.incarnation] = record
            case PeerLeft(peer, exited):
                self.peers.pop(peer, None)
                outgoing.receivers.pop(peer, None)
                incoming.untested.discard(peer)
                incoming.lose(peer, "{writer} is gone", exited)
                outgoing.lose(peer, "{receiver}'s lease ended", exited)
                outgoing.backoff.note_left(peer, now)
            case Disconnected(peer):
                incoming.lose(peer, "the connection to {writer} broke")
                outgoing.lose(peer, "the connection to {receiver} broke")

    def advance_writes(self, now: float) -> None:
        self._prefixes.advance()
        self.outgoing.poll(now)


def _refusal_status(failed: RoomFailed) -> RefusalStatus:
    if failed.declined:
        return RefusalStatus.LEAVING
    return RefusalStatus.INVALID if failed.is_permanent else RefusalStatus.FAILED
