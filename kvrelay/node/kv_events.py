"""Publishes what a node's caches gain and lose."""

from kvrelay.protocol.events import CacheChange


class KvEvents:
    def publish(self, changes: list[CacheChange]) -> None:
        """From the step loop."""
