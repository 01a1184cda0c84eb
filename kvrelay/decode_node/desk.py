"""Answers what routers ask of a decode node, other than sequences."""

from collections.abc import Iterable

from kvrelay.protocol.events import Received, Send


class Desk:
    def serve(self, event: Received, routers: Iterable[str], now: float) -> list[Send]:
        """`routers` has the router of each sequence on this node."""
        return []

    def advance(self, now: float) -> None:
        pass
