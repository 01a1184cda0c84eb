"""What work costs on one kind of node, from what those nodes have measured."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

from kvrelay.protocol.figures import TRANSFER_BOUNDS
from kvrelay.protocol.messages import Report

_QUICKEST = 0.1  # the share of hand-offs that show what one takes with next to nothing to send
FEWEST_HANDOFFS = 10  # that count as a measurement: the first ones open connections


@dataclass(frozen=True, slots=True)
class Rates:
    """What work costs on one kind of node, in seconds, as those nodes have measured it. 0 means not known yet."""

    decode_step: float = 0.0
    prefill_token: float = 0.0
    host_token: float = 0.0
    storage_token: float = 0.0
    handoff: float = 0.0  # however little it sends
    sent_token: float = 0.0  # of a transfer, as far as computing does not hide it

    @classmethod
    def of(cls, reports: list[tuple[Report, float]]) -> "Rates":
        """The medians over some nodes' reports, each of which comes with the bytes that a token takes on its node.

        A node's own figures depend on what it was last given: one that looked slow would get no more work, and so never
        look better. One that is slow shows it by its queue.
        """
        rows = []
        for report, token_bytes in reports:
            speeds = report.speeds
            own = speeds.decode_step, speeds.prefill_token, speeds.host_token, speeds.storage_token
            rows.append((*own, *_transfers(report, token_bytes)))
        return cls(*map(_typical, zip(*rows, strict=True)))


def _typical(values: Iterable[float]) -> float:
    return median([value for value in values if value] or [0.0])


def _transfers(report: Report, token_bytes: float) -> tuple[float, float]:
    counts, seconds, received = report.transfers.counts, report.transfers.seconds, report.counters.kv_bytes_received
    if (count := sum(counts)) < FEWEST_HANDOFFS or min(seconds, received) <= 0:
        return 0.0, 0.0
    bounds = (
        bound for bound, up_to in zip(TRANSFER_BOUNDS, accumulate(counts), strict=False) if up_to >= _QUICKEST * count
    )
    fixed = min(next(bounds, seconds), seconds / count / 2)
    return fixed, (seconds - fixed * count) * token_bytes / received
