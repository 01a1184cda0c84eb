"""Answers what routers ask of a decode node, other than sequences."""

from collections.abc import Iterable

from kvrelay.decode_node.shelf import Shelf
from kvrelay.protocol.errands import Census, Held, Recall, Share, Shared
from kvrelay.protocol.events import Received, Send


class Desk:
    def __init__(self) -> None:
        self._shelf = Shelf()

    def serve(self, event: Received, routers: Iterable[str], now: float) -> list[Send]:
        """`routers` has the router of each sequence on this node."""
        match event.message:
            case Recall() as recall:
                return [Send(router, recall) for router in dict.fromkeys(routers) if router != event.sender]
            case Share(call, name, session, seconds, is_use):
                if is_use:
                    self._shelf.renew(name, now)
                is_full = session is not None and not self._shelf.put(name, session, seconds, now)
                copy = self._shelf.get(name, now)
                return [Send(event.sender, Shared(call, *copy, is_full or self._shelf.is_behind(name)))]
            case Census(call):
                return [Send(event.sender, Held(call, self._shelf.opened))]
        return []

    def advance(self, now: float) -> None:
        self._shelf.sweep(now)
