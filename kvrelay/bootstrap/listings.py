"""Tells a client only what has changed in the directory.

Every part watches the directory. Sent whole, it would cost the square of the number of nodes for each that joins.
"""

import os
from collections import deque

from kvrelay.bootstrap.store import Store
from kvrelay.protocol.directory import Directory

_REMEMBERED_VERSIONS = 1024


class Listing(Directory, frozen=True):
    """The whole directory or, with `left`, the nodes that have joined and left since the client's version."""

    left: tuple[str, ...] | None = None  # incarnations

    def after(self, known: Directory | None) -> Directory:
        """The whole directory, for a client that had `known` when it asked."""
        nodes = {node.incarnation: node for node in known.nodes} if known and self.left is not None else {}
        for name in self.left or ():
            nodes.pop(name, None)
        nodes.update((node.incarnation, node) for node in self.nodes)
        return Directory(self.version, tuple(nodes.values()), self.complete, self.pid, self.wishes, self.is_last)


class Listings:
    """Tells a client only what has changed in the directory since the version that it has.

    Every process watches the directory. Sent whole, it would cost the square of the number of nodes for each join.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._listed: set[str] = set()  # the incarnations of the last version that was handed out
        # Each version that was handed out, the newest first, with the incarnations that came or went with it.
        self._versions = deque[tuple[str, list[str]]](maxlen=_REMEMBERED_VERSIONS)

    def since(self, known: str | None) -> Listing:
        """The changes since version `known`, or the whole directory if that version is not remembered."""
        store, records, version = self._store, self._store.records, self._store.version
        if not self._versions or self._versions[0][0] != version:
            joined = [name for name in records if name not in self._listed]
            self._versions.appendleft((version, [*joined, *self._listed.difference(records)]))
            self._listed = set(records)
        changed = self._changed_since(known) if known else None
        nodes = tuple(records[name] for name in (records if changed is None else changed) if name in records)
        left = None if changed is None else tuple(name for name in changed if name not in records)
        return Listing(version, nodes, store.complete, os.getpid(), store.wishes, store.has_stopped, left)

    def _changed_since(self, known: str) -> list[str] | None:
        """The incarnations that joined or left since version `known`, oldest first. None if it is not remembered."""
        later: list[list[str]] = []
        for version, changed in self._versions:
            if version == known:
                return list(dict.fromkeys(name for names in reversed(later) for name in names))
            later.append(changed)
        return None
