"""Which adapter is in which of a node's slots, and what to load next to match the operator's wishes."""

import logging
from collections.abc import Callable, Iterable
from math import inf

from kvrelay.protocol.commands import LoadAdapter
from kvrelay.protocol.extras import Extras
from kvrelay.protocol.wishes import Adapter, AdapterReport, Wishes
from kvrelay.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0  # for which an unloaded adapter outlasts its last sequence, which may only be between two attempts
RETRY_SECONDS = 60.0


class Adapters:
    """Assigns LoRA adapters to a node's slots, and picks the next one to load to match the desired state.

    It outlives a node's incarnations, as the weights do. One load is under way at a time.
    """

    def __init__(self, slots: int = 0, flagged: dict[str, Adapter] | None = None) -> None:
        """`flagged` are the adapters of `--lora`, which are in the first slots already, each content once."""
        self.matched = 0  # the last version of the desired state whose loads have all succeeded or failed
        self._wanted = self._flagged = flagged or {}
        loaded = list(dict.fromkeys(adapter.digest for adapter in self._flagged.values()))
        self._slots = loaded + [""] * (slots - len(loaded))  # digests
        self._version, self._retry_at = 0, inf
        self._loading: LoadAdapter | None = None
        self._failures: dict[tuple[str, str], str] = {}  # by path and digest, as another path may have the same content
        self._needed_at: dict[str, float] = {}  # when each unloaded one was last wanted, or seen with a sequence
        self._refresh()

    def serves(self, extras: Extras | None) -> bool:
        return not (extras and extras.adapter) or extras.adapter in self.report.resident

    def follow(self, wishes: Wishes, now: float) -> None:
        if wishes.version > self._version:
            self._needed_at |= {adapter.digest: now for adapter in self.report.named.values()}
            self._wanted = {name: adapter for name, adapter in (self._flagged | wishes.adapters).items() if adapter}
            self._version, self._failures = wishes.version, {}
            self._refresh()

    def next_load(self, sequences: Callable[[], Iterable[Sequence]], now: float) -> LoadAdapter | None:
        """The load to start now, if any. An unloaded adapter keeps its slot until none of `sequences` uses it."""
        if now >= self._retry_at:
            self._retry_at, self._failures = inf, {}
            self._refresh()
        if self._loading or not (adapter := self._missing):
            return None
        wanted = {each.digest for each in self._wanted.values()}
        spare = [slot for slot, digest in enumerate(self._slots) if digest not in wanted]
        if not spare:
            self._fail(_source(adapter), "it has no room for it; see --max-loras", now)
            return self.next_load(sequences, now)
        self._needed_at |= {each.extras.adapter: now for each in sequences() if each.extras and each.extras.adapter}
        needed_at, slot = min((self._needed_at.get(self._slots[slot], -inf), slot) for slot in spare)
        if now >= needed_at + GRACE_SECONDS:
            self._needed_at.pop(self._slots[slot], None)
            self._slots[slot], self._loading = "", LoadAdapter(adapter.path, adapter.digest, slot)
            self._refresh()
        return self._loading

    def loaded(self, error: str | None, now: float) -> None:
        """Records the result of the load, once all ranks are done."""
        assert self._loading is not None
        load, self._loading = self._loading, None
        if error:
            self._fail(_source(load), error, now)
        else:
            log.info("has loaded the adapter %s", load.path)
            self._slots[load.slot] = load.digest
            self._refresh()

    def _fail(self, source: tuple[str, str], error: str, now: float) -> None:
        names = [name for name, adapter in self._wanted.items() if _source(adapter) == source]
        log.warning("serves without the adapter %s: %s", " or ".join(names) or source[0], error)
        if names:
            self._failures[source], self._retry_at = error, now + RETRY_SECONDS if self._slots else inf
        self._refresh()

    def _refresh(self) -> None:
        wanted, resident = self._wanted.items(), frozenset(filter(None, self._slots))
        named = {name: adapter for name, adapter in wanted if adapter.digest in resident}
        lacking = {name: _source(adapter) for name, adapter in wanted if name not in named}
        failed = {name: self._failures[source] for name, source in lacking.items() if source in self._failures}
        self.report = AdapterReport(len(self._slots), named, resident, failed, frozenset(self._flagged))
        self._missing = next((adapter for name, adapter in wanted if name not in named and name not in failed), None)
        if not self._missing:
            self.matched = self._version


def _source(adapter: Adapter | LoadAdapter) -> tuple[str, str]:
    return adapter.path, adapter.digest
